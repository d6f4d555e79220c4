"""What the readers of both dialects share: the facts they yield, and framing with limits."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import msgspec

from meter.wire.sse import Framer
from meter.wire.usage import MAX_COUNT, MAX_USAGE_BYTES, Usage, estimate_tokens, storable

MAX_JSON_BYTES = 64 * 2**20
MAX_EVENTS = 2_000_000

UNREADABLE = (ValueError, RecursionError)
"""What decoding bytes that are not the expected JSON can raise."""


_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F][0-9a-fA-F]{2}")
_STATUS_ERRORS = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    409: "conflict_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
    529: "overloaded_error",
}
_decode_usage: Callable[[bytes], dict[str, Any] | None] = msgspec.json.Decoder(dict[str, Any] | None).decode


def error_type_for(status: int) -> str:
    return _STATUS_ERRORS.get(status, "invalid_request_error" if status < 500 else "api_error")


def decode_leniently[T](decode: Callable[[bytes | bytearray], T], text: bytes | bytearray) -> T:
    """JSON allows half of a surrogate pair, and msgspec does not. It must not cost a reply its counts."""
    try:
        return decode(text)
    except msgspec.DecodeError:
        return decode(_SURROGATE.sub(rb"\\ufffd", text))


class Unreadable(ValueError):
    """The reply is past a limit, or is not what it claims to be."""


class Reader(ABC):
    """Takes a reply's plain bytes, cut anywhere, and holds the facts read so far.

    `feed` and `finish` raise one of `UNREADABLE` when nothing more can be learnt from the reply.
    """

    def __init__(self, stream: bool) -> None:
        self.message_id: str | None = None
        self.model: str | None = None
        self.stop_reason: str | None = None
        self.error_type: str | None = None
        self.container_id: str | None = None
        self.reported: dict[str, Any] | None = None
        self.started = self.ended = self.has_content = self.has_text = False
        self.news = False
        """Set when a fact has changed; whoever notes the facts clears it."""
        self.unnamed_error = "api_error"
        self._counts_are_final = False
        self._output_counted = self._content_bytes = self._tool_calls = self._events = 0
        self._framer = Framer() if stream else None
        self._body = bytearray()

    def feed(self, chunk: bytes) -> None:
        if self._framer:
            self._read_events(self._framer.feed(chunk))
        elif len(self._body) + len(chunk) <= MAX_JSON_BYTES:
            self._body += chunk
        else:
            raise Unreadable("the reply is too large to read")

    def finish(self) -> None:
        if self._framer:
            self._read_events(self._framer.finish())
        else:
            self._read_whole(self._body)
            self.ended = True

    def usage(self) -> Usage | None:
        """None until the reply has said enough to count it."""
        if self.reported is None:
            return None
        return Usage(self.reported, estimated_output=self._estimated_output())

    @abstractmethod
    def _read_event(self, name: bytes, data: bytes) -> None: ...

    @abstractmethod
    def _read_whole(self, body: bytearray) -> None: ...

    def _read_events(self, events: list[tuple[bytes, bytes]]) -> None:
        for name, data in events:
            if self.ended:
                return
            self._events += 1
            if self._events > MAX_EVENTS:
                raise Unreadable("the stream has too many events")
            try:  # noqa: SIM105  A context manager would cost as much as the event.
                self._read_event(name, data)
            except UNREADABLE:
                pass

    def _read_content(self, size: int, is_text: bool) -> None:
        self._content_bytes += size
        self._counts_are_final = False
        if not self.has_text and (is_text or not self.has_content):
            self.has_content, self.has_text, self.news = True, is_text, True

    def _read_error(self, error: object) -> None:
        """Relays put the upstream's error type under `type`, or only its status under `code`."""
        fields = error if isinstance(error, dict) else {}
        code = fields.get("code")
        if isinstance(code, str) and len(code) == 3 and code.isdecimal():
            code = int(code)
        named = storable(fields.get("type"))
        if isinstance(code, int) and 400 <= code < 600 and (code == 529 or not named):
            named = error_type_for(code)
        self.error_type = named or self.unnamed_error
        self.news = True

    def _merge_usage(self, raw: msgspec.Raw) -> dict[str, Any]:
        """Counts are running totals: each replaces the one held, unless it is null."""
        if len(raw) > MAX_USAGE_BYTES:
            raise Unreadable("the usage object is too large")
        if not (raw and (fields := _decode_usage(text := bytes(raw)))):
            return {}
        if text.count(b"[") + text.count(b"{") > 32 and depth_of(fields) > 16:
            raise Unreadable("the usage object is nested too deeply")
        if self.reported is not None:
            fields = {name: value for name, value in fields.items() if value is not None}
            merged = self.reported | fields
            if len(merged) > len(self.reported) and len(msgspec.json.encode(merged)) > MAX_USAGE_BYTES:
                raise Unreadable("the usage object is too large")
            self.reported = merged
        else:
            self.reported = fields
        self.news = True
        return fields

    def _count_output(self, count: object) -> None:
        """Take a running total of output, which covers all content so far."""
        if isinstance(count, int) and 0 <= count <= MAX_COUNT:
            self._output_counted, self._content_bytes, self._tool_calls = count, 0, 0

    def _estimated_output(self) -> int | None:
        if self._counts_are_final:
            return None
        return self._output_counted + estimate_tokens(self.model, self._content_bytes, self._tool_calls)


def depth_of(value: object) -> int:
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
    return 0 if children is None else 1 + max(map(depth_of, children), default=0)
