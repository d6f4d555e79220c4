"""What each customer pays over cost."""

from decimal import Decimal, InvalidOperation
from typing import Any

import sqlalchemy as sa

from meter.billing.names import checked_name
from meter.errors import BadInput
from meter.ledger import bulk
from meter.ledger.database import Ledger
from meter.ledger.rollups import MONTH
from meter.ledger.schema import customers, key_totals, keys, statements

CUSTOMER_FIELDS = ("customer", "markup_percent")
MAX_MARKUP = 10_000


def set_markup(ledger: Ledger, customer: str, percent: str) -> Decimal:
    """It applies to every month that is not closed."""
    try:
        markup = Decimal(percent.strip().removesuffix("%"))
    except InvalidOperation:
        raise BadInput("markup", f"{percent!r} is not a number such as 20 or 12.5") from None
    if not markup.is_finite() or not -100 <= markup <= MAX_MARKUP or markup != round(markup, 4):
        raise BadInput("markup", f"must be from -100 to {MAX_MARKUP:,}, with at most four decimal places")
    with ledger.writing() as connection:
        bulk.insert(connection, customers, [(checked_name("customer", customer), f"{markup:f}")], "replace")
    return markup


def list_customers(ledger: Ledger) -> list[dict[str, Any]]:
    """Those with a markup, a key or a call."""
    with ledger.reading() as connection:
        markups = {row.name: row.markup_percent for row in connection.execute(customers.select())}
        callers = sa.select(key_totals.c.customer).where(key_totals.c.span == MONTH)
        names = {*markups, *connection.scalars(sa.union(callers, sa.select(keys.c.customer)))}
    return [{"customer": name, "markup_percent": markups.get(name, "0")} for name in sorted(filter(None, names))]


def current_markup(connection: sa.Connection, customer: str) -> Decimal:
    return Decimal(connection.scalar(_CURRENT, {"customer": customer}) or 0)


def closed_markups(connection: sa.Connection, customer: str) -> dict[int, Decimal]:
    """By the start of each month whose statement is closed."""
    return {month: Decimal(percent) for month, percent in connection.execute(_CLOSED, {"customer": customer})}


_CURRENT = sa.select(customers.c.markup_percent).where(customers.c.name == sa.bindparam("customer"))
_CLOSED = sa.select(statements.c.month, statements.c.markup_percent).where(
    statements.c.customer == sa.bindparam("customer")
)
