import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from meter.ledger import listing, schema
from meter.ledger.books import Books
from meter.ledger.latency import first_token_latency
from meter.ledger.report import report
from meter.ledger.selection import Selection
from meter.ledger.times import DAY, HOUR, SECOND, now, to_datetime
from meter.wire.usage import Usage
from tests.support.calls import at, closed_call, put

pytestmark = pytest.mark.usefixtures("database")

ALL_TIME = Selection(since=0)
MODELS = ("claude-sonnet-4-6", "claude-haiku-5-5", "claude-new-1")


def test_the_migrations_make_the_schema(books):
    with books.ledger.reading() as connection:
        context = MigrationContext.configure(connection)
        assert context.get_current_revision() == schema.REVISION
        assert compare_metadata(context, schema.metadata) == []


def test_booking_again_changes_nothing(books):
    first, second = closed_call(), closed_call()
    assert put(books, first, first) == [first]
    assert put(books, second, first) == [second]
    assert report(books.ledger, ALL_TIME).total["cost_usd"] == "0.021"


def test_sums_are_exact_past_a_billion_dollars(books):
    huge = {"input_tokens": 1, "output_tokens": 10**11 + 1}
    tiny = {"input_tokens": 0, "output_tokens": 0, "cache_creation_input_tokens": 1, "inference_geo": "us"}
    put(books, *(closed_call(model="claude-opus-4-1", reported=huge, tags={"t": "1"}) for _ in range(200)))
    put(books, closed_call(model="claude-haiku-5-5", reported=tiny | {"service_tier": "batch"}, tags={"t": "1"}))
    for by in ([], ["key"], ["key", "model"], ["tag:t"]):
        assert report(books.ledger, ALL_TIME, by).total["cost_usd"] == "1500000000.01800006875"


def test_what_is_not_known_is_not_zero(books):
    estimated = Usage({"input_tokens": 1000, "output_tokens": 1}, estimated_output=500)
    calls = [closed_call(key="a" * 16, usage=estimated), closed_call(model="claude-new-1", key="b" * 16)]
    put(books, *calls, closed_call(key="c" * 16, usage=None))
    found = report(books.ledger, ALL_TIME, ["key"])
    fields = ("input_tokens", "cost_usd", "estimated", "unpriced", "unknown")
    assert [tuple(row[name] for name in fields) for row in (*found.rows, found.total)] == [
        (1000, "0.0105", 1, 0, 0),
        (1000, None, 0, 1, 0),
        (None, None, 0, 0, 1),
        (2000, "0.0105", 1, 1, 1),
    ]


def test_a_refused_alias_falls_in_with_its_model(books):
    refused = closed_call(model=None, requested_model="claude-haiku-4-5", usage=None, free=True, outcome="error")
    put(books, refused, closed_call(model="claude-haiku-4-5-20251001"))
    [row] = report(books.ledger, Selection.parse(books.prices, model="claude-haiku-4-5"), ["model"]).rows
    assert (row["model"], row["requests"], row["errors"]) == ("claude-haiku-4-5-20251001", 2, 1)


