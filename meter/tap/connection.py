"""One HTTP/1.1 connection to the upstream.

Replies reach their listener straight from the socket's callback. A client that hands chunks to a
task costs a wake-up for each, which is more than all of meter's reading.
"""

import asyncio
from collections.abc import Callable
from typing import Protocol, cast

import httptools

from meter.tap.headers import Fields, Headers, ends_by_closing, fields_of
from meter.tap.refusal import Refusal

MAX_HEAD_BYTES = 2**20


class Listener(Protocol):
    def on_head(self, status: int, reason: bytes, headers: Headers, fields: Fields) -> None: ...

    def on_body(self, data: bytes, last: bool) -> None:
        """Follows `on_head` at once, with empty data if need be."""

    def on_failure(self, failure: Refusal) -> None: ...


class Connection(asyncio.Protocol):
    """Carries one call at a time. `on_free` is told when it can take another, and `on_lost` when it is gone."""

    transport: asyncio.Transport

    def __init__(self, on_free: Callable[[Connection], None], on_lost: Callable[[Connection], None]) -> None:
        self.listener: Listener | None = None
        self.quiet_for = 0.0
        """Seconds with no traffic. The pool counts it up."""
        self.paused = False
        self._on_free, self._on_lost = on_free, on_lost
        self._pieces: list[bytes] = []
        self._writable: asyncio.Future[None] | None = None
        self.on_body = self._pieces.append
        self._parser = httptools.HttpResponseParser(self)
        self._expect_reply(False, False)

    def _expect_reply(self, head_only: bool, sending: bool) -> None:
        self._head_only, self._sending = head_only, sending
        self._head_given = self._complete = self._keep_alive = self._ends_by_closing = False
        self._status = self._bytes_without_body = 0
        self._reason = b""
        self._headers: list[tuple[bytes, bytes]] = []

    def send(self, listener: Listener, head: bytes, body: bytes, *, head_only: bool, more: bool) -> None:
        """With `more`, the body follows through `send_more`."""
        self.listener, self.quiet_for = listener, 0
        self._expect_reply(head_only, more)
        self.transport.writelines((head, body))

    async def send_more(self, data: bytes, *, more: bool) -> None:
        self.quiet_for, self._sending = 0, more
        self.transport.write(data)
        if self._writable:
            await asyncio.shield(self._writable)

    def pause(self) -> None:
        self.paused = True
        self.transport.pause_reading()

    def resume(self) -> None:
        if self.paused and not self.transport.is_closing():
            self.paused, self.quiet_for = False, 0
            self.transport.resume_reading()

    def abandon(self) -> None:
        """Drop the connection, which is how the upstream learns that a call is cancelled."""
        self.listener = None
        self.transport.abort()
        self.resume_writing()

    def fail(self, failure: Refusal) -> None:
        listener = self.listener
        self.abandon()
        if listener:
            listener.on_failure(failure)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        listener, pieces, broken = self.listener, self._pieces, False
        if listener is None:
            self.abandon()
            return
        self.quiet_for = 0
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError, httptools.HttpParserUpgrade:
            broken = True
        # The parser holds on to a head or a trailer, however long.
        self._bytes_without_body = 0 if pieces else self._bytes_without_body + len(data)
        broken |= self._bytes_without_body > MAX_HEAD_BYTES
        if not self._head_given:
            if not self._status:
                if broken:
                    self.fail(Refusal(502, "the upstream's reply is not valid HTTP"))
                return
            fields = fields_of(self._headers)
            self._head_given, self._ends_by_closing = True, ends_by_closing(fields)
            listener.on_head(self._status, self._reason, self._headers, fields)
            self._headers = []
        body = pieces.pop() if len(pieces) == 1 else b"".join(pieces)
        pieces.clear()
        if self._complete:
            self._finish(listener, body, reusable=not broken)
        else:
            listener.on_body(body, False)
            if broken:
                self.fail(Refusal(502, "the upstream's reply is not valid HTTP"))

    def connection_lost(self, error: Exception | None) -> None:
        self._on_lost(self)
        if self.listener and self._ends_by_closing and error is None:
            self._finish(self.listener, b"", reusable=False)
        else:
            self.fail(Refusal(502, "the upstream closed the connection before it had replied"))
        # The parser refers back to this object, and waiting for the cycle collector would hold its buffers.
        del self._parser

    def pause_writing(self) -> None:
        self._writable = asyncio.get_running_loop().create_future()

    def resume_writing(self) -> None:
        if self._writable:
            self._writable.set_result(None)
            self._writable = None

    # The parser calls these, and `on_body`.

    def on_message_begin(self) -> None:
        if self._complete:
            raise ValueError("a second reply to one request")

    def on_status(self, reason: bytes) -> None:
        self._reason += reason

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self._status:
            self._headers.append((name, value))

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) < 200:
            self._headers, self._reason = [], b""
            return
        self._status = status
        # The parser cannot be told that a reply to HEAD has no body, so that connection is not used again.
        self._complete = self._head_only

    def on_message_complete(self) -> None:
        if self._status:
            self._complete, self._keep_alive = True, self._parser.should_keep_alive()

    def _finish(self, listener: Listener, body: bytes, reusable: bool) -> None:
        listener.on_body(b"" if self._head_only else body, True)
        self.listener = None
        if reusable and self._keep_alive and not self._sending and not self.transport.get_write_buffer_size():
            self.resume()
            self._on_free(self)
        else:
            self.abandon()
