"""The ledger and Anthropic's reports, side by side for each UTC day, model and key."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

import sqlalchemy as sa

from meter.billing.reconcile_api import AdminApi, ApiKey, Group, Page, pico
from meter.ledger.books import Books
from meter.ledger.rows import amount
from meter.ledger.schema import batches, key_totals, keys, line_totals, totals
from meter.ledger.spans import in_piece
from meter.ledger.times import DAY, HOUR, QUARTER_HOUR, now, to_micros

ASSUMED_LAG = HOUR
"""For a report that does not say how fresh it is."""
WEB_SEARCH = "(web search)"
"""Searches are compared apart, since Anthropic may put their cost under no model."""
UNMATCHED = "(unmatched keys)"


class Place(NamedTuple):
    day: int
    model: str
    key: str
    """The key's hint, which is all that both sides know of it; failing that, its id at Anthropic, or `UNMATCHED`."""


@dataclass
class Side:
    """Amounts are in pico-dollars."""

    cost: int = 0
    list_cost: int = 0
    quantities: Counter[str] = field(default_factory=Counter)
    calls: Counter[str] = field(default_factory=Counter)
    """`requests` and, in the ledger, how many are `estimated`, `unpriced` and `unknown`."""


class Sides:
    """`upstream_hint` is the hint of the key that is sent in place of issued keys, if it is known."""

    def __init__(self, books: Books, api: AdminApi, upstream_hint: str | None, since: int, until: int) -> None:
        self.ours: dict[Place, Side] = defaultdict(Side)
        self.theirs: dict[Place, Side] = defaultdict(Side)
        self.recent_cost: Counter[tuple[int, str]] = Counter()
        """By day and key, what the ledger has charged since Anthropic's reports were refreshed."""
        self.outstanding: set[tuple[int, str]] = set()
        """The days and keys that a batch with unseen results may have run on."""
        self._prices, self._since, self._until = books.prices, since, until

        # The ledger is read last, so that it has every call that the reports have.
        console, usage, costs = api.keys(), list(api.usage(since, until)), list(api.costs(since, until))
        fallback = now() - ASSUMED_LAG
        pages: list[Page[Any]] = [*usage, *costs]
        refreshed = {to_micros(page.data_refreshed_at) if page.data_refreshed_at else fallback for page in pages}
        self.in_step = len(refreshed) == 1
        with books.ledger.reading() as connection:
            known = connection.execute(keys.select()).all()
            self._hints = {key.fingerprint: upstream_hint if key.secret_hash else key.hint for key in known}
            self._add_ledger(connection, min(refreshed))
        self._match_keys(console, known)

        for row in (row for page in usage for row in page.data):
            place = self._their_place(row.starting_at, row.group)
            self.theirs[place].calls["requests"] += row.usage.requests or 0
            for kind, quantity in row.usage.quantities().items():
                self.theirs[_for_kind(place, kind)].quantities[kind] += quantity
        for charge in (row for page in costs for row in page.data):
            place = self._their_place(charge.starting_at, charge.group)
            self.theirs[place].cost += pico(charge.cost.amount)
            self.theirs[place].list_cost += pico(charge.cost.list_amount)

    def _add_ledger(self, connection: sa.Connection, refreshed: int) -> None:
        def summed(table: sa.Table, span: int, since: int, by: tuple[str, ...], *measures: str) -> Iterable[Any]:
            columns = [table.c[name] for name in ("start", "key", *by)]
            query = sa.select(*columns, *(sa.func.sum(table.c[name]) for name in measures)).group_by(*columns)
            return connection.execute(query.where(*in_piece(table, span, since, self._until)))

        lines = summed(line_totals, DAY, self._since, ("model", "kind", "rate"), "quantity")
        for day, key, model, kind, rate, quantity in lines:
            side = self.ours[_for_kind(Place(day, self._model(model), self._our_key(key)), kind)]
            side.cost += rate * int(quantity)
            side.quantities[kind] += int(quantity)
        counted = ("requests", "estimated", "unpriced", "unknown")
        for day, key, model, outcome, *counts in summed(totals, DAY, self._since, ("model", "outcome"), *counted):
            if outcome != "rejected":
                side = self.ours[Place(day, self._model(model), self._our_key(key))]
                side.calls.update(dict(zip(counted, map(int, counts), strict=True)))
        # A call that was running at the refresh started before it.
        stale_from = max(self._since, refreshed - refreshed % QUARTER_HOUR - QUARTER_HOUR)
        for start, key, micro, rest in summed(key_totals, QUARTER_HOUR, stale_from, (), "cost_micro", "cost_pico"):
            self.recent_cost[start - start % DAY, self._our_key(key)] += amount(micro, rest) or 0
        for batch in connection.execute(batches.select().where(batches.c.collected_at.is_(None))):
            day = batch.created_at - batch.created_at % DAY
            self.outstanding |= {(day, self._our_key(batch.key)), (day + DAY, self._our_key(batch.key))}

    def _match_keys(self, console: list[ApiKey], known: Sequence[Any]) -> None:
        """If the ledger has charges that it cannot put a hint to, they may be on any key that it does not know."""
        self._pooled = any(place.key == UNMATCHED and _may_cost(side) for place, side in self.ours.items())
        self._ours = set(filter(None, self._hints.values()))
        self._theirs = {key.id: key.partial_key_hint or key.id for key in console}
        self.in_organization = {UNMATCHED, *self._theirs.values()}
        self.names = {self._theirs[key.id]: key.name for key in console}
        self.names |= {key.hint: key.name for key in known if key.hint and key.name}

    def _our_key(self, fingerprint: str) -> str:
        return self._hints.get(fingerprint) or UNMATCHED

    def _their_place(self, start: datetime, group: Group) -> Place:
        key = self._theirs.get(group.api_key_id or "", group.api_key_id or "")
        if key and self._pooled and key not in self._ours:
            key = UNMATCHED
        of_tokens = group.cost_type in (None, "tokens")
        model = self._model(group.model) if of_tokens else f"({group.cost_type})".replace("_", " ")
        return Place(to_micros(start) // DAY * DAY, model, key)

    def _model(self, model: str | None) -> str:
        return self._prices.name_of(model) or model or ""


def _for_kind(place: Place, kind: str) -> Place:
    return place._replace(model=WEB_SEARCH) if kind == "web_search" else place


def _may_cost(side: Side) -> bool:
    return bool(side.cost or side.calls["unpriced"])
