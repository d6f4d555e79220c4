"""Drawing up a customer's statement for a UTC month, and closing it."""

import contextlib
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

import msgspec
import sqlalchemy as sa
from msgspec.structs import replace

from meter.billing.customers import current_markup, list_customers
from meter.billing.names import checked_name
from meter.billing.statement import Line, Statement, UnknownCall
from meter.billing.unpriced import awaiting_a_rate
from meter.errors import BadInput, MeterError, NotFound
from meter.ledger import bulk
from meter.ledger.database import Ledger, pruned_before
from meter.ledger.rollups import MONTH
from meter.ledger.schema import batches, calls, customers, key_totals, line_totals, statements
from meter.ledger.spans import ROWS, in_piece
from meter.ledger.times import DAY, day_of, now, parse_time, rfc3339, start_of_month
from meter.pricing.charge import KINDS
from meter.pricing.money import rate_usd

MAX_UNKNOWN_LISTED = 1_000


class _Item(NamedTuple):
    """What a line counts. The rate is the customer's."""

    model: str
    kind: str
    usage_basis: str
    rate_usd: str

    def cents(self, quantity: int) -> Fraction:
        return Fraction(self.rate_usd) * 100 * quantity / (1 if self.kind == "web_search" else 10**6)

    def order(self) -> tuple[bool, str, int, Decimal]:
        return self.usage_basis == "estimated", self.model, KINDS.index(self.kind), Decimal(self.rate_usd)


class _Closed(NamedTuple):
    markup: Decimal
    statement: Statement


def parse_month(typed: str) -> int:
    with contextlib.suppress(BadInput):
        if (moment := parse_time("month", typed)) == start_of_month(moment):
            return moment
    raise BadInput("month", f"write {typed!r} as YYYY-MM, such as 2027-01")


def statement_for(ledger: Ledger, customer: str, month: int) -> Statement:
    """As it was closed; or else a draft, which is what closing it now would give."""
    customer = _known_customer(ledger, customer)
    with ledger.reading() as connection:
        closed = _closed_months(connection, customer)
        if month in closed:
            return closed[month].statement
        return _draft(connection, customer, month, current_markup(connection, customer), closed)


def close(ledger: Ledger, customer: str, month: int) -> Statement:
    """Closing a month again changes nothing."""
    customer = _known_customer(ledger, customer)
    if now() < start_of_month(month, months_on=1):
        raise MeterError(f"{_name(month)} has not ended in UTC, so it cannot be closed")
    while True:
        # Drawn up outside the write, which would hold up live traffic.
        with ledger.reading() as connection:
            closed, markup = _closed_months(connection, customer), current_markup(connection, customer)
            if month in closed:
                return closed[month].statement
            draft = _draft(connection, customer, month, markup, closed)
            unpriced = awaiting_a_rate(connection, "customer", customer, month, start_of_month(month, months_on=1))
        if unpriced:
            raise MeterError(
                f"{draft.month} cannot be closed while calls lack a rate ({unpriced:,} of {customer}'s do); "
                f"`meter report --by model --since {draft.month}` shows which; add rates, then run `meter reprice`"
            )
        with ledger.writing() as connection:
            # A customer's closings take turns. One that came in between may have billed the same adjustments.
            bulk.insert(connection, customers, [(customer, "0")], "skip")
            connection.execute(customers.select().where(customers.c.name == customer).with_for_update())
            if connection.scalar(sa.select(sa.func.count()).where(statements.c.customer == customer)) == len(closed):
                final = replace(draft, closed_at=rfc3339(moment := now()))
                document = msgspec.json.encode(final).decode()
                bulk.insert(connection, statements, [(customer, month, moment, f"{markup:f}", document)])
                return final


def round_to_cents(exact: Sequence[Fraction], billed_exact: Fraction, billed: int) -> list[int]:
    """The only rounding of what customers pay. All amounts are in cents.

    A month's exact sum is rounded once, half up. What was not yet `billed` of that is shared among the new lines:
    each is rounded down, and those with the largest remainders get the cents left over.
    """
    due = math.floor(billed_exact + sum(exact) + Fraction(1, 2)) - billed
    cents = [math.floor(amount) for amount in exact]
    for index in sorted(range(len(exact)), key=lambda index: cents[index] - exact[index])[: due - sum(cents)]:
        cents[index] += 1
    return cents


