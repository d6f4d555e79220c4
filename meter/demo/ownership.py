"""Keeping invented calls apart from real ones: the demo marks its folder and its ledger, and uses no others."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import sqlalchemy as sa

from meter.demo.replies import ID_MARK
from meter.errors import BadInput, MeterError
from meter.ledger.bookkeeper import catch_up
from meter.ledger.books import Books
from meter.ledger.database import Ledger, parse_url
from meter.ledger.schema import calls, meta

MARK = "demo"


@contextlib.contextmanager
def claimed(folder: Path, database: str | None) -> Iterator[Books]:
    """The demo's own books, which no server uses until the block ends. What is refused is left as it was."""
    folder = folder.expanduser()
    if folder.exists() and not (folder / MARK).is_file() and any(folder.iterdir()):
        raise BadInput("data-dir", f"{folder} holds files that are not the demo's; name an empty or new folder")
    if database:
        with contextlib.closing(Ledger(parse_url(database))) as ledger:
            _refuse_unmarked(ledger)
    books = Books(folder, database)
    (folder / MARK).touch()
    with contextlib.closing(books.ledger), books.folder.lock("server", wait=2) as mine:
        if not mine:
            raise MeterError(f"another meter is already serving from {books.folder.path}")
        _refuse_unmarked(books.ledger)
        books.ledger.prepare()
        with books.ledger.writing() as connection:
            if not _is_marked(connection):
                connection.execute(meta.insert().values(name=MARK, value="every call here is invented"))
        catch_up(books)
        _refuse_real_calls(books.ledger)
        yield books


def _is_marked(connection: sa.Connection) -> bool:
    return connection.scalar(sa.select(meta.c.name).where(meta.c.name == MARK)) is not None


def _refuse_unmarked(ledger: Ledger) -> None:
    with ledger.reading() as connection:
        tables = set(sa.inspect(connection).get_table_names())
        if tables and not ({meta.name, calls.name} <= tables and _is_marked(connection)):
            raise BadInput("database", f"{ledger.address} holds tables that are not the demo's; name an empty one")


def _refuse_real_calls(ledger: Ledger) -> None:
    """`meter serve` or `meter run` may have been pointed here since."""
    with ledger.reading() as connection:
        real = sa.select(calls.c.id).where(~calls.c.message_id.startswith(f"msg_{ID_MARK}", autoescape=True))
        if connection.scalar(real.limit(1)):
            raise MeterError(f"{ledger.address} has taken real calls since the demo made it; give the demo a new place")
