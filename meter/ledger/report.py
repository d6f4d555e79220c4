"""Totals of calls by any grouping, exact in any time zone."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta, timezone
from itertools import pairwise
from typing import Any

import sqlalchemy as sa

from meter.errors import BadInput
from meter.ledger import schema
from meter.ledger.database import Ledger
from meter.ledger.rollups import BY_ALL, BY_KEY, BY_MODEL, FAILED_OUTCOMES, MONTH, Key
from meter.ledger.rows import amount
from meter.ledger.schema import MEASURES, MONEY_FIELDS, TOKEN_FIELDS, calls
from meter.ledger.selection import ROW_DIMENSIONS, TAG_NAME, Column, Selection, key_names, tag_column
from meter.ledger.spans import ROWS, cover, in_piece, range_with_calls, require_detail
from meter.ledger.times import DAY, HOUR, start_of_month, steady_stretches, to_datetime
from meter.pricing.money import usd

PERIODS = ("hour", "day", "month")
GROUPINGS = (*ROW_DIMENSIONS, *PERIODS)
MAX_GROUPINGS = 12
MAX_GROUPS = 1_000_000
TOTAL_FIELDS = (
    *("requests", *TOKEN_FIELDS, "cost_usd", "estimated", "unpriced", "unknown"),
    *("errors", "overloaded", "cache_savings_usd", "outstanding_batches"),
)
DEFAULT_BY = ("key",)
CAVEATS = {
    "estimated": "estimated (the final count never came)",
    "unpriced": "unpriced, and not in the cost (add a rate, then run `meter reprice`)",
    "unknown": "unknown, and not in the cost (no usage could be read)",
    "outstanding_batches": "batches outstanding, and not in the cost (their results were not all seen)",
}

_SUMS = (*MEASURES, "outstanding_batches")
_STARTS_IN_A_QUERY = 1_000
_LABELS = {"day": "%Y-%m-%d", "month": "%Y-%m"}


def _count(condition: Column) -> Column:
    return sa.func.count().filter(condition)


_ROW_MEASURES: list[Column] = [
    sa.func.count(),
    _count(calls.c.outcome.in_(FAILED_OUTCOMES)),
    _count(calls.c.error_type == "overloaded_error"),
    _count(calls.c.usage_basis == "estimated"),
    _count(calls.c.cost_micro.is_(None) & (calls.c.usage_basis != "unknown")),
    _count(calls.c.usage_basis == "unknown"),
    *(sa.func.sum(calls.c[name]) for name in (*TOKEN_FIELDS, *MONEY_FIELDS)),
]
_BATCH_MEASURES: list[Column] = [*(sa.null() for _ in MEASURES), sa.func.count()]
_OUTSTANDING = sa.select(schema.batches.c.call_id).where(schema.batches.c.collected_at.is_(None))


@dataclass(frozen=True)
class Report:
    by: tuple[str, ...]
    selection: Selection
    """With the default range filled in."""
    rows: list[dict[str, Any]]
    total: dict[str, Any]

    @property
    def fields(self) -> tuple[str, ...]:
        return (*self.by, *TOTAL_FIELDS)


def parse_groupings(typed: Sequence[str]) -> tuple[str, ...]:
    """Each of `typed` may itself be a list with commas."""
    by = []
    for name in filter(None, (part.strip() for text in typed for part in text.split(","))):
        kind, _, tag = name.partition(":")
        if name.lower() not in GROUPINGS and not (kind.lower() == "tag" and TAG_NAME.fullmatch(tag)):
            raise BadInput("by", f"{name!r} is not one of {', '.join(GROUPINGS)} or tag:NAME")
        by.append(f"tag:{tag}" if tag else name.lower())
    if len(by) > MAX_GROUPINGS:
        raise BadInput("by", f"takes at most {MAX_GROUPINGS} fields")
    return tuple(dict.fromkeys(by))


def report(ledger: Ledger, selection: Selection, by: Sequence[str] = ()) -> Report:
    """Rows come in order of time if they are grouped by it, and then dearest first."""
    selection = selection.or_this_month()
    with ledger.reading() as connection:
        summer = _Summer(connection, selection.resolved(connection), by)
        summer.sum_range(*range_with_calls(connection, selection))
        names = key_names(connection) if "key" in by else {}
    groups = [(key, dict(zip(_SUMS, sums, strict=True))) for key, sums in summer.groups.items() if any(sums)]
    groups.sort(
        key=lambda group: (group[0][0], -(amount(group[1]["cost_micro"], group[1]["cost_pico"]) or 0), group[0])
    )
    rows = []
    for (period, *values), sums in groups:
        labels = dict(zip(summer.dimensions, values, strict=True))
        if "key" in labels:
            labels["key"] = names.get(labels["key"], labels["key"])
        rows.append({name: labels[name] or None if name in labels else _label(name, *period) for name in by})
        rows[-1] |= _totals(sums)
    total = dict(zip(_SUMS, map(sum, zip([0] * len(_SUMS), *summer.groups.values(), strict=True)), strict=True))
    return Report(tuple(by), selection, rows, _totals(total))


class _Summer:
    """Sums pieces of a range into `groups`, keyed by (period, *values of dimensions).

    A period is its start on the local clock and, for an hour, the offset: some local hours come twice.
    """

    def __init__(self, connection: sa.Connection, selection: Selection, by: Sequence[str]) -> None:
        self.groups: dict[Key, list[int]] = {}
        self.dimensions = [name for name in by if name not in PERIODS]
        self._connection, self._selection = connection, selection
        self._period = next((period for period in PERIODS if period in by), None)
        self._width = {"hour": HOUR, "day": DAY}.get(self._period or "")
        needed = {*self.dimensions, *selection.filters}
        fitting = (rollup for rollup in (BY_MODEL, BY_KEY, BY_ALL) if needed <= set(rollup.dimensions))
        self._rollup = None if selection.tags else next(fitting, None)

    def sum_range(self, since: int, until: int) -> None:
        any_outstanding = self._connection.scalar(_OUTSTANDING.limit(1)) is not None
        for start, end, offset in self._stretches(since, until):
            starts: dict[int, list[int]] = defaultdict(list)
            for span, piece_start, piece_end in self._pieces(start, end, offset):
                if span == ROWS:
                    require_detail(self._connection, piece_start)
                    self._sum_rows(_ROW_MEASURES, piece_start, piece_end, offset)
                else:
                    starts[span] += range(piece_start, piece_end, span)
            if self._rollup:
                self._sum_rollup(self._rollup.table, starts, offset)
            if any_outstanding:
                self._sum_rows(_BATCH_MEASURES, start, end, offset, calls.c.id.in_(_OUTSTANDING))

    def _stretches(self, since: int, until: int) -> Iterator[tuple[int, int, int]]:
        """Ranges in which one formula gives each moment's period."""
        if self._width:
            yield from steady_stretches(since, until, self._selection.zone)
        elif self._period == "month":
            while since < until:
                end = min(until, start_of_month(since, self._selection.zone, 1))
                yield from steady_stretches(since, end, self._selection.zone)
                since = end
        else:
            yield since, until, 0

    def _pieces(self, since: int, until: int, offset: int) -> Iterator[tuple[int, int, int]]:
        """No rollup row that is used may lie across two periods."""
        spans = [span for span in self._rollup.spans if span != MONTH] if self._rollup else []
        if self._width == DAY and spans:
            midnights = range(since + DAY - (since + offset) % DAY, until, DAY)
            for start, end in pairwise([since, *midnights, until]):
                yield from cover(start, end, spans)
        else:
            fitting = [span for span in spans if not self._width or not (self._width % span or offset % span)]
            yield from cover(since, until, fitting)

    def _sum_rollup(self, table: sa.Table, starts: dict[int, list[int]], offset: int) -> None:
        """Naming each start, and not their range, lets the primary key skip what a filter leaves out."""
        columns: list[Column] = [table.c[name] for name in self.dimensions]
        measures: list[Column] = [sa.func.sum(table.c[name]) for name in MEASURES]
        for span, moments in starts.items():
            for first in range(0, len(moments), _STARTS_IN_A_QUERY):
                some = moments[first : first + _STARTS_IN_A_QUERY]
                conditions = [table.c.span == span, table.c.start.in_(some), *self._selection.on_rollup(table)]
                self._sum(columns, table.c.start, measures, conditions, some[0], offset)

    def _sum_rows(self, measures: list[Column], since: int, until: int, offset: int, *only: Column) -> None:
        columns = [
            ROW_DIMENSIONS[name] if name in ROW_DIMENSIONS else tag_column(self._connection, name.removeprefix("tag:"))
            for name in self.dimensions
        ]
        conditions = [*in_piece(calls, ROWS, since, until), *self._selection.on_rows(self._connection), *only]
        self._sum(columns, calls.c.started_at, measures, conditions, since, offset)

    def _sum(
        self, columns: list[Column], time: Column, measures: list[Column], where: list[Column], since: int, offset: int
    ) -> None:
        if self._width:
            columns = [sa.literal_column(f"({time} + {offset}) / {self._width}"), *columns]
        query = sa.select(*columns, *measures).where(*where).group_by(*columns).limit(MAX_GROUPS + 1)
        period = (start_of_month(since + offset) if self._period else 0, 0)
        for row in self._connection.execute(query).all():
            values, sums = row[: len(columns)], row[len(columns) :]
            if self._width:
                local, values = values[0] * self._width, values[1:]
                period = (local - offset, offset) if self._period == "hour" else (local, 0)
            held = self.groups.setdefault((period, *values), [0] * len(_SUMS))
            for index, value in enumerate(sums):
                if value:
                    held[index] += int(value)
        if len(self.groups) > MAX_GROUPS:
            raise BadInput("by", f"gives more than {MAX_GROUPS:,} rows; group by less, or take a shorter range")


def _label(period: str, moment: int, offset: int) -> str:
    local = to_datetime(moment, timezone(timedelta(microseconds=offset)))
    return local.isoformat(timespec="minutes") if period == "hour" else local.strftime(_LABELS[period])


def _totals(sums: dict[str, int]) -> dict[str, Any]:
    """A sum of nothing but unknowns is null, never zero."""
    totals: dict[str, Any] = {name: sums.get(name) for name in TOTAL_FIELDS}
    cost = amount(sums["cost_micro"], sums["cost_pico"]) or 0
    if cost or not (sums["unknown"] or sums["unpriced"]):
        totals["cost_usd"] = usd(cost)
        totals["cache_savings_usd"] = usd(amount(sums["saved_micro"], sums["saved_pico"]) or 0)
    if sums["unknown"] and not any(sums[name] for name in TOKEN_FIELDS):
        totals |= dict.fromkeys(TOKEN_FIELDS)
    return totals
