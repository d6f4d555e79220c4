"""Reading the journal: each follower has a cursor of its own in every writer's folder."""

import contextlib
import fcntl
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from meter.ledger import records
from meter.ledger.call import Call
from meter.ledger.times import SECOND, now

BATCH_BYTES = 8 * 2**20
BATCH_CALLS = 4_000
"""A backlog's segments are joined until a batch has this many, as each batch rewrites the same rollup rows."""

_KINDS = {"ledger": (records.CLOSED, records.RESULT), "telemetry": (records.CLOSED, records.BOOKED)}
_RECORD_START = re.compile(rb'(?=[0-9a-f]{8} [A-Z] \{"id":)')
_ID_START = len(b'00000000 O {"id":"')

_Place = tuple[int, int]
"""A segment's number and an offset in it."""
_OpenCalls = dict[bytes, bytes]
"""The last line of each call that is open, by its id."""


class Follower:
    """`on_damage` gets each run of bytes that is not a record."""

    def __init__(self, journal: Path, name: str, on_damage: Callable[[bytes], None] = lambda damage: None) -> None:
        self._journal, self._name, self._kinds, self._on_damage = journal, name, _KINDS[name], on_damage
        # For each writer, a cursor and what was open there, which saves reading each segment twice.
        self._remembered: dict[Path, tuple[_Place, _OpenCalls]] = {}

    def follow(self, take: Callable[[list[Call]], None]) -> bool:
        """Hand over a batch of closed calls from each writer, and say whether more may be waiting.

        A cursor moves only after `take` has returned, so what it fails on comes again.
        """
        more = False
        for writer in writers(self._journal):
            with contextlib.suppress(_Gone):
                more |= self._follow_writer(writer, take)
        return more

    def _follow_writer(self, writer: Path, take: Callable[[list[Call]], None]) -> bool:
        calls: list[Call] = []
        with _unless_gone():
            place = saved = _cursor(writer, self._name)
            more = True
            while more and len(calls) < BATCH_CALLS:
                place, more = self._read_on(writer, place, calls)
        if calls:
            take(calls)
        if place != saved:
            with _unless_gone():
                _save_cursor(writer, self._name, *place)
        return more

    def _read_on(self, writer: Path, place: _Place, calls: list[Call]) -> tuple[_Place, bool]:
        """Adds to `calls` from one segment. Returns the place after them, and whether more may be waiting."""
        # In this order: once the writer is dead or has moved on, what is read next is all there is.
        dead = _is_dead(writer)
        ahead = [n for n in _segments(writer) if n >= place[0] and (dead or n != records.SPARE)]
        if not ahead:
            return (records.FINISHED, 0) if dead else place, False
        number, offset = place if ahead[0] == place[0] else (ahead[0], 0)
        data = _read(writer, number, offset, BATCH_BYTES)
        full = len(data) == BATCH_BYTES
        finished = not full and (dead or len(ahead) > 1)
        if not finished:
            data = data[: data.rfind(b"\n") + 1 or full * BATCH_BYTES]
            if not data:
                return place, False
        still_open = self._open_at(writer, number, offset)
        calls += self._closed_calls(data, still_open)
        if finished:
            calls += _abandoned(still_open, writer, ahead[1:2])
            return ((*ahead, records.FINISHED)[1], 0), True
        place = number, offset + len(data)
        self._remembered[writer] = place, still_open
        return place, full

    def _open_at(self, writer: Path, number: int, offset: int) -> _OpenCalls:
        place, still_open = self._remembered.pop(writer, (None, {}))
        if place != (number, offset):
            still_open = {}
            for kind, line in _records(_read(writer, number, 0, offset)) if offset else ():
                _track(still_open, kind, line)
        return still_open

    def _closed_calls(self, data: bytes, still_open: _OpenCalls) -> list[Call]:
        calls = []
        for kind, line in _records(data):
            _track(still_open, kind, line)
            if kind is None:
                self._on_damage(line)
            elif kind in self._kinds:
                try:
                    calls.append(records.call_of(line))
                except ValueError:
                    self._on_damage(line)
        return calls


@dataclass(frozen=True)
class Backlog:
    size: int
    age: float
    """Seconds since the end of the oldest call that the ledger has not taken."""


def backlog(journal: Path) -> Backlog:
    size = 0
    oldest = moment = now()
    for writer in writers(journal):
        with contextlib.suppress(FileNotFoundError):
            cursor, offset = _cursor(writer, "ledger")
            for number in _segments(writer):
                if cursor <= number < records.SPARE:
                    start = offset if number == cursor else 0
                    size += max(0, records.segment_path(writer, number).stat().st_size - start)
                    if number <= cursor + 1:
                        oldest = min(oldest, _first_ending(writer, number, start) or oldest)
    return Backlog(size, (moment - oldest) / SECOND)


def caught_up_check(journal: Path) -> Callable[[], bool]:
    """A test of whether the ledger has taken all that is in the journal at this moment."""
    ends = {}
    for writer in writers(journal):
        with contextlib.suppress(FileNotFoundError, ValueError):
            last = max(set(_segments(writer)) - {records.SPARE})
            size = records.segment_path(writer, last).stat().st_size
            ends[writer] = (records.FINISHED, 0) if _is_dead(writer) else (last, size) if size else (0, 0)
    return lambda: all(_cursor(writer, "ledger") >= end or not writer.exists() for writer, end in ends.items())