def test_every_grouping_in_any_zone_equals_the_rows(books):
    chance, first = random.Random(1), at("2026-09-28")
    calls = [
        closed_call(
            # The range has both kinds of clock change, and two ends of months.
            first + chance.choice((chance.randrange(40 * 96) * DAY // 96, chance.randrange(40 * DAY))),
            chance.choice(MODELS),
            {"input_tokens": chance.randrange(10**5)},
            key=chance.choice(("", "a" * 16, "b" * 16)),
            customer=chance.choice(("", "acme")),
            outcome=chance.choice(("complete", "error")),
            tags=chance.choice((None, {"a.b": "x"}, {"a.b": "é'"})),
        )
        for _ in range(1500)
    ]
    put(books, *calls[:700])
    put(books, *calls[700:])
    rows = [
        (row, call)
        for page in listing.pages(books.ledger, ALL_TIME)
        for row, call in zip(page.rows, page.calls, strict=True)
    ]
    zones = ("UTC", "Europe/Berlin", "America/St_Johns", "Asia/Kathmandu", "Australia/Lord_Howe", "Pacific/Kiritimati")
    for _ in range(120):
        zone = ZoneInfo(chance.choice(zones))
        since = first + chance.randrange(-DAY, 20 * DAY) // (step := chance.choice((1, HOUR, DAY))) * step
        until = since + chance.randrange(30 * DAY)
        by = chance.sample(
            ("key", "customer", "model", "outcome", "tag:a.b", "hour", "day", "month"), chance.randint(1, 3)
        )
        only = chance.choice(({}, {}, {"customer": "acme"}, {"outcome": "error"}, {"model": MODELS[0]}))
        counts, costs = Counter(), Counter()
        for row, call in rows:
            if since <= row.started_at < until and only.items() <= call.items():
                local = to_datetime(row.started_at, zone)
                hour = local.isoformat()[:13] + ":00" + local.isoformat()[-6:]
                labels = call | {"hour": hour, "day": hour[:10], "month": hour[:7], "tag:a.b": call["tags"].get("a.b")}
                counts[group := tuple(labels[name] for name in by)] += 1
                costs[group] += Decimal(call["cost_usd"] or 0)
        found = report(books.ledger, Selection(since, until, zone, {name: [value] for name, value in only.items()}), by)
        groups = [
            (tuple(row[name] for name in by), row["requests"], Decimal(row["cost_usd"] or 0)) for row in found.rows
        ]
        assert sorted(groups, key=str) == sorted(((group, counts[group], costs[group]) for group in counts), key=str)
        assert Decimal(found.total["cost_usd"] or 0) == costs.total()


def test_pages_stay_right_while_calls_arrive(books):
    moment = now()
    put(books, *(old := [closed_call(moment - number // 4) for number in range(25)]))
    seen, cursor = [], None
    while True:
        page = listing.page(books.ledger, ALL_TIME, 6, cursor)
        seen += [row.id for row in page.rows]
        put(books, closed_call(moment + 1))
        if not (cursor := page.next_cursor):
            break
    assert seen == [call.id for call in sorted(old, key=lambda call: (call.started_at, call.id), reverse=True)]


def test_percentiles_from_buckets_and_from_rows_agree(books):
    put(books, *(closed_call(now() - wait * SECOND, ttft_ms=wait, customer="c") for wait in range(1, 2001)))
    stored = first_token_latency(books.ledger, ALL_TIME)
    assert stored == first_token_latency(books.ledger, Selection(since=0, filters={"customer": ["c"]}))
    assert (stored.p50_ms, stored.p95_ms) == pytest.approx((1000, 1900), rel=0.03)


def test_writers_side_by_side_do_not_deadlock(books):
    def write(seed):
        chance = random.Random(seed)
        for _ in range(10):
            calls = [
                closed_call(model=chance.choice(MODELS[:2]), key=f"{chance.randrange(9)}", key_hint="h")
                for _ in range(30)
            ]
            put(books, *calls)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(4)))
    assert report(books.ledger, ALL_TIME, ["key", "model"]).total["requests"] == 1200


def test_more_hours_than_one_query_names(books):
    first = at("2026-01-01")
    put(books, *(closed_call(first + hour * HOUR) for hour in range(2100)))
    assert [row["requests"] for row in report(books.ledger, ALL_TIME, ["hour"]).rows] == [1] * 2100


def test_a_models_calls_are_listed_from_its_first_day_to_its_last(books):
    moments = (at("2026-03-02"), at("2026-03-04"), at("2026-03-06") - 1)
    put(books, *(theirs := [closed_call(moment, "claude-new-1") for moment in moments]), closed_call("2026-03-09"))
    listed = listing.page(books.ledger, Selection(filters={"model": ["claude-new-1"]}), 9).rows
    assert [row.id for row in listed] == [call.id for call in reversed(theirs)]
    assert listing.page(books.ledger, Selection(filters={"model": ["claude-new-2"]}), 9).rows == []


def test_a_deep_page_takes_sqlite_no_more_steps_than_the_first(tmp_path):
    books, first = Books(tmp_path / "steps"), at("2026-03-02")
    books.ledger.prepare()
    put(books, *(calls := [closed_call(first + number) for number in range(2000)]))
    steps = []
    with books.ledger.reading() as connection:
        connection.connection.driver_connection.set_progress_handler(lambda: steps.append(1), 10)
    taken = []
    for call in (calls[-1], calls[20]):
        steps.clear()
        listing.page(books.ledger, Selection(first, first + DAY), 10, f"{call.started_at}_{call.id}")
        taken.append(len(steps))
    books.ledger.close()
    assert 0 < taken[1] < 2 * taken[0]


def test_pages_of_several_outcomes_come_newest_first_with_none_missed(books, database):
    outcomes = ("error", "complete", "truncated", "error")
    calls = [closed_call(at("2026-03-02") + n // 3, outcome=outcomes[n % 4]) for n in range(20)]
    put(books, *calls)
    selection, listed, cursor = Selection.parse(books.prices, outcome="error,truncated,error"), [], None
    while cursor or not listed:
        page = listing.page(books.ledger, selection, 4, cursor)
        listed, cursor = listed + [(row.started_at, row.id) for row in page.rows], page.next_cursor
    assert listed == sorted(((call.started_at, call.id) for call in calls if call.outcome != "complete"), reverse=True)
