"""Covering a range of time with the longest rollup spans that fit, and with rows at its edges."""

from collections.abc import Iterator, Sequence

import sqlalchemy as sa

from meter.errors import BadInput
from meter.ledger import schema
from meter.ledger.database import pruned_before
from meter.ledger.selection import Column, Selection
from meter.ledger.times import DAY, day_of

ROWS = 0
"""In place of a span: read the calls themselves."""

_DAYS = sa.select(schema.model_totals.c.start).where(schema.model_totals.c.span == DAY).limit(1)
_EXTENT = sa.select(
    _DAYS.order_by(schema.model_totals.c.start).scalar_subquery(),
    _DAYS.order_by(schema.model_totals.c.start.desc()).scalar_subquery(),
)


def range_with_calls(connection: sa.Connection, selection: Selection) -> tuple[int, int]:
    """The selection's range, cut to the UTC days that the ledger has calls on. It may be empty."""
    first, last = connection.execute(_EXTENT).one()
    if first is None:
        return 0, 0
    return max(first, selection.since or 0), min(last + DAY, last + DAY if selection.until is None else selection.until)


def days_of_models(connection: sa.Connection, models: Sequence[str]) -> tuple[int, int]:
    """From the first to the end of the last UTC day on which any of them has calls. It may be empty."""
    totals = schema.model_totals.c
    days = sa.select(sa.func.min(totals.start), sa.func.max(totals.start))
    first, last = connection.execute(days.where(totals.span == DAY, totals.model.in_(models))).one()
    return (0, 0) if first is None else (first, last + DAY)


def cover(since: int, until: int, spans: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """Pieces (span, since, until) that make up the range exactly. `spans` is longest first."""
    if since >= until:
        return
    if not spans:
        yield ROWS, since, until
        return
    start, end = -(-since // spans[0]) * spans[0], until // spans[0] * spans[0]
    if start < end:
        yield from cover(since, start, spans[1:])
        yield spans[0], start, end
        yield from cover(end, until, spans[1:])
    else:
        yield from cover(since, until, spans[1:])


def in_piece(table: sa.Table, span: int, since: int, until: int) -> list[Column]:
    if span == ROWS:
        return [schema.calls.c.started_at >= since, schema.calls.c.started_at < until]
    return [table.c.span == span, table.c.start >= since, table.c.start < until]


def require_detail(connection: sa.Connection, since: int) -> None:
    if since < (cut := pruned_before(connection)):
        raise BadInput(
            "since",
            f"this needs the detail of calls before {day_of(cut)}, which were pruned; start there or later, "
            "or use whole UTC hours and no tags",
        )
