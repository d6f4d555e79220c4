"""Noting one call's facts in the journal as its reply goes by."""

import logging
from time import monotonic

from meter.ledger.call import Call, Outcome
from meter.ledger.journal import Journal
from meter.tap import headers
from meter.tap.refusal import Refusal
from meter.tap.routes import Kind, Route
from meter.wire.chat import ChatReader
from meter.wire.inflate import Inflater, is_compressed
from meter.wire.messages import MessagesReader
from meter.wire.reader import UNREADABLE, Reader, error_type_for

log = logging.getLogger(__name__)


class Metering:
    """No method raises, whatever the reply holds. The first ending stands, and later ones are ignored."""

    def __init__(self, journal: Journal, call: Call, route: Route) -> None:
        self.call = call
        self.route = route
        self.prompt_bytes = 0
        self.client_left = False
        self.sent = False
        """Whether any of the request has gone upstream, so that it may have cost money."""
        self._reader: Reader | None = None
        self._inflater: Inflater | None = None
        self._journal = journal
        self._began = monotonic()

    def is_waiting_since(self, moment: float) -> bool:
        """Whether the call had arrived by then, and its message has still not begun."""
        return self._began < moment and not (self._reader and self._reader.started)

    def on_head(self, status: int, fields: headers.Fields) -> None:
        call = self.call
        call.status = status
        call.request_id = headers.text(fields, b"request-id") or headers.text(fields, b"x-request-id")
        call.rate_limits = headers.rate_limits(fields)
        if status >= 400:
            call.free, call.error_type = True, error_type_for(status)
            self._reader = MessagesReader(stream=False)
            self._reader.unnamed_error = call.error_type
        elif status >= 300:
            call.free = True
        else:
            if self.route.kind is Kind.BATCH_DELETION:
                call.batch_id, call.batch_step = self.route.batch_id, "deleted"
            call.stream = fields.get(b"content-type", b"")[:17].lower() == b"text/event-stream"
            if self.route.kind is Kind.MESSAGES:
                self._reader = MessagesReader(call.stream)
            elif self.route.kind is Kind.CHAT:
                self._reader = ChatReader(call.stream, self.prompt_bytes)
        if b"content-encoding" in fields and is_compressed(coding := headers.coding(fields)):
            try:
                self._inflater = Inflater(coding)
            except UNREADABLE as error:
                self._give_up(error)

    def on_body(self, data: bytes) -> None:
        if (reader := self._reader) is None:
            return
        try:
            reader.feed(self._inflater.inflate(data) if self._inflater else data)
        except Exception as error:
            self._give_up(error)
            return
        if reader.news:
            self._take_facts(reader)
            if reader.ended:
                self._close("complete")
            elif reader.started or reader.error_type:
                self._journal.note(self.call)

    def on_end(self) -> None:
        """The upstream's reply has ended as HTTP says it should."""
        reader = self._finish_reading()
        whole = reader is None or reader.ended or (self.route.kind is Kind.CHAT and reader.stop_reason is not None)
        self._close("complete" if whole else "truncated")

    def cut_short(self, outcome: Outcome) -> None:
        # Half of a JSON reply says nothing, but a stream's last event may be whole.
        reader = self._finish_reading() if self.call.stream and self.call.status else None
        self._close("complete" if reader and reader.ended else outcome)

    def fail(self, refusal: Refusal, outcome: Outcome) -> None:
        """Meter answers in the upstream's place."""
        if self.call.outcome is None:
            self.call.status, self.call.error_type = refusal.status, refusal.error_type
            self._record(outcome)

    def _finish_reading(self) -> Reader | None:
        if reader := self._reader:
            try:
                reader.finish()
                self._take_facts(reader)
            except Exception as error:
                self._give_up(error)
        return self._reader

    def _take_facts(self, reader: Reader) -> None:
        call, reader.news = self.call, False
        call.error_type = reader.error_type or call.error_type
        if call.free:
            return
        call.message_id, call.model, call.stop_reason = reader.message_id, reader.model, reader.stop_reason
        call.container_id, call.usage = reader.container_id, reader.usage()
        if call.stream and reader.has_content and call.first_text_ms is None:
            elapsed = self._elapsed_ms()
            if call.ttft_ms is None:
                call.ttft_ms = elapsed
            if reader.has_text:
                call.first_text_ms = elapsed

    def _give_up(self, error: Exception) -> None:
        if not isinstance(error, UNREADABLE):
            # The error's text may quote the reply.
            log.error("the reader failed on call %s with %s", self.call.id, type(error).__name__)
        self._reader = self._inflater = self.call.usage = None
        self.call.unreadable = self.call.error_type is None

    def _close(self, outcome: Outcome) -> None:
        call = self.call
        if call.outcome is not None:
            return
        if call.error_type:
            # An error that comes before any message is a refusal, whatever the status.
            call.free |= self._reader is not None and not self._reader.started
            outcome = "error"
        elif outcome == "complete":
            call.unreadable |= call.generates and not call.free and call.usage is None
            outcome = "disconnected" if self.client_left else outcome
        self._record(outcome)

    def _record(self, outcome: Outcome) -> None:
        call = self.call
        call.free |= not self.sent
        call.outcome, call.duration_ms = outcome, self._elapsed_ms()
        self._reader = self._inflater = None
        self._journal.note(call)

    def _elapsed_ms(self) -> int:
        return round((monotonic() - self._began) * 1000)
