"""The journal's format on disk.

Each writer has a folder, which it keeps locked while it lives. The folder holds numbered segments,
a spare segment, and a cursor for each follower. A segment is lines of `CRC32 KIND JSON`, and it
opens with the calls that were open when it was begun.
"""

import zlib
from pathlib import Path

import msgspec

from meter.ledger.call import Call

FORMAT = 1

OPEN = b"O"
CLOSED = b"C"
RESULT = b"R"
"""A batch result that was downloaded, perhaps not for the first time. Only the ledger can tell."""
BOOKED = b"B"
"""A batch result that the ledger took as new, for the metrics to count."""

SPARE = 999_999_999
"""The number of the segment that is allocated ahead, for the last words of calls when the disk is full."""
FINISHED = SPARE + 1
FOLLOWERS = ("ledger", "telemetry")

_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(Call).decode


def to_line(kind: bytes, call: Call) -> bytes:
    body = kind + b" " + _encode(call)
    return b"%08x %b\n" % (zlib.crc32(body), body)


def kind_of(line: bytes) -> bytes | None:
    """None for a damaged line. Lines come without their newline."""
    return line[9:10] if line[:9] == b"%08x " % zlib.crc32(line[9:]) and len(line) > 11 else None


def call_of(line: bytes) -> Call:
    return _decode(line[11:])


def segment_path(writer: Path, number: int) -> Path:
    return writer / f"{number:09d}.v{FORMAT}"


def cursor_path(writer: Path, follower: str) -> Path:
    return writer / f"{follower}.cursor"


def cursor_bytes(segment: int, offset: int) -> bytes:
    """Always of one size, so that it is saved in place even on a full disk."""
    place = b"%010d %012d" % (segment, offset)
    return b"%08x %b\n" % (zlib.crc32(place), place)
