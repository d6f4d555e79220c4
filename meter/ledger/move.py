"""Moving a SQLite ledger to PostgreSQL."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import psycopg
import sqlalchemy as sa

from meter.errors import BadInput, MeterError
from meter.ledger import bulk
from meter.ledger.books import Books
from meter.ledger.database import Ledger, read_meta
from meter.ledger.recovery import unserved
from meter.ledger.schema import calls, meta, metadata

CHUNK_ROWS = 5_000

Advance = Callable[[int], None]


def move(books: Books, target: Ledger, advance: Advance = lambda rows: None) -> int:
    """Returns how many calls were moved.

    The target is filled and verified in one transaction, so it is either empty or whole. The ledger's id
    goes with it, and so the journal follows.
    """
    if target.is_sqlite:
        raise BadInput("to", "must be a postgresql:// URL")
    if not books.ledger.is_sqlite:
        raise MeterError("this ledger is on PostgreSQL already; move it with pg_dump and pg_restore")
    if books.database and not books.folder.binding():
        raise MeterError(
            f"name the data folder that serves {books.database} with --data-dir, so that its journal follows"
        )
    ledger_id = books.ledger.prepare()
    # The old ledger stays locked, so that no command writes what the new one would lack.
    with unserved(books.folder), books.ledger.writing() as old:
        books.folder.claim(books.database, ledger_id)
        target.prepare()
        with target.writing() as new:
            new.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0; SET LOCAL statement_timeout = 0")
            # A target with this id is from a move that was cut short after its commit, and needs only verifying.
            if read_meta(new, "ledger_id") != ledger_id:
                _require_empty(new, target)
                _fill(old, new, advance)
            for table in metadata.sorted_tables:
                if _digest(old, table, advance) != _digest(new, table, advance):
                    raise MeterError(f"`{table.name}` differs between this ledger and {target.address}; nothing moved")
        bulk.insert(old, meta, [("moved_to", target.address)])
        moved = old.execute(sa.select(sa.func.count()).select_from(calls)).scalar_one()
    books.folder.bind(target.address, ledger_id, books.prices_file)
    return moved


def _require_empty(new: sa.Connection, target: Ledger) -> None:
    # Asked before locking too, so that a ledger in use is not held up.
    for lock in ("ACCESS SHARE", "ACCESS EXCLUSIVE"):
        new.exec_driver_sql(f"LOCK TABLE {', '.join(metadata.tables)} IN {lock} MODE")
        if any(new.execute(table.select().limit(1)).first() for table in metadata.sorted_tables if table is not meta):
            raise MeterError(f"the database at {target.address} already holds a ledger; name an empty one")


def _fill(old: sa.Connection, new: sa.Connection, advance: Advance) -> None:
    new.execute(meta.delete())
    for table in metadata.sorted_tables:
        # Building an index afterwards is faster than keeping it up.
        for index in table.indexes:
            index.drop(new)
        columns = ", ".join(f'"{column.name}"' for column in table.c)
        try:
            with new.connection.cursor().copy(f"COPY {table.name} ({columns}) FROM STDIN") as copy:
                for chunk in _chunks(old, table, advance):
                    for row in chunk:
                        copy.write_row(row)
        except psycopg.Error as error:
            raise MeterError(f"cannot copy `{table.name}`, so nothing moved: {str(error).splitlines()[0]}") from None
        for index in table.indexes:
            index.create(new)
        new.exec_driver_sql(f"ANALYZE {table.name}")


def _digest(connection: sa.Connection, table: sa.Table, advance: Advance) -> int:
    """Of every value, in whatever order the rows come."""
    return sum(hash(tuple(row)) for chunk in _chunks(connection, table, advance) for row in chunk)


def _chunks(connection: sa.Connection, table: sa.Table, advance: Advance) -> Iterator[Sequence[Any]]:
    for chunk in connection.execute(table.select(), execution_options={"yield_per": CHUNK_ROWS}).partitions(CHUNK_ROWS):
        yield chunk
        advance(len(chunk))
