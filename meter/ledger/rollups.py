"""Rollups: sums of rows by span of time, kept in the same transaction as the rows."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from operator import itemgetter
from typing import Any

import sqlalchemy as sa

from meter.ledger import bulk, schema
from meter.ledger.rows import CHARGE_FIELDS, Row, lines_of
from meter.ledger.times import DAY, HOUR, QUARTER_HOUR, start_of_month

MONTH = 31 * DAY
"""The span that stands for a UTC month, whatever its length. Budgets read it."""

BUCKETS_PER_DOUBLING = 8
FAILED_OUTCOMES = ("error", "truncated")

Key = tuple[Any, ...]
Sums = dict[Key, Sequence[int]]


@dataclass(frozen=True, eq=False)
class Rollup:
    table: sa.Table
    spans: tuple[int, ...]
    """Longest first."""

    @cached_property
    def dimensions(self) -> tuple[str, ...]:
        return tuple(column.name for column in self.table.primary_key)[2:]


# Every zone's offset is a whole number of quarter hours, so the narrow rollups never need rows for a local day.
BY_MODEL = Rollup(schema.model_totals, (DAY, HOUR, QUARTER_HOUR))
BY_KEY = Rollup(schema.key_totals, (MONTH, DAY, HOUR, QUARTER_HOUR))
BY_ALL = Rollup(schema.totals, (DAY, HOUR))
TTFT = Rollup(schema.ttft_totals, (DAY, HOUR, QUARTER_HOUR))
LINES = Rollup(schema.line_totals, (DAY,))
ROLLUPS = (BY_MODEL, BY_KEY, BY_ALL, TTFT, LINES)


@lru_cache(65536)
def ttft_bucket(milliseconds: int) -> int:
    return int(math.log2(max(milliseconds, 1)) * BUCKETS_PER_DOUBLING)


def bucket_start_ms(bucket: float) -> float:
    return float(2 ** (bucket / BUCKETS_PER_DOUBLING))


def sum_rows(rows: Iterable[Row], less: Iterable[Row] = ()) -> dict[Rollup, Sums]:
    """What `rows` add to each rollup, after taking away `less`. Keys are the table's primary key."""
    measures: dict[Key, list[Sequence[int]]] = defaultdict(list)
    waits: dict[Key, int] = defaultdict(int)
    quantities: dict[Key, int] = defaultdict(int)
    for sign, some_rows in ((1, rows), (-1, less)):
        for row in some_rows:
            _, started_at, key, customer, model, outcome, basis = row[:7]
            quarter = started_at - started_at % QUARTER_HOUR
            priced, unknown = row.cost_micro is not None, basis == "unknown"
            charged: Any = row[CHARGE_FIELDS]
            if not priced:
                charged = [value or 0 for value in charged]
            failed, overloaded = outcome in FAILED_OUTCOMES, row.error_type == "overloaded_error"
            values: Sequence[Any] = (
                1,
                failed,
                overloaded,
                basis == "estimated",
                not (priced or unknown),
                unknown,
                *charged,
            )
            measures[quarter, key, customer, model, outcome].append(values if sign > 0 else [-v for v in values])
            if row.ttft_ms is not None:
                waits[quarter, model, ttft_bucket(row.ttft_ms)] += sign
            if priced:
                day = started_at - started_at % DAY
                for line in lines_of(row.lines):
                    quantities[DAY, day, customer, key, line.model, line.kind, basis, line.rate] += sign * line.quantity
    finest = _summed(measures)
    sums = {rollup: _roll_up(finest, BY_ALL.dimensions, rollup) for rollup in (BY_MODEL, BY_KEY, BY_ALL)}
    sums[TTFT] = _roll_up({key: (count,) for key, count in waits.items()}, TTFT.dimensions, TTFT)
    sums[LINES] = {key: (quantity,) for key, quantity in quantities.items()}
    return sums


def add(connection: sa.Connection, sums: dict[Rollup, Sums]) -> None:
    """Every writer takes tables and keys in the same order, so none can deadlock with another."""
    for rollup in ROLLUPS:
        rows = [(*key, *values) for key, values in sums.get(rollup, {}).items() if any(values)]
        rows.sort()
        bulk.insert(connection, rollup.table, rows, "add")


def _roll_up(sums: Sums, dimensions: tuple[str, ...], rollup: Rollup) -> Sums:
    """From sums keyed by (quarter hour, *dimensions). Each span is summed from the next shorter one."""
    pick = itemgetter(0, 0, *(1 + dimensions.index(name) for name in rollup.dimensions))
    shorter: Iterable[tuple[Key, Sequence[int]]] = ((pick(key), values) for key, values in sums.items())
    rolled: Sums = {}
    for span in reversed(rollup.spans):
        groups: dict[Key, list[Sequence[int]]] = defaultdict(list)
        for key, values in shorter:
            start = _month_of(key[1]) if span == MONTH else key[1] - key[1] % span
            groups[span, start, *key[2:]].append(values)
        shorter = _summed(groups).items()
        rolled.update(shorter)
    return rolled


_month_of = lru_cache(1024)(start_of_month)


def _summed(groups: dict[Key, list[Sequence[int]]]) -> Sums:
    # Summing also turns booleans into integers.
    return {
        key: group[0] if len(group) == 1 and type(group[0]) is list else list(map(sum, zip(*group, strict=True)))
        for key, group in groups.items()
    }
