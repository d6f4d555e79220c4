"""Calls one by one: pages of them, all of them, or one with its charge."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

from meter.errors import BadInput, MeterError, NotFound
from meter.ledger.database import Ledger, pruned_before
from meter.ledger.rows import Row, amount, lines_of, tags_of, usage_of
from meter.ledger.schema import TOKEN_FIELDS, calls, earlier_charges
from meter.ledger.selection import Column, Selection, key_names
from meter.ledger.spans import ROWS, days_of_models, in_piece
from meter.ledger.times import END_OF_TIME, day_of, rfc3339
from meter.pricing.charge import Line
from meter.pricing.money import rate_usd, usd

PAGE_ROWS = 2_000
CALL_FIELDS = (
    *("id", "started_at", "endpoint", "stream", "status", "key", "customer", "tags", "message_id", "request_id"),
    *("requested_model", "model", "outcome", "stop_reason", "error_type", *TOKEN_FIELDS, "usage_basis"),
    *("ttft_ms", "first_text_ms", "duration_ms", "cost_usd", "batch_id"),
)
LINE_FIELDS = ("model", "kind", "quantity", "rate_usd", "cost_usd", "basis")

_CURSOR = re.compile(r"(\d{1,18})_([0-9a-f-]{36})")
_stored_fields = attrgetter(*(name.removesuffix("_usd") for name in CALL_FIELDS))


@dataclass(frozen=True)
class Page:
    rows: list[Row]
    names: dict[str, str]
    """Keys' names by fingerprint."""
    next_cursor: str | None
    notice: str | None
    """Says so if the range reaches back into pruned days."""

    @property
    def calls(self) -> list[dict[str, Any]]:
        return [call_json(row, self.names) for row in self.rows]


class Ambiguous(MeterError):
    def __init__(self, id: str, matches: list[str]) -> None:
        super().__init__(f"several calls have the id {id}; name one by meter's own: {', '.join(matches)}")
        self.matches = matches


def default_limit(format: str) -> int:
    """0 is no limit: a spreadsheet that silently lacked rows would be summed all the same."""
    return 0 if format == "csv" else 50


def page(ledger: Ledger, selection: Selection, limit: int, cursor: str | None = None) -> Page:
    """Newest first. A cursor is a place in time, so calls that arrive meanwhile shift nothing."""
    time = calls.c.started_at
    where: list[Column] = []
    # One bound on each side: given two, SQLite may start at the outer one and read every row up to the inner.
    since, until = selection.since or 0, END_OF_TIME if selection.until is None else selection.until
    if cursor is not None:
        if not (place := _CURSOR.fullmatch(cursor)):
            raise BadInput("cursor", "is not one that meter gave out")
        until = min(until, int(place[1]) + 1)
        where.append((time < int(place[1])) | (calls.c.id < place[2]))
    with ledger.reading() as connection:
        if models := selection.filters.get("model"):
            # No index has the model, so a retired or mistyped one would be sought in every row.
            first, end = days_of_models(connection, models)
            since, until = max(since, first), min(until, end)
        newest = calls.select().where(*where, *in_piece(calls, ROWS, since, until))
        newest = newest.order_by(time.desc(), calls.c.id.desc()).limit(limit + 1)
        queries = (newest.where(*part.on_rows(connection)) for part in _by_outcome(selection.resolved(connection)))
        rows = [Row._make(row) for query in queries for row in connection.execute(query).all()]
        names, cut = key_names(connection), pruned_before(connection)
    rows.sort(key=attrgetter("started_at", "id"), reverse=True)
    next_cursor = f"{rows[limit - 1].started_at}_{rows[limit - 1].id}" if len(rows) > limit else None
    notice = f"calls before {day_of(cut)} were pruned, and are not listed" if (selection.since or 0) < cut else None
    return Page(rows[:limit], names, next_cursor, notice)


def pages(ledger: Ledger, selection: Selection, limit: int | None = None, cursor: str | None = None) -> Iterator[Page]:
    """Every call, or the newest `limit`, in flat memory and with no long transaction. Yields at least one page."""
    while True:
        found = page(ledger, selection, PAGE_ROWS if limit is None else min(limit, PAGE_ROWS), cursor)
        yield found
        limit = None if limit is None else limit - len(found.rows)
        if (cursor := found.next_cursor) is None or limit == 0:
            return


def find(ledger: Ledger, id: str) -> dict[str, Any]:
    """One call by any of its ids, with its charge lines, its usage as reported, and its earlier charges."""
    id = id.strip()
    if not id.isprintable():
        raise BadInput("id", "must not hold control characters")
    with ledger.reading() as connection:
        for column in (calls.c.id, calls.c.message_id, calls.c.request_id):
            wanted = id.lower() if column is calls.c.id else id
            if rows := connection.execute(calls.select().where(column == wanted).limit(10)).all():
                break
        else:
            cut = pruned_before(connection)
            raise NotFound(f"no call has the id {id!r}" + f"; those before {day_of(cut)} were pruned" * bool(cut))
        if len(rows) > 1:
            raise Ambiguous(id, sorted((row.id for row in rows), reverse=True))
        row = Row._make(rows[0])
        history = earlier_charges.select().where(earlier_charges.c.call_id == row.id)
        earlier = connection.execute(history.order_by(earlier_charges.c.replaced_at)).all()
        names = key_names(connection)
    usage = usage_of(row.usage)
    return call_json(row, names) | {
        "cache_savings_usd": _usd(amount(row.saved_micro, row.saved_pico)),
        "lines": [line_json(line) for line in lines_of(row.lines)],
        "usage": usage and usage.reported,
        "earlier_charges": [
            {
                "replaced_at": rfc3339(charge.replaced_at),
                "cost_usd": _usd(amount(charge.cost_micro, charge.cost_pico)),
                "lines": [line_json(line) for line in lines_of(charge.lines)],
            }
            for charge in earlier
        ],
    }


def call_json(row: Row, names: dict[str, str]) -> dict[str, Any]:
    call = dict(zip(CALL_FIELDS, _stored_fields(row), strict=True))
    call["started_at"] = rfc3339(row.started_at)
    call["key"] = names.get(row.key, row.key) or None
    call["customer"] = row.customer or None
    call["tags"] = tags_of(row.tags)
    call["cost_usd"] = _usd(call["cost_usd"])
    return call


def line_json(line: Line) -> dict[str, Any]:
    rate, cost = (None, None) if line.rate is None else (rate_usd(line.kind, line.rate), usd(line.rate * line.quantity))
    return dict(zip(LINE_FIELDS, (line.model or None, line.kind, line.quantity, rate, cost, line.basis), strict=True))


def _by_outcome(selection: Selection) -> list[Selection]:
    """Asked for several outcomes at once, SQLite sorts all their calls to find the newest."""
    outcomes = set(selection.filters.get("outcome", ()))
    return [replace(selection, filters={**selection.filters, "outcome": [one]}) for one in outcomes] or [selection]


def _usd(pico: int | None) -> str | None:
    return None if pico is None else usd(pico)
