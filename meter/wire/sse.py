"""Server-sent events, framed as the HTML standard says, from chunks cut anywhere."""

import re

MAX_EVENT_BYTES = 16 * 2**20

Event = tuple[bytes, bytes]
"""An event's name (empty if it has none) and its data."""

_BOM = b"\xef\xbb\xbf"
_NAME = re.compile(rb"^event(?:: ?(.*))?$", re.MULTILINE)
_DATA = re.compile(rb"^data(?:: ?(.*))?$", re.MULTILINE)
_BLANK_LINES = re.compile(rb"\n\n+")
_USUAL_HEAD = re.compile(rb"(?:event: (.*)\n)?data: ")


class Framer:
    """Events over `limit` bytes are passed over and counted in `skipped`."""

    __slots__ = ("_after_cr", "_begun", "_limit", "_overflowed", "_pending", "between_events", "skipped")

    def __init__(self, limit: int = MAX_EVENT_BYTES) -> None:
        self.between_events = False
        self.skipped = 0
        self._limit = limit
        self._pending = bytearray()
        self._begun = self._after_cr = self._overflowed = False

    def feed(self, chunk: bytes) -> list[Event]:
        if self.between_events and chunk.endswith(b"\n\n") and b"\r" not in chunk:
            return list(filter(None, map(self._parse, _BLANK_LINES.split(chunk)[:-1])))
        if not self._begun:
            chunk = bytes(self._pending) + chunk
            if len(chunk) < len(_BOM) and _BOM.startswith(chunk):
                self._pending[:] = chunk
                return []
            self._pending.clear()
            self._begun = True
            chunk = chunk.removeprefix(_BOM)
        if not chunk:
            return []
        if self._after_cr or b"\r" in chunk:
            chunk = self._with_plain_line_ends(chunk)
        pending = self._pending
        if pending.endswith(b"\n"):
            # It may be the first half of a blank line.
            pending.pop()
            chunk = b"\n" + chunk
        *blocks, rest = _BLANK_LINES.split(chunk)
        if blocks and (pending or self._overflowed):
            blocks[0] = b"" if self._overflowed else bytes(pending) + blocks[0]
            pending.clear()
            self._overflowed = False
        events = list(filter(None, map(self._parse, blocks)))
        pending += rest if pending or self._overflowed else rest.lstrip(b"\n")
        if len(pending) > self._limit + 1:
            self.skipped += not self._overflowed
            self._overflowed = True
            del pending[:-1]
        self.between_events = not (pending or self._after_cr or self._overflowed)
        return events

    def finish(self) -> list[Event]:
        """The last event, if the stream ended without its blank line. Whether it is whole shows in its data."""
        self._after_cr = False
        return self.feed(b"\n\n")

    def _with_plain_line_ends(self, chunk: bytes) -> bytes:
        second_half = self._after_cr and chunk.startswith(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        return chunk[second_half:].replace(b"\r\n", b"\n").replace(b"\r", b"\n")

    def _parse(self, block: bytes) -> Event | None:
        block = block.lstrip(b"\n")
        if len(block) > self._limit:
            self.skipped += 1
            return None
        head = _USUAL_HEAD.match(block)
        if head and block.find(b"\n", head.end()) < 0:
            return head[1] or b"", block[head.end() :]
        if not (data := _DATA.findall(block)):
            return None
        names = _NAME.findall(block)
        return names[-1] if names else b"", b"\n".join(data)
