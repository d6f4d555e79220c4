"""The query layer, called in this process. Each function yields a table: its heads, then its rows."""

import itertools
import random
from functools import partial

import sqlalchemy as sa

from benchmarks import ledger_traffic as traffic
from benchmarks.ledger_build import SINCE, UNTIL
from benchmarks.ledger_timing import duration, medians, timed
from meter.billing.budgets import admit
from meter.ledger import listing
from meter.ledger.call import Call
from meter.ledger.report import report
from meter.ledger.rows import Row, amount
from meter.ledger.schema import TOKEN_FIELDS, calls, holds
from meter.ledger.selection import Selection, key_names
from meter.ledger.times import DAY, day_of
from meter.pricing.money import usd

ZONES = ("UTC", "Asia/Kolkata", "Asia/Kathmandu", "America/New_York")
LOOKUPS = 300
PAGE = 50

_SIZE = {
    "sqlite": "SELECT (page_count - freelist_count) * page_size "
    "FROM pragma_page_count, pragma_freelist_count, pragma_page_size",
    "postgresql": "SELECT pg_database_size(current_database())",
}


def storage(*months):
    yield "Calls", "On disk", "Bytes a call"
    for month in months:
        with month.ledger.reading() as connection:
            size = connection.scalar(sa.text(_SIZE[connection.dialect.name]))
        yield f"{month.calls:,}", f"{size / 10**9:.2f} GB", f"{size / month.calls:,.0f}"


def reports(_, large):
    yield "The month", "meter", "Plain `GROUP BY`", "Times faster"
    # Brings the rows into the system's cache, or the first plain query would pay for the disk.
    _plain(large.ledger, Selection(SINCE, UNTIL), [])
    for by, zone in [*((["key"], zone) for zone in ZONES), (["day", "model"], "UTC")]:
        selection = Selection.parse(large.books.prices, since="2026-11", until="2026-12", tz=zone)
        # On SQLite a plain query takes most of a minute, and the ratio is far from its target.
        rounds = [_race(large.ledger, selection, by) for _ in range(1 if large.ledger.is_sqlite else 5)]
        fast, slow = sorted(rounds, key=lambda times: times[1] / times[0])[len(rounds) // 2]
        yield f"by {' and '.join(by)}, {zone}", duration(fast), duration(slow), f"{slow / fast:,.0f}"


def _race(ledger, selection, by):
    """Returns the seconds that the report and the plain query take."""
    ours = partial(report, ledger, selection, by)
    slow, expected = timed(partial(_plain, ledger, selection, by))
    found = {tuple(row[name] for name in (*by, "requests", *TOKEN_FIELDS, "cost_usd")) for row in ours().rows}
    assert found == expected and found, f"the report by {by} in {selection.zone} differs from the rows"
    return medians(21, ours)[0], slow


def _plain(ledger, selection, by):
    groupings = {"key": "key", "model": "report_model", "day": f"started_at / {DAY}"}
    groups = [sa.literal_column(groupings[name]) for name in by]
    sums = [sa.func.sum(calls.c[name]) for name in (*TOKEN_FIELDS, "cost_micro", "cost_pico")]
    query = sa.select(*groups, sa.func.count(), *sums).group_by(*groups)
    query = query.where(calls.c.started_at >= selection.since, calls.c.started_at < selection.until)
    with ledger.reading() as connection:
        rows, names = connection.execute(query).all(), key_names(connection)
    labels = {"key": names.get, "model": str, "day": lambda day: str(day_of(day * DAY))}
    return {
        (
            *(labels[name](row[index]) for index, name in enumerate(by)),
            *row[len(by) : -2],
            usd(amount(*row[-2:])),
        )
        for row in rows
    }


def lookups(small, large):
    yield "Look-up", f"{small.calls:,} calls", f"{large.calls:,} calls", "Ratio"
    for name, look_up in {
        "a call by meter's id": lambda ledger, row: listing.find(ledger, row.id),
        "a call by message id": lambda ledger, row: listing.find(ledger, row.message_id),
        "a call by request id": lambda ledger, row: listing.find(ledger, row.request_id),
        "a key's first page": lambda ledger, row: _page(ledger, row.key, None),
        "a key's page at any depth": lambda ledger, row: _page(ledger, row.key, f"{row.started_at}_{row.id}"),
        "a budget check and its hold": _admit,
    }.items():
        works = [partial(_on_next, look_up, month.ledger, iter(sample(month, LOOKUPS + 1))) for month in (small, large)]
        few, many = medians(LOOKUPS, *works)
        yield name, duration(few), duration(many), f"{many / few:.2f}"
    for month in (small, large):
        with month.ledger.writing() as connection:
            connection.execute(holds.delete())


def sample(month, count):
    """Complete calls from all over the month, but for its first days, so that each has a full page behind it."""
    moments = (random.randrange(SINCE + 5 * DAY, UNTIL - DAY) for _ in itertools.count())
    after = calls.select().where(calls.c.started_at >= sa.bindparam("moment"), calls.c.outcome == "complete")
    after = after.order_by(calls.c.started_at).limit(1)
    with month.ledger.reading() as connection:
        return [Row._make(connection.execute(after, {"moment": next(moments)}).one()) for _ in range(count)]


def _on_next(look_up, ledger, rows):
    look_up(ledger, next(rows))


def _page(ledger, key, cursor):
    assert len(listing.page(ledger, Selection(SINCE, UNTIL, filters={"key": [key]}), PAGE, cursor).rows) == PAGE


def _admit(ledger, row):
    call = Call(row.id, UNTIL - 1, row.endpoint, traffic.KEYS[0], customer=traffic.customer_of(0))
    assert admit(ledger, call, 10**9) is None