def holds_unbooked_calls(journal: Path) -> bool:
    """Whether writers that are gone left any record that the ledger still needs."""
    for writer in writers(journal):
        cursor, _ = _cursor(writer, "ledger")
        if any(_read(writer, number, 0, 1) for number in _segments(writer) if number >= cursor):
            return True
    return False


def sweep(journal: Path, followers: Sequence[str] = records.FOLLOWERS) -> None:
    """Delete what all of `followers` have passed. Only the bookkeeper may."""
    for writer in writers(journal):
        passed = min(_cursor(writer, follower)[0] for follower in followers)
        if passed == records.FINISHED:
            shutil.rmtree(writer.rename(writer.with_name(f".{writer.name}")))
            continue
        numbers = _segments(writer)
        if done := [number for number in numbers if number < passed]:
            # The next segment carries the open calls, and must be on disk before their older records go.
            for number in numbers[len(done) :][:1]:
                with records.segment_path(writer, number).open("rb") as successor:
                    os.fsync(successor)
            for number in done:
                records.segment_path(writer, number).unlink()
    for name in os.listdir(journal):
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            if name.startswith(".") and time.time() - (journal / name).stat().st_mtime > 60:
                shutil.rmtree(journal / name)


def writers(journal: Path) -> list[Path]:
    """Oldest first, since their names are UUIDv7s."""
    with os.scandir(journal) as entries:
        return sorted(Path(entry.path) for entry in entries if len(entry.name) == 36 and entry.is_dir())


class _Gone(Exception):
    """The bookkeeper swept a file away while it was being read."""


@contextlib.contextmanager
def _unless_gone() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise _Gone from error


def _is_dead(writer: Path) -> bool:
    descriptor = os.open(writer, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    finally:
        os.close(descriptor)
    return True


def _segments(writer: Path) -> list[int]:
    suffix = f".v{records.FORMAT}"
    return sorted(int(name[:9]) for name in os.listdir(writer) if name[9:] == suffix and name[:9].isdecimal())


def _cursor(writer: Path, follower: str) -> _Place:
    """A lost or damaged cursor starts again, which the ledger takes as a replay."""
    for _ in range(2):  # A read may meet a write halfway.
        with contextlib.suppress(FileNotFoundError, ValueError):
            saved = records.cursor_path(writer, follower).read_bytes()
            segment, offset = map(int, saved.split()[1:])
            if saved.startswith(records.cursor_bytes(segment, offset)):
                return segment, offset
    return 0, 0


def _save_cursor(writer: Path, follower: str, segment: int, offset: int) -> None:
    descriptor = os.open(records.cursor_path(writer, follower), os.O_WRONLY | os.O_CREAT, 0o600)
    try:
        os.ftruncate(descriptor, os.write(descriptor, records.cursor_bytes(segment, offset)))
    finally:
        os.close(descriptor)


def _read(writer: Path, number: int, offset: int = 0, most: int | None = None) -> bytes:
    with records.segment_path(writer, number).open("rb", buffering=0) as segment:
        left = max(0, os.fstat(segment.fileno()).st_size - offset)
        data = os.pread(segment.fileno(), min(left, most or left), offset)
    return data.rstrip(b"\0") if number == records.SPARE else data


def _records(data: bytes) -> Iterator[tuple[bytes | None, bytes]]:
    for line in data.split(b"\n"):
        if kind := records.kind_of(line):
            yield kind, line
        elif line:
            # Damage that took a newline with it has joined this record to the one before.
            yield from ((records.kind_of(part), part) for part in _RECORD_START.split(line) if part)


def _id_in(line: bytes) -> bytes:
    return line[_ID_START : line.find(b'"', _ID_START)]


def _track(still_open: _OpenCalls, kind: bytes | None, line: bytes) -> None:
    if kind == records.OPEN:
        still_open[_id_in(line)] = line
    elif kind:
        still_open.pop(_id_in(line), None)


def _abandoned(left_open: _OpenCalls, writer: Path, successor: list[int]) -> list[Call]:
    """Those of the calls that a finished segment leaves open which the next one does not carry on."""
    carried = _read(writer, successor[0]) if left_open and successor else b""
    # A segment opens with the calls that it carries, so this seldom reads far.
    for kind, line in _records(carried):
        if not left_open:
            break
        if kind:
            left_open.pop(_id_in(line), None)
    calls = []
    for line in left_open.values():
        with contextlib.suppress(ValueError):
            calls.append(records.call_of(line))
            calls[-1].outcome = "error" if calls[-1].error_type else "interrupted"
    return calls


def _first_ending(writer: Path, number: int, offset: int) -> int | None:
    with records.segment_path(writer, number).open("rb") as segment:
        segment.seek(offset)
        for line in segment:
            if records.kind_of(line[:-1]) in _KINDS["ledger"]:
                with contextlib.suppress(ValueError):
                    call = records.call_of(line)
                    return call.started_at + (call.duration_ms or 0) * 1000
    return None
