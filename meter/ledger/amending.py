"""What the jobs that change past days share: repricing, rebuilding and pruning."""

import contextlib
from collections.abc import Iterator

import sqlalchemy as sa

from meter.ledger import rollups
from meter.ledger.database import Ledger
from meter.ledger.schema import meta


@contextlib.contextmanager
def amending(ledger: Ledger) -> Iterator[sa.Connection]:
    """A write transaction that excludes others of its kind on every machine. Booking does not take this lock."""
    with ledger.writing() as connection:
        connection.execute(meta.select().where(meta.c.name == "pruned_before").with_for_update())
        yield connection


def correct_rollups(connection: sa.Connection, differences: dict[rollups.Rollup, rollups.Sums]) -> None:
    """Add differences, which commutes with live booking, and drop the rollup rows that they empty."""
    rollups.add(connection, differences)
    for rollup, sums in differences.items():
        table = rollup.table
        names = [column.name for column in table.primary_key]
        # Only a row whose first measure, its count of calls or tokens, went down can have become empty.
        if shrunk := [dict(zip(names, key, strict=True)) for key, values in sums.items() if values[0] < 0]:
            empty = (column == (sa.bindparam(column.name) if column.primary_key else 0) for column in table.c)
            connection.execute(table.delete().where(*empty), shrunk)
