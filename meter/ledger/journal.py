"""Writing the journal: one `write` makes a fact safe from a crash."""

import contextlib
import fcntl
import logging
import os
import shutil
from collections import deque
from pathlib import Path

import uuid_utils

from meter.ledger import records
from meter.ledger.call import Call

SEGMENT_BYTES = 4 * 2**20
SPARE_BYTES = 4 * 2**20
ROOM_TO_RESUME = 2**18
MAX_UNWRITTEN = 100_000

log = logging.getLogger(__name__)


class Journal:
    """One process's writer. Call `tend` and then `sync` a few times a second.

    When a write fails, `failure` says why until `tend` has begun a new segment. Meanwhile records wait
    in memory and in the spare segment, whose blocks were allocated ahead.
    """

    def __init__(self, folder: Path) -> None:
        self.failure: str | None = None
        self.dropped = 0
        self._home = folder / str(uuid_utils.uuid7())
        self._open_calls: dict[str, Call] = {}
        self._unwritten: deque[bytes] = deque(maxlen=MAX_UNWRITTEN)
        self._lock = self._spare = self._segment = -1
        self._number = self._size = self._spare_used = self._rotate_at = 0
        self._retired: list[int] = []
        self._dirty = False
        self.tend()

    def note(self, call: Call) -> None:
        """Record a call as it stands. It is open until it has an outcome."""
        if call.outcome is None:
            self._open_calls[call.id] = call
            self.append(records.OPEN, call)
        else:
            self._open_calls.pop(call.id, None)
            self.append(records.CLOSED, call)

    def try_to_open(self, call: Call) -> bool:
        """Record a new call, or leave no trace of it."""
        if self.failure is None and self._write(records.to_line(records.OPEN, call)):
            self._open_calls[call.id] = call
            return True
        return False

    def append(self, kind: bytes, call: Call) -> None:
        line = records.to_line(kind, call)
        if self.failure is None and self._write(line):
            return
        if kind != records.OPEN:
            self.dropped += len(self._unwritten) == MAX_UNWRITTEN
            self._unwritten.append(line)
        if self._spare >= 0 and self._spare_used + len(line) <= SPARE_BYTES:
            with contextlib.suppress(OSError):
                self._spare_used += os.pwrite(self._spare, line, self._spare_used)

    def tend(self) -> None:
        """Begin a new segment if this one is full or has failed."""
        if self.failure is None and self._segment >= 0 and not os.fstat(self._segment).st_nlink:
            self._fail(FileNotFoundError(0, "its file was deleted"))
        if self.failure is None and self._size < self._rotate_at:
            return
        try:
            if self._lock < 0 or not self._home.exists():
                self._make_home()
            self._begin_segment()
        except OSError as error:
            if self._segment < 0:
                self._fail(error)
            return
        if self.failure is not None:
            log.warning("the journal can be written again")
            self.failure = None
            self._unwritten.clear()
            with contextlib.suppress(OSError):
                os.pwrite(self._spare, bytes(self._spare_used), 0)
                self._spare_used = 0

    @property
    def needs_sync(self) -> bool:
        return self._dirty or self.failure is not None

    def sync(self) -> None:
        """Make what was written safe from power loss. It blocks, and may run on a thread while others write."""
        self._dirty = False
        retired, self._retired = self._retired, []
        try:
            for descriptor in (*retired, self._segment, *(self._spare, self._lock) * bool(retired or self.failure)):
                if descriptor >= 0:
                    os.fsync(descriptor)
        except OSError as error:
            self._fail(error)
        finally:
            for descriptor in retired:
                os.close(descriptor)

    def close(self) -> None:
        self.tend()
        self.sync()
        for descriptor in (self._segment, self._spare, self._lock):
            if descriptor >= 0:
                os.close(descriptor)

    def _write(self, line: bytes) -> bool:
        try:
            written = os.write(self._segment, line)
            if written < len(line):
                _write_all(self._segment, line[written:])
        except OSError as error:
            self._fail(error)
            with contextlib.suppress(OSError):
                os.ftruncate(self._segment, self._size)
            return False
        self._size += len(line)
        self._dirty = True
        return True

    def _fail(self, error: OSError) -> None:
        if self.failure is None:
            log.error("the journal cannot be written: %s", error.strerror)
        self.failure = error.strerror or "unknown cause"

    def _make_home(self) -> None:
        """Built under a hidden name, so that no follower finds it unlocked and takes this writer for dead."""
        draft = self._home.with_name(f".{self._home.name}")
        with contextlib.ExitStack() as undo:
            draft.parent.mkdir(mode=0o700, exist_ok=True)
            draft.mkdir(mode=0o700)
            undo.callback(shutil.rmtree, draft, ignore_errors=True)
            undo.callback(os.close, lock := os.open(draft, os.O_RDONLY))
            fcntl.flock(lock, fcntl.LOCK_EX)
            undo.callback(os.close, spare := _create(records.segment_path(draft, records.SPARE)))
            _write_all(spare, bytes(SPARE_BYTES))
            for follower in records.FOLLOWERS:
                records.cursor_path(draft, follower).write_bytes(records.cursor_bytes(0, 0))
            draft.rename(self._home)
            # `sync` makes the new name durable, and closes this.
            self._retired.append(os.open(draft.parent, os.O_RDONLY))
            undo.pop_all()
        self._retired += [descriptor for descriptor in (self._lock, self._spare) if descriptor >= 0]
        self._lock, self._spare = lock, spare

    def _begin_segment(self) -> None:
        still_open = (records.to_line(records.OPEN, call) for call in self._open_calls.values())
        opening = b"".join((*self._unwritten, *still_open))
        draft = self._home / "draft"
        with contextlib.ExitStack() as undo:
            undo.callback(draft.unlink, missing_ok=True)
            undo.callback(os.close, segment := _create(draft, os.O_APPEND))
            # An empty file can be made on a full disk, so prove that there is room.
            _write_all(segment, opening + bytes(ROOM_TO_RESUME))
            os.ftruncate(segment, len(opening))
            draft.rename(records.segment_path(self._home, self._number + 1))
            undo.pop_all()
        if self._segment >= 0:
            self._retired.append(self._segment)
        self._segment, self._size, self._dirty = segment, len(opening), True
        self._number += 1
        self._rotate_at = 2 * len(opening) + SEGMENT_BYTES


def _create(path: Path, flags: int = 0) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | flags, 0o600)


def _write_all(descriptor: int, data: bytes) -> None:
    while data:
        data = data[os.write(descriptor, data) :]
