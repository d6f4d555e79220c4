"""Message Batches: the batch object, and the JSON lines of its results."""

import contextlib
import re
from collections.abc import Iterator

import msgspec
from msgspec import Raw, Struct

from meter.wire.messages import MessagesReader
from meter.wire.reader import MAX_JSON_BYTES, UNREADABLE, Reader, decode_leniently
from meter.wire.usage import storable

_RESULTS_URL = re.compile(rb'("results_url"\s*:\s*")[^"]*?batches\\?/([\w-]+)\\?/results[^"]*"')


class BatchState(Struct, gc=False):
    id: str
    processing_status: str | None = None


class _Result(Struct, gc=False):
    type: str
    message: Raw = Raw()


class _Line(Struct, gc=False):
    custom_id: str
    result: _Result


_decode_line = msgspec.json.Decoder(_Line).decode


def read_batch(body: bytes) -> BatchState | None:
    try:
        state = msgspec.json.decode(body, type=BatchState)
    except UNREADABLE:
        return None
    return state if state.id == storable(state.id) else None


def point_results_at(body: bytes, base_url: str) -> bytes:
    """Rewrite each `results_url` in a batch or a list of batches, and no other byte."""
    base = msgspec.json.encode(base_url)[1:-1]
    return _RESULTS_URL.sub(lambda url: b'%b%b/v1/messages/batches/%b/results"' % (url[1], base, url[2]), body)


class ResultsReader:
    """Yields the `custom_id` and the facts of each result that succeeded; the other kinds are free."""

    def __init__(self) -> None:
        self.bad_lines = 0
        self._pending = bytearray()
        self._overflowed = False

    def feed(self, chunk: bytes) -> Iterator[tuple[str, Reader]]:
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            line, self._pending = self._pending + end, bytearray()
            if self._overflowed:
                self.bad_lines += 1
                self._overflowed = False
            elif line.strip():
                yield from self._read(line)
        self._pending += rest
        if len(self._pending) > MAX_JSON_BYTES:
            self._overflowed = True
            self._pending.clear()

    def finish(self) -> Iterator[tuple[str, Reader]]:
        return self.feed(b"\n")

    def _read(self, line: bytearray) -> Iterator[tuple[str, Reader]]:
        try:
            entry = decode_leniently(_decode_line, line)
        except UNREADABLE:
            self.bad_lines += 1
            return
        if entry.result.type == "succeeded":
            reader = MessagesReader(stream=False)
            # A message that cannot be read still cost money, and gets a row that says its usage is unknown.
            with contextlib.suppress(*UNREADABLE):
                reader.feed(bytes(entry.result.message))
                reader.finish()
            yield entry.custom_id, reader
