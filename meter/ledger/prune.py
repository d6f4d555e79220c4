"""Dropping the detail of old calls. Rollups, statements and the record of charged batch results stay."""

import time
from collections.abc import Callable

import sqlalchemy as sa

from meter.errors import BadInput
from meter.ledger.amending import amending
from meter.ledger.database import Ledger, pruned_before, write_meta
from meter.ledger.schema import batches, calls, earlier_charges, model_totals
from meter.ledger.selection import Column
from meter.ledger.spans import ROWS, in_piece
from meter.ledger.times import DAY, day_of, now

CHUNK_ROWS = 2_000


def at_stake(ledger: Ledger, before: int) -> tuple[int, int]:
    """How many calls would be dropped, and how many with no rate could then no longer be priced."""
    _require_old_enough(before)
    with ledger.reading() as connection:
        count = connection.scalar(sa.select(sa.func.count()).where(*_prunable(0, before)))
        days = in_piece(model_totals, DAY, pruned_before(connection), before)
        unpriced = connection.scalar(sa.select(sa.func.sum(model_totals.c.unpriced)).where(*days))
    return int(count or 0), int(unpriced or 0)


def prune(ledger: Ledger, before: int, advance: Callable[[int], None] = lambda calls: None) -> int:
    """`before` is the start of a UTC day. Returns how many calls were dropped.

    The edge moves first, so nothing reads a day that is half gone.
    """
    _require_old_enough(before)
    with amending(ledger) as connection:
        write_meta(connection, "pruned_before", str(max(before, pruned_before(connection))))
    dropped = since = 0
    while True:
        oldest = sa.select(calls.c.id, calls.c.started_at).where(*_prunable(since, before))
        with ledger.reading() as connection:
            if not (chunk := connection.execute(oldest.order_by(calls.c.started_at).limit(CHUNK_ROWS)).all()):
                return dropped
        ids, since = [row.id for row in chunk], chunk[-1].started_at
        with amending(ledger) as connection:
            began = time.monotonic()
            connection.execute(earlier_charges.delete().where(earlier_charges.c.call_id.in_(ids)))
            dropped += connection.execute(calls.delete().where(calls.c.id.in_(ids))).rowcount
        advance(len(ids))
        if ledger.is_sqlite:
            # SQLite's writers poll for the lock and do not queue, so they need gaps to find it free.
            time.sleep((time.monotonic() - began) / 2)


def _prunable(since: int, before: int) -> list[Column]:
    # Reports find an outstanding batch through the call that made it.
    needed = sa.select(batches.c.call_id).where(batches.c.collected_at.is_(None))
    return [*in_piece(calls, ROWS, since, before), calls.c.id.not_in(needed)]


def _require_old_enough(before: int) -> None:
    if before > (latest := now() // DAY * DAY - DAY):
        raise BadInput("before", f"calls of today and yesterday may still be open; the latest day is {day_of(latest)}")
