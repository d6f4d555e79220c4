"""Carrying one call's bytes between its client and the upstream."""

import asyncio
from collections.abc import AsyncIterator

from aiohttp import HttpVersion11, web

from meter.ledger.call import Outcome
from meter.tap import headers
from meter.tap.connection import Connection
from meter.tap.edits import Edit
from meter.tap.metering import Metering
from meter.tap.refusal import Refusal
from meter.tap.settings import TapSettings
from meter.wire.inflate import READABLE_CODINGS, Inflater, is_compressed
from meter.wire.reader import UNREADABLE

_BODY_HEADERS = frozenset({b"content-length", b"content-encoding"})


class _AlreadySent(web.StreamResponse):
    """Tells aiohttp that the reply is on the wire, and whether the connection may take another request."""

    def __init__(self, keep_alive: bool) -> None:
        super().__init__()
        self._stays_open = keep_alive

    @property
    def keep_alive(self) -> bool:
        return self._stays_open

    async def prepare(self, request: web.BaseRequest) -> None:
        return None

    async def write_eof(self, data: bytes = b"") -> None:
        return None


_SENT = {keep_alive: _AlreadySent(keep_alive) for keep_alive in (False, True)}


class Exchange:
    """Each chunk is metered and then written to the client, within the callback that received it."""

    def __init__(
        self, request: web.BaseRequest, metering: Metering, not_sent_down: frozenset[bytes], settings: TapSettings
    ) -> None:
        self.metering = metering
        self.keep_alive = request.keep_alive and request.version >= HttpVersion11
        self._request = request
        self._client = request.transport
        self._not_sent_down = not_sent_down
        self._settings = settings
        self.edit: Edit | None = None
        self._connection: Connection | None = None
        self._inflater: Inflater | None = None
        self._failure: Refusal | None = None
        self._wake: asyncio.Future[None] | None = None
        self._head = b""
        self._chunked = self._ends_by_closing = self._replying = self._ended = self._client_is_behind = False

    def send(self, connection: Connection, head: bytes, body: bytes, more: bool = False) -> None:
        self._connection, self.metering.sent = connection, True
        connection.send(self, head, body, head_only=self._request.method == "HEAD", more=more)

    async def send_rest(self, body: AsyncIterator[bytes], chunked: bool) -> None:
        """Pass on a body as it arrives, unless the upstream answers first."""
        async for data in body:
            if self._connection is None:
                return
            await self._connection.send_more(b"%x\r\n%b\r\n" % (len(data), data) if chunked else data, more=True)
        if self._connection:
            await self._connection.send_more(b"0\r\n\r\n" if chunked else b"", more=False)

    async def reply(self) -> web.StreamResponse:
        """Wait until the reply has been relayed. Meanwhile, hold the upstream back whenever the client lags."""
        while self._client_is_behind or not self._ended:
            try:
                if self._client_is_behind and self._client and not self._client.is_closing():
                    await self._wait_for(self._client)
                    self._let_upstream_go_on()
                else:
                    self._wake = asyncio.get_running_loop().create_future()
                    await self._wake
            except asyncio.CancelledError, OSError:
                # aiohttp cancels the handler when its client leaves.
                self._client, self.keep_alive, self.metering.client_left = None, False, True
                if not self._settings.drain_on_disconnect:
                    self.end("disconnected")
                self._let_upstream_go_on()
        if self._failure and not self._replying:
            return self._failure.response(self.metering.call.id)
        return _SENT[self.keep_alive]

    def end(self, outcome: Outcome) -> None:
        """Cancel the upstream call, if it is still going."""
        if not self._ended:
            self.metering.cut_short(outcome)
            self._drop_upstream()

    def refuse(self, refusal: Refusal, outcome: Outcome) -> web.StreamResponse:
        self.metering.fail(refusal, outcome)
        self._drop_upstream()
        return _SENT[False] if self._replying else refusal.response(self.metering.call.id)

    def interrupt(self) -> None:
        self.end("interrupted")
        if self._client:
            self._client.abort()

    def on_head(self, status: int, reason: bytes, lines: headers.Headers, fields: headers.Fields) -> None:
        self.metering.on_head(status, fields)
        left_out, added = self._not_sent_down, b""
        if self.edit:
            coding = headers.coding(fields)
            if status != 200 or (coding and coding not in READABLE_CODINGS):
                self.edit = None
            else:
                self._inflater = Inflater(coding) if is_compressed(coding) else None
                left_out |= _BODY_HEADERS
        has_body = status not in (204, 304) and self._request.method != "HEAD"
        if has_body and (self.edit or b"content-length" not in fields) and self._request.version >= HttpVersion11:
            self._chunked, added = True, b"Transfer-Encoding: chunked\r\n"
            self._ends_by_closing = headers.ends_by_closing(fields)
        if self.metering.call.stream and status == 200 and b"x-accel-buffering" not in fields:
            added += b"X-Accel-Buffering: no\r\n"
        if not self.keep_alive:
            added += b"Connection: close\r\n"
        passed, call_id = headers.passed_on(lines, fields, left_out), self.metering.call.id.encode()
        self._head = b"HTTP/1.1 %d %b\r\n%b%bx-meter-id: %b\r\n\r\n" % (status, reason, passed, added, call_id)
        self._replying = True

    def on_body(self, data: bytes, last: bool) -> None:
        if data:
            self.metering.on_body(data)
        if last:
            self.metering.on_end()
            if self._ends_by_closing and self.metering.call.outcome == "truncated":
                self.on_failure(Refusal(502, "the upstream closed the connection"))
                return
        if self.edit:
            try:
                data = self.edit.apply(self._inflater.inflate(data) if self._inflater else data, last)
            except UNREADABLE as error:
                self.on_failure(Refusal(502, str(error)))
                return
        if self._chunked:
            if data:
                data = b"%x\r\n%b\r\n" % (len(data), data)
            if last:
                data += b"0\r\n\r\n"
        if self._head:
            data, self._head = self._head + data, b""
        # The handler hears that the client has left only a turn of the loop later.
        if (client := self._client) and not client.is_closing():
            client.write(data)
            if client.get_write_buffer_size():
                self._hold_upstream_back()
        if last:
            self._connection = None
            self._finish()

    def on_failure(self, failure: Refusal) -> None:
        if self._replying:
            self.metering.cut_short("truncated")
            # Closing before the reply's last chunk is the only way left to tell the client.
            self.keep_alive = False
        else:
            self.metering.fail(failure, "truncated")
        self._failure = failure
        self._drop_upstream()

    async def _wait_for(self, client: asyncio.Transport) -> None:
        # An upstream that is held back for long may give up before the final count, which draining is there to get.
        owes_count = self._settings.drain_on_disconnect and self.metering.call.generates and not self._ended
        client.set_write_buffer_limits(0)
        try:
            async with asyncio.timeout(self._settings.client_timeout / 10 if owes_count else None):
                await self._request.writer.drain()
        except TimeoutError:
            client.abort()
            raise

    def _hold_upstream_back(self) -> None:
        self._client_is_behind = True
        if self._connection:
            self._connection.pause()
        self._wake_handler()

    def _let_upstream_go_on(self) -> None:
        self._client_is_behind = False
        if self._connection:
            self._connection.resume()

    def _drop_upstream(self) -> None:
        if self._connection:
            self._connection.abandon()
            self._connection = None
        self._finish()

    def _finish(self) -> None:
        self._ended = True
        self._wake_handler()

    def _wake_handler(self) -> None:
        if self._wake and not self._wake.done():
            self._wake.set_result(None)
