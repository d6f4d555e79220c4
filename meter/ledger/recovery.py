"""Booking what a data folder still holds: the journal of a machine that is gone, and set-aside records."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from meter.errors import MeterError
from meter.ledger import records
from meter.ledger.booking import book
from meter.ledger.bookkeeper import Bookkeeper
from meter.ledger.books import Books
from meter.ledger.call import Call
from meter.ledger.database import Refused, Unavailable
from meter.ledger.folder import DataFolder
from meter.ledger.times import rfc3339

# Another command may hold a lock for a moment, and a killed server's children may take one to end.
LOCK_WAIT_SECONDS = 2


@contextlib.contextmanager
def unserved(folder: DataFolder) -> Iterator[None]:
    """Keeps servers and bookkeepers out of the folder."""
    with folder.lock("server", LOCK_WAIT_SECONDS) as no_server:
        if not no_server:
            raise MeterError(f"a server is using {folder.path}; stop it first")
        with folder.lock("books", LOCK_WAIT_SECONDS) as no_bookkeeper:
            if not no_bookkeeper:
                raise MeterError(f"another command is draining the journal in {folder.path}; try again after it")
            yield


def take_over(books: Books, force: bool) -> int:
    """Drain the journal, and return how many calls were new. With `force`, into a ledger that is not its own."""
    with unserved(books.folder):
        ledger_id = books.ledger.prepare()
        if not force:
            books.folder.claim(books.database, ledger_id, may_have_moved=True)
        bookkeeper = Bookkeeper(books)
        bookkeeper.drain(("ledger",))
        if force:
            books.folder.bind(books.database, ledger_id, books.prices_file)
    return bookkeeper.booked


def retry(books: Books, on_pruned_days: bool) -> Iterator[tuple[Path, str | None]]:
    """Yields each set-aside file, with why it stays; None if its call is now on the books and the file is gone."""
    books.folder.claim(books.database, books.ledger.prepare(), may_have_moved=True)
    prices = books.prices
    for path in sorted(books.folder.set_aside.glob("[!.]*")):
        call = None
        try:
            if (call := _closed_call(path.read_bytes())) is None:
                yield path, "damaged, so no call can be read from it"
                continue
            book(books.ledger, prices, [call], on_pruned_days)
        except Unavailable, MemoryError:
            raise
        except FileNotFoundError:
            continue  # Another retry has booked it.
        except Exception as error:
            which = f"call {call.id} of {rfc3339(call.started_at)}: " if call else ""
            yield path, which + (str(error) if isinstance(error, Refused) else repr(error))
        else:
            path.unlink(missing_ok=True)
            yield path, None


def _closed_call(content: bytes) -> Call | None:
    line = content.rstrip(b"\r\n")
    with contextlib.suppress(ValueError):
        if records.kind_of(line) in (records.CLOSED, records.RESULT):
            return records.call_of(line)
    return None
