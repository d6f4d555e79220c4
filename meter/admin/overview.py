"""The overview's figures."""

from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

import sqlalchemy as sa

from meter.admin.window import Window, end_of, is_midnight
from meter.errors import BadInput
from meter.ledger.database import Ledger, pruned_before
from meter.ledger.latency import Latency, first_token_latency
from meter.ledger.report import Report, report
from meter.ledger.schema import calls
from meter.ledger.selection import Selection
from meter.ledger.spans import range_with_calls
from meter.ledger.times import DAY, HOUR, SECOND, start_of_month
from meter.pricing.money import from_usd, usd

RECENT_MINUTES = 15
PACE_DAYS = 7


@dataclass(frozen=True)
class Projection:
    cost_usd: str
    so_far: dict[str, Any]
    pace_span: int
    """How far back the pace was measured."""


@dataclass(frozen=True)
class Overview:
    window: Window
    groups: Report
    before: Report | None
    ledger_since: int
    """The time of the first call, or the start of its UTC day if it was pruned."""
    projection: Projection | None
    latency: Latency
    recent: Report
    """The last few minutes by model, whatever the range and the filters."""
    pruned_before: int
    """0 unless the range reaches back into pruned days."""


def overview(ledger: Ledger, selection: Selection, by: str, now: int) -> Overview | None:
    """None if the ledger has no calls at all."""
    with ledger.reading() as connection:
        extent = Window(*range_with_calls(connection, Selection()), selection.zone)
        oldest, cut = connection.scalar(sa.select(sa.func.min(calls.c.started_at))), pruned_before(connection)
    if not extent.until:
        return None
    groups = report(ledger, selection, [by])
    selection = groups.selection
    window = _window(selection, extent, now)
    # With tags, each question reads every call in its range.
    from_rollups = not selection.tags and not by.startswith("tag:")
    return Overview(
        window,
        groups,
        _before(ledger, selection, by, now) if from_rollups else None,
        oldest if oldest and cut <= extent.since else extent.since,
        None if selection.tags else _projection(ledger, selection, oldest or 0, now),
        first_token_latency(ledger, selection),
        report(ledger, Selection(max(cut, now - RECENT_MINUTES * 60 * SECOND)), ["model"]),
        cut if max(extent.since, selection.since or 0) < cut else 0,
    )


def pico(row: dict[str, Any]) -> int:
    """The known part of a row's cost."""
    return from_usd(Decimal(row["cost_usd"] or 0))


def _window(selection: Selection, extent: Window, now: int) -> Window:
    """The range to draw. One that is very long is cut to the days that have calls."""
    since = extent.since if selection.since is None else selection.since
    latest = extent.until if extent.until > now + DAY else end_of("hour", now, selection.zone)
    # A month that has just begun gets a week's room, and not weeks of empty days.
    until = latest if selection.until is None else min(selection.until, max(latest, since + 7 * DAY))
    if Window(since, until, selection.zone).period == "month":
        since, until = max(since, extent.since), min(until, extent.until)
    return Window(since, until, selection.zone)


def _before(ledger: Ledger, selection: Selection, by: str, now: int) -> Report | None:
    if not selection.since or selection.since >= now:
        return None
    since, until, zone = selection.since, selection.until, selection.zone
    if until is None:
        until = end_of("day", now, zone) if is_midnight(since, zone) else now
    if 2 * since < until:  # It would start before 1970.
        return None
    before = Window(since, until, zone).before(now)
    try:
        return report(ledger, replace(selection, since=before.since, until=before.until), [by])
    except BadInput:  # Its edges fall among pruned calls.
        return None


def _projection(ledger: Ledger, selection: Selection, oldest: int, now: int) -> Projection | None:
    """The month so far, and the rest of it at the last week's pace, which holds each weekday once."""
    pace_since = now - now % HOUR - PACE_DAYS * DAY
    span = now - max(pace_since, oldest)
    if span < HOUR:
        return None
    try:
        so_far = report(ledger, replace(selection, since=None, until=None)).total
        lately = report(ledger, replace(selection, since=max(pace_since, oldest - oldest % HOUR), until=None)).total
    except BadInput:  # The zone's month starts among pruned calls.
        return None
    if so_far["cost_usd"] is None or lately["cost_usd"] is None:
        return None
    rest = pico(lately) * (start_of_month(now, selection.zone, 1) - now) // span
    return Projection(usd(pico(so_far) + rest), so_far, span)
