"""The two cases in which meter changes a reply's body."""

import re
from typing import Protocol

import msgspec

from meter.wire.batch import point_results_at
from meter.wire.reader import MAX_JSON_BYTES, UNREADABLE
from meter.wire.sse import MAX_EVENT_BYTES, Framer

_AFTER_BLANK_LINE = re.compile(rb"(?<=\n\n)|(?<=\n\r\n)")


class Edit(Protocol):
    def apply(self, plain: bytes, last: bool) -> bytes:
        """The bytes to relay in place of these."""


class PointResultsAtMeter:
    """SDKs follow a batch's `results_url` with the caller's key, which would take them past meter."""

    def __init__(self, base_url: str) -> None:
        self._base_url = base_url
        self._held = bytearray()

    def apply(self, plain: bytes, last: bool) -> bytes:
        self._held += plain
        if not last and len(self._held) < MAX_JSON_BYTES:
            return b""
        body, self._held = bytes(self._held), bytearray()
        return point_results_at(body, self._base_url)


class _Chunk(msgspec.Struct):
    choices: list[msgspec.Raw] | None = None
    usage: dict[str, msgspec.Raw] | None = None


class HideUsageChunk:
    """Meter asked for usage, and the caller did not: its code may expect a choice in every chunk."""

    def __init__(self) -> None:
        self._held = bytearray()

    def apply(self, plain: bytes, last: bool) -> bytes:
        self._held += plain
        if not (last or b"\n" in plain or len(self._held) > MAX_EVENT_BYTES):
            return b""
        events = _AFTER_BLANK_LINE.split(self._held)
        self._held = bytearray() if last or len(events[-1]) > MAX_EVENT_BYTES else bytearray(events.pop())
        return b"".join(event for event in events if b'"prompt_tokens"' not in event or not _is_only_usage(event))


def _is_only_usage(event: bytes) -> bool:
    try:
        [(_, data)] = Framer().feed(bytes(event))
        chunk = msgspec.json.decode(data, type=_Chunk)
    except UNREADABLE:
        return False
    return bool(chunk.usage) and not chunk.choices
