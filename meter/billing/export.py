"""Calls, or the lines of their charges, as rows for other systems."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from meter.ledger import listing
from meter.ledger.database import Ledger, pruned_before
from meter.ledger.report import report
from meter.ledger.rows import lines_of
from meter.ledger.selection import Selection

_OF_THE_CALL = ("id", "started_at", "key", "customer", "tags", "usage_basis")
LINE_FIELDS = (*_OF_THE_CALL, *listing.LINE_FIELDS)


def charge_lines(page: listing.Page) -> Iterator[dict[str, Any]]:
    """A free call has no line. One whose usage is unknown has a line of nulls, so that it does not look free."""
    for row in page.rows:
        call = listing.call_json(row, page.names)
        shared = {name: call[name] for name in _OF_THE_CALL}
        if row.usage_basis == "unknown":
            yield shared | dict.fromkeys(listing.LINE_FIELDS) | {"model": row.report_model or None}
        for line in lines_of(row.lines):
            yield shared | listing.line_json(line)


def count_calls(ledger: Ledger, selection: Selection) -> int:
    """How many `listing.pages` would give now."""
    with ledger.reading() as connection:
        since = max(selection.since or 0, pruned_before(connection))
    return int(report(ledger, replace(selection, since=since)).total["requests"])
