"""Spending limits, counted in what the customer pays. Days and months are UTC."""

import re
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import sqlalchemy as sa

from meter.billing.customers import closed_markups, current_markup
from meter.billing.keys import announce_change
from meter.billing.names import checked_name
from meter.billing.unpriced import awaiting_a_rate
from meter.errors import BadInput, NotFound
from meter.ledger import bulk
from meter.ledger.call import Call
from meter.ledger.database import Ledger
from meter.ledger.rollups import MONTH
from meter.ledger.rows import amount
from meter.ledger.schema import budgets, holds, key_totals
from meter.ledger.selection import fingerprint_of, key_names
from meter.ledger.times import DAY, HOUR, now, start_of_month
from meter.pricing.money import PICO_PER_MICRO, TYPED_DOLLARS, from_usd, usd, with_markup

PERIODS = ("day", "month", "total")
BUDGET_FIELDS = ("scope", "name", "per", "limit_usd", "spent_usd", "held_usd", "share_used")
HOLD_LIFETIME = HOUR + HOUR // 6
"""The API ends a call after about an hour."""

_SUBJECT, _MOMENT = sa.bindparam("subject", type_=sa.Text), sa.bindparam("moment", type_=sa.BigInteger)
_APPLYING = (
    budgets.select()
    .where(
        ((budgets.c.scope == "key") & (budgets.c.subject == sa.bindparam("key")))
        | ((budgets.c.scope == "customer") & (budgets.c.subject == sa.bindparam("customer")))
    )
    .order_by(*budgets.primary_key)
    .with_for_update()
)
_HELD = {
    scope: sa.select(sa.func.sum(holds.c.amount_micro)).where(holds.c[scope] == _SUBJECT, holds.c.expires_at > _MOMENT)
    for scope in ("key", "customer")
}
_COSTS = {
    scope: sa.select(
        key_totals.c.customer,
        key_totals.c.start,
        sa.func.sum(key_totals.c.cost_micro),
        sa.func.sum(key_totals.c.cost_pico),
        sa.func.sum(key_totals.c.unpriced).label("unpriced"),
    )
    .where(key_totals.c.span == sa.bindparam("span"), key_totals.c.start >= _MOMENT, key_totals.c[scope] == _SUBJECT)
    .group_by(key_totals.c.customer, key_totals.c.start)
    for scope in ("key", "customer")
}


@dataclass(frozen=True)
class Standing:
    """A budget and its use, in pico-dollars."""

    scope: str
    subject: str
    per: str
    limit: int
    spent: int
    held: int
    unpriced: int
    """How many of the period's calls are missing from `spent` until they are repriced."""

    @property
    def is_spent(self) -> bool:
        return self.spent >= self.limit


def set_budget(ledger: Ledger, scope: str, name: str, per: str, dollars: str) -> None:
    if not (limit := re.fullmatch(TYPED_DOLLARS, dollars.strip())):
        raise BadInput("usd", f"{dollars!r} is not an amount such as 500 or 12.50")
    with ledger.writing() as connection:
        announce_change(connection)
        row = (scope, _subject(connection, scope, name), per, usd(from_usd(Decimal(limit[1]))))
        bulk.insert(connection, budgets, [row], "replace")


def remove_budget(ledger: Ledger, scope: str, name: str, per: str | None) -> int:
    """Without `per`, all of the subject's budgets go. Returns how many did."""
    with ledger.writing() as connection:
        announce_change(connection)
        which = (budgets.c.scope == scope, budgets.c.subject == _subject(connection, scope, name))
        removed = connection.execute(budgets.delete().where(*which, budgets.c.per.in_([per] if per else PERIODS)))
        if not removed.rowcount:
            raise NotFound(f"the {scope} {name!r} has no such budget")
        return removed.rowcount


def list_budgets(ledger: Ledger) -> list[dict[str, Any]]:
    with ledger.reading() as connection:
        names, moment = key_names(connection), now()
        found = connection.execute(budgets.select().order_by(*budgets.primary_key)).all()
        standings = [_standing(connection, budget, moment) for budget in found]
    return [
        {
            "scope": standing.scope,
            "name": names.get(standing.subject, standing.subject) if standing.scope == "key" else standing.subject,
            "per": standing.per,
            "limit_usd": usd(standing.limit),
            "spent_usd": usd(standing.spent),
            "held_usd": usd(standing.held),
            "share_used": round(standing.spent / standing.limit, 4) if standing.limit else 1.0,
        }
        for standing in standings
    ]


def admit(ledger: Ledger, call: Call, most_cost: int) -> Standing | None:
    """Hold money for a call, or return the budget that stands in its way.

    The budgets' rows stay locked until the hold is in, so admissions take turns on every machine.
    """
    with ledger.writing() as connection:
        applying = connection.execute(_APPLYING, {"key": call.key, "customer": call.customer}).all()
        standings = [_standing(connection, budget, call.started_at) for budget in applying]
        if blocking := [
            standing for standing in standings if standing.unpriced or standing.spent + standing.held >= standing.limit
        ]:
            return max(blocking, key=lambda standing: (standing.is_spent, standing.unpriced))
        micro = -(-with_markup(most_cost, current_markup(connection, call.customer)) // PICO_PER_MICRO)
        hold = (call.id, call.key, call.customer, min(micro, 10**15), now() + HOLD_LIFETIME)
        bulk.insert(connection, holds, [hold], "skip")
    return None


def _standing(connection: sa.Connection, budget: sa.Row[Any], moment: int) -> Standing:
    # Holds are read before spend: a call that is booked in between then counts twice for a moment, and not never.
    held = connection.scalar(_HELD[budget.scope], {"subject": budget.subject, "moment": moment}) or 0
    span, since = {"day": (DAY, moment - moment % DAY), "month": (MONTH, start_of_month(moment))}.get(
        budget.per, (MONTH, 0)
    )
    costs = connection.execute(_COSTS[budget.scope], {"subject": budget.subject, "span": span, "moment": since}).all()
    spent = 0
    for customer in {cost.customer for cost in costs}:
        markup = current_markup(connection, customer)
        closed = closed_markups(connection, customer) if budget.per == "total" else {}
        spent += sum(
            with_markup(amount(micro, pico) or 0, closed.get(start, markup))
            for payer, start, micro, pico, _ in costs
            if payer == customer
        )
    limit = from_usd(Decimal(budget.limit_usd))
    unpriced = 0
    if any(cost.unpriced for cost in costs):
        unpriced = awaiting_a_rate(connection, budget.scope, budget.subject, since, moment + DAY)
    return Standing(budget.scope, budget.subject, budget.per, limit, spent, int(held) * PICO_PER_MICRO, unpriced)


def _subject(connection: sa.Connection, scope: str, name: str) -> str:
    name = checked_name(scope, name)
    return fingerprint_of(connection, name) if scope == "key" else name