def _draft(
    connection: sa.Connection, customer: str, month: int, markup: Decimal, closed: Mapping[int, _Closed]
) -> Statement:
    billed: dict[str, list[Line]] = defaultdict(list)
    for _, statement in closed.values():
        for line in statement.lines:
            billed[line.month].append(line)
    lines = _unbilled(connection, customer, month, markup, [])
    for earlier in sorted(start for start in closed if start < month):
        changes = _unbilled(connection, customer, earlier, closed[earlier].markup, billed[_name(earlier)])
        # Changes that come to no cent wait until more join them.
        if _cents_in(changes):
            lines += [replace(line, section="adjustment") for line in changes]

    until, cut = start_of_month(month, months_on=1), pruned_before(connection)
    counts = sa.select(*(sa.func.sum(key_totals.c[name]) for name in ("estimated", "unpriced", "unknown")))
    counts = counts.where(*in_piece(key_totals, MONTH, month, until), key_totals.c.customer == customer)
    estimated, unpriced, unknown = (int(count or 0) for count in connection.execute(counts).one())
    outstanding = sa.select(sa.func.count()).where(
        batches.c.collected_at.is_(None),
        batches.c.customer == customer,
        batches.c.created_at.between(month, until - 1),
    )
    return Statement(
        customer=customer,
        month=_name(month),
        closed_at=None,
        lines=lines,
        total_usd=_usd(_cents_in(lines)),
        estimated=estimated,
        unpriced=unpriced,
        unknown=unknown,
        outstanding_batches=connection.execute(outstanding).scalar_one(),
        unknown_calls=_unknown_calls(connection, customer, month, until, unknown) if unknown else [],
        pruned_before=str(day_of(cut)) if cut > month else None,
    )


def _unbilled(connection: sa.Connection, customer: str, month: int, markup: Decimal, billed: list[Line]) -> list[Line]:
    """A month's quantities in the ledger, less those that closed statements have `billed`."""
    quantities = _quantities(connection, customer, month, markup)
    billed_exact = Fraction()
    for line in billed:
        item = _Item(line.model, line.kind, line.usage_basis, line.rate_usd)
        quantities[item] -= line.quantity
        billed_exact += item.cents(line.quantity)
    items = sorted((item for item, quantity in quantities.items() if quantity), key=_Item.order)
    amounts = round_to_cents([item.cents(quantities[item]) for item in items], billed_exact, _cents_in(billed))
    sections = {"reported": "usage", "estimated": "estimated"}
    return [
        Line(sections[item.usage_basis], _name(month), *item, quantities[item], _usd(cents))
        for item, cents in zip(items, amounts, strict=True)
    ]


def _quantities(connection: sa.Connection, customer: str, month: int, markup: Decimal) -> Counter[_Item]:
    columns = [line_totals.c[name] for name in ("model", "kind", "usage_basis", "rate")]
    # Naming each day lets the primary key skip other customers.
    days = line_totals.c.start.in_(range(month, start_of_month(month, months_on=1), DAY))
    query = sa.select(*columns, sa.func.sum(line_totals.c.quantity).label("quantity")).group_by(*columns)
    query = query.where(line_totals.c.span == DAY, days, line_totals.c.customer == customer)
    quantities: Counter[_Item] = Counter()
    for row in connection.execute(query):
        marked_up = Decimal(rate_usd(row.kind, row.rate)) * (100 + markup) / 100
        quantities[_Item(row.model, row.kind, row.usage_basis, f"{marked_up.normalize():f}")] += int(row.quantity)
    return quantities


def _unknown_calls(connection: sa.Connection, customer: str, since: int, until: int, count: int) -> list[UnknownCall]:
    # A partial index is used only where the query repeats its condition.
    unknown = calls.c.usage_basis == sa.literal_column("'unknown'")
    query = sa.select(calls.c.id, calls.c.started_at, calls.c.report_model, calls.c.outcome)
    query = query.where(*in_piece(calls, ROWS, since, until), calls.c.customer == customer, unknown)
    found = connection.execute(query.order_by(calls.c.started_at).limit(min(count, MAX_UNKNOWN_LISTED)))
    return [UnknownCall(id, rfc3339(started_at), model or None, outcome) for id, started_at, model, outcome in found]


def _closed_months(connection: sa.Connection, customer: str) -> dict[int, _Closed]:
    return {
        row.month: _Closed(Decimal(row.markup_percent), msgspec.json.decode(row.document, type=Statement))
        for row in connection.execute(statements.select().where(statements.c.customer == customer))
    }


def _known_customer(ledger: Ledger, typed: str) -> str:
    """A misspelt name must not give an empty statement."""
    customer = checked_name("customer", typed)
    if all(known["customer"] != customer for known in list_customers(ledger)):
        raise NotFound(f"no customer is named {customer!r}; `meter customers list` shows them")
    return customer


def _name(month: int) -> str:
    return f"{day_of(month):%Y-%m}"


def _cents_in(lines: Sequence[Line]) -> int:
    return sum(int(Decimal(line.amount_usd) * 100) for line in lines)


def _usd(cents: int) -> str:
    return f"{Decimal(cents).scaleb(-2):f}"
