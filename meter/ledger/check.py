"""Verifying the rollups against the rows, and putting them right."""

import itertools
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from operator import add, neg
from typing import Any

import sqlalchemy as sa

from meter.ledger import bulk
from meter.ledger.amending import amending, correct_rollups
from meter.ledger.database import Ledger, pruned_before
from meter.ledger.rollups import BY_KEY, MONTH, ROLLUPS, Key, Rollup, Sums, sum_rows
from meter.ledger.rows import Row, amount
from meter.ledger.schema import MEASURES, MONEY_FIELDS, calls, meta
from meter.ledger.spans import ROWS, in_piece
from meter.ledger.times import DAY, END_OF_TIME, HOUR, start_of_month

CHUNK_ROWS = 5_000

Differences = dict[Rollup, Sums]
"""What must be added to the stored sums."""

# A name in `meta`, whose value changes with each correction.
_LAST_REBUILD = "last_rebuild"
_NOT_SUMMED = ("id", "endpoint", "message_id", "request_id", "requested_model", "model", "tags", "usage")
_SUMMED = sa.select(*(sa.null() if column.name in _NOT_SUMMED else column for column in calls.c))


@dataclass(frozen=True)
class Fault:
    span: int
    """`DAY` or `MONTH`."""
    start: int
    wrong_rows: dict[str, int]
    """By table."""


def check(ledger: Ledger, rebuild: bool, advance: Callable[[int], None] = lambda calls: None) -> Iterator[Fault]:
    """Yields each day that differs from its calls, then each month that differs from its days.

    A month is compared with its days because some of them may be pruned.
    """
    day_sources = [(rollup.table, span) for rollup in ROLLUPS for span in rollup.spans if span != MONTH]
    day = 0
    while (first := _first_start(ledger, day, [(calls, ROWS), *day_sources], lambda cut: cut)) is not None:
        day = first - first % DAY
        if wrong := _settle(ledger, partial(_compare_day, day=day, advance=advance), rebuild):
            yield Fault(DAY, day, wrong)
        day += DAY
    month, month_sources = 0, [(BY_KEY.table, MONTH), (BY_KEY.table, DAY)]
    while (first := _first_start(ledger, month, month_sources, start_of_month)) is not None:
        start, month = start_of_month(first), start_of_month(first, months_on=1)
        if wrong := _settle(ledger, partial(_compare_month, since=start, until=month), rebuild):
            yield Fault(MONTH, start, wrong)


def _first_start(
    ledger: Ledger, since: int, sources: list[tuple[sa.Table, int]], floor: Callable[[int], int]
) -> int | None:
    """The first moment that any source has a row for. `floor` turns the pruned edge into the earliest that counts."""
    with ledger.reading() as connection:
        since = max(since, floor(pruned_before(connection)))
        times = [(table, span, calls.c.started_at if span == ROWS else table.c.start) for table, span in sources]
        firsts = (
            sa.select(time).where(*in_piece(table, span, since, END_OF_TIME)).order_by(time).limit(1).scalar_subquery()
            for table, span, time in times
        )
        found = connection.execute(sa.select(*firsts)).one()
    return min((start for start in found if start is not None), default=None)


def _settle(ledger: Ledger, compare: Callable[[sa.Connection], Differences], rebuild: bool) -> dict[str, int]:
    """Calls that are booked or repriced later leave a snapshot's differences true; only another rebuild does not."""
    while True:
        with ledger.reading() as connection:
            last_rebuild, differences = _last_rebuild(connection), compare(connection)
        if not rebuild or _correct(ledger, differences, last_rebuild):
            return {rollup.table.name: len(sums) for rollup, sums in differences.items() if sums}


def _correct(ledger: Ledger, differences: Differences, last_rebuild: str) -> bool:
    """False if another rebuild came between."""
    for rollup, sums in differences.items():
        remaining = iter(sums.items())
        while chunk := dict(itertools.islice(remaining, CHUNK_ROWS)):
            with amending(ledger) as connection:
                if _last_rebuild(connection) != last_rebuild:
                    return False
                last_rebuild = str(uuid.uuid4())
                bulk.insert(connection, meta, [(_LAST_REBUILD, last_rebuild)], "replace")
                correct_rollups(connection, {rollup: chunk})
    return True


def _last_rebuild(connection: sa.Connection) -> str:
    return str(connection.scalar(sa.select(meta.c.value).where(meta.c.name == _LAST_REBUILD)))


def _compare_day(connection: sa.Connection, day: int, advance: Callable[[int], None]) -> Differences:
    if day < pruned_before(connection):
        return {}
    differences: Differences = {rollup: {} for rollup in ROLLUPS}
    of_the_day = _SUMMED.where(*in_piece(calls, ROWS, day, day + DAY)).order_by(calls.c.started_at)
    compared_until = day
    for chunk in connection.execute(of_the_day, execution_options={"yield_per": CHUNK_ROWS}).partitions(CHUNK_ROWS):
        rows = list(map(Row._make, chunk))
        for rollup, sums in sum_rows(rows).items():
            _add(differences[rollup], (item for item in sums.items() if item[0][0] != MONTH))
        # Hours that are over cancel out now, so a busy day's sums are never all in memory.
        hour = rows[-1].started_at // HOUR * HOUR
        if len(rows) == CHUNK_ROWS and hour > compared_until:
            _take_stored(connection, differences, lambda span: span < DAY, compared_until, hour)
            compared_until = hour
        advance(len(rows))
    _take_stored(connection, differences, lambda span: span < DAY, compared_until, day + DAY)
    _take_stored(connection, differences, lambda span: span == DAY, day, day + DAY)
    return differences


def _compare_month(connection: sa.Connection, since: int, until: int) -> Differences:
    differences: Differences = {BY_KEY: {}}
    days = _stored(connection, BY_KEY, [DAY], since, until)
    _add(differences[BY_KEY], (((MONTH, since, *key[2:]), values) for key, values in days))
    _take_stored(connection, differences, lambda span: span == MONTH, since, until)
    return differences


def _take_stored(
    connection: sa.Connection, differences: Differences, of_span: Callable[[int], bool], since: int, until: int
) -> None:
    for rollup, sums in differences.items():
        stored = _stored(connection, rollup, list(filter(of_span, rollup.spans)), since, until)
        _add(sums, ((key, list(map(neg, values))) for key, values in stored))


def _stored(
    connection: sa.Connection, rollup: Rollup, spans: list[int], since: int, until: int
) -> Iterator[tuple[Key, Sequence[int]]]:
    table, width = rollup.table, len(rollup.table.primary_key)
    if spans:
        query = table.select().where(table.c.span.in_(spans), table.c.start >= since, table.c.start < until)
        for row in connection.execute(query).all():
            yield row[:width], row[width:]


def _add(sums: Sums, more: Iterable[tuple[Key, Sequence[int]]]) -> None:
    """Keys that come to nothing are dropped."""
    for key, values in more:
        if held := sums.get(key):
            values = list(map(add, held, values, strict=False))
        if _is_nothing(values):
            sums.pop(key, None)
        else:
            sums[key] = values


def _is_nothing(values: Sequence[Any]) -> bool:
    """One amount has many spellings as a pair of sums."""
    if len(values) != len(MEASURES):
        return not any(values)
    return not (any(values[: -len(MONEY_FIELDS)]) or amount(*values[-4:-2]) or amount(*values[-2:]))
