"""Calls that wait for a rate. Until they have one, what their payer owes is not known."""

import sqlalchemy as sa

from meter.ledger.database import pruned_before
from meter.ledger.schema import key_totals
from meter.ledger.spans import in_piece
from meter.ledger.times import DAY


def awaiting_a_rate(connection: sa.Connection, scope: str, subject: str, since: int, until: int) -> int:
    """`scope` is `key` or `customer`. Calls on pruned days can never be priced, so nothing waits for them."""
    days = in_piece(key_totals, DAY, max(since, pruned_before(connection)), until)
    count = sa.select(sa.func.sum(key_totals.c.unpriced)).where(*days, key_totals.c[scope] == subject)
    return int(connection.scalar(count) or 0)
