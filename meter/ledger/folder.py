"""The data folder: its files, its locks, and the ledger that its journal belongs to."""

import contextlib
import fcntl
import hashlib
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec
import platformdirs

from meter.errors import MeterError
from meter.ledger import records
from meter.ledger.follower import holds_unbooked_calls, writers


class Binding(msgspec.Struct):
    """What the last server ran with, so that a command which drains its journal does as it would have."""

    format: int = records.FORMAT
    database: str | None = None
    """The ledger's address, with no password. None for the folder's own SQLite file."""
    ledger: str | None = None
    """The ledger's id, once it has been reached."""
    prices: str | None = None

    def names(self, database: str | None, ledger: str | None) -> bool:
        """By id where both sides know it, and else by address."""
        return self.ledger == ledger if self.ledger and ledger else self.database == database


class WrongLedger(MeterError):
    pass


class DataFolder:
    def __init__(self, path: Path | None = None) -> None:
        self.path = (path or platformdirs.user_data_path("meter", appauthor=False)).expanduser().absolute()
        self.journal = self.path / "journal"
        self.set_aside = self.path / "set-aside"
        self.sqlite = self.path / "ledger.db"
        self.known_keys = self.path / "keys.json"
        self._binding = self.path / "folder.json"
        try:
            self._refuse_newer()
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not any(self.path.iterdir()) and self.path.stat().st_uid == os.getuid():
                self.path.chmod(0o700)
            self.journal.mkdir(mode=0o700, exist_ok=True)
            self.set_aside.mkdir(mode=0o700, exist_ok=True)
        except OSError as error:
            inner = f" ({error.filename})" * (error.filename not in (None, str(self.path)))
            raise MeterError(f"cannot use the data folder {self.path}: {error.strerror}{inner}") from None

    def binding(self) -> Binding | None:
        try:
            return msgspec.json.decode(self._binding.read_bytes(), type=Binding)
        except FileNotFoundError:
            return None
        except ValueError as error:
            raise MeterError(f"{self._binding} is damaged, or from a newer meter: {error}") from None

    def bind(self, database: str | None, ledger: str | None, prices: Path | None) -> None:
        """Name the ledger that a starting server writes to. `ledger` is None if it cannot be reached yet."""
        before = self.binding()
        if before and holds_unbooked_calls(self.journal):
            # An address that never answered may have been mistyped, so it can be corrected, but not dropped.
            corrected = before.ledger is None and database is not None
            if not (corrected or before.names(database, ledger)):
                raise self._wrong_ledger(before, database)
            ledger = ledger or before.ledger
        binding = Binding(database=database, ledger=ledger, prices=str(prices.absolute()) if prices else None)
        if binding != before:
            self.replace(self._binding, msgspec.json.encode(binding))

    def claim(self, database: str | None, ledger: str, may_have_moved: bool = False) -> None:
        """Make sure that the journal drains into no ledger but its own. A copy of that has its id, elsewhere."""
        if binding := self.binding():
            in_place = may_have_moved or binding.database == database
            if not (in_place and binding.names(database, ledger)):
                raise self._wrong_ledger(binding, database)
            if binding.ledger is None:
                binding.ledger = ledger
                self.replace(self._binding, msgspec.json.encode(binding))

    @contextlib.contextmanager
    def lock(self, name: str, wait: float = 0) -> Iterator[bool]:
        """Yields whether the lock was had. Forked processes share it, and it is free once all are gone."""
        descriptor = self._open_private(self.path / f"{name}.lock", os.O_RDWR | os.O_CREAT)
        try:
            deadline = time.monotonic() + wait
            while not (held := _try_lock(descriptor)) and time.monotonic() < deadline:
                time.sleep(0.02)
            yield held
        finally:
            os.close(descriptor)

    def put_aside(self, kind: str, content: bytes) -> bool:
        """Keep what cannot be stored, and say whether it is new: a replay brings it again."""
        path = self.set_aside / f"{kind}-{hashlib.sha256(content).hexdigest()[:16]}"
        if path.exists():
            return False
        self.replace(path, content)
        return True

    def count_set_aside(self) -> int:
        return sum(not name.startswith(".") for name in os.listdir(self.set_aside))

    def replace(self, path: Path, content: bytes) -> None:
        """Write a private file whole or not at all."""
        draft = path.with_name(f".{path.name}.{os.getpid()}")
        try:
            with open(draft, "wb", opener=self._open_private) as file:
                file.write(content)
                file.flush()
                os.fsync(file)
            draft.rename(path)
        finally:
            draft.unlink(missing_ok=True)

    def _wrong_ledger(self, binding: Binding, database: str | None) -> WrongLedger:
        return WrongLedger(
            f"the journal in {self.path} belongs to {'an earlier' if binding.database == database else 'the'} ledger "
            f"at {binding.database or self.sqlite}; let it drain there, or run `meter journal take-over --force`"
        )

    def _open_private(self, path: Path | str, flags: int) -> int:
        """A command run as root must not leave files that the server's user cannot open."""
        descriptor = os.open(path, flags | os.O_NOFOLLOW, 0o600)
        if os.geteuid() == 0 and (folder := self.path.stat()).st_uid and os.fstat(descriptor).st_nlink == 1:
            with contextlib.suppress(PermissionError):
                os.fchown(descriptor, folder.st_uid, folder.st_gid)
        return descriptor

    def _refuse_newer(self) -> None:
        formats = [binding.format] if (binding := self.binding()) else []
        for writer in writers(self.journal) if self.journal.is_dir() else ():
            with contextlib.suppress(FileNotFoundError):
                formats += [int(found[1]) for name in os.listdir(writer) if (found := re.search(r"\.v(\d+)$", name))]
        if max(formats, default=0) > records.FORMAT:
            raise MeterError(f"the journal in {self.path} was written by a newer meter; upgrade this one")


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
