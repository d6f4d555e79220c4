"""A week of invented calls, priced and booked like real ones."""

import math
from collections.abc import Iterator
from random import Random

import sqlalchemy as sa
import uuid_utils

from meter.billing import budgets, customers, keys
from meter.demo.replies import input_usage, new_id
from meter.demo.workloads import BUSIEST_MODEL, CUSTOMERS, RUNAWAY, WORKLOADS, Workload
from meter.ledger.booking import book
from meter.ledger.books import Books
from meter.ledger.call import Call
from meter.ledger.schema import calls
from meter.ledger.times import DAY, HOUR, to_datetime
from meter.pricing.table import PriceTable
from meter.wire.usage import Usage

LENGTH = 7 * DAY
RUNAWAY_FACTOR = 30
BUDGETS = (("key", RUNAWAY.key, "month", "2500"), ("customer", "Tidewater Freight", "day", "150"))


def fill(books: Books, until: int) -> None:
    """Fill the time since the ledger's last call, or a week at most, so that no hour is invented twice."""
    ledger = books.ledger
    with ledger.reading() as connection:
        latest = connection.scalar(sa.select(sa.func.max(calls.c.started_at)))
    if latest is None:
        for load in WORKLOADS:
            keys.name_by_secret(ledger, load.secret.encode(), load.key, None)
        for customer, markup in CUSTOMERS.items():
            customers.set_markup(ledger, customer, markup)
        for budget in BUDGETS:
            budgets.set_budget(ledger, *budget)
    since = max(until - LENGTH, (latest or 0) + 1)
    invented = [
        call
        for hour in range(since - since % HOUR, until, HOUR)
        for call in _calls_in(hour, until - until % DAY, books.prices)
        if since <= call.started_at < until
    ]
    book(ledger, books.prices, invented)


def _calls_in(hour: int, today: int, prices: PriceTable) -> Iterator[Call]:
    """Two days ago a job ran away for most of the working day, and four days ago there was an overload storm."""
    random = Random(hour)
    runaway = 9 * HOUR <= hour - (today - 2 * DAY) < 16 * HOUR
    storm = hour == today - 4 * DAY + 14 * HOUR
    for load in WORKLOADS:
        busyness = RUNAWAY_FACTOR if runaway and load is RUNAWAY else _rhythm(hour) if load.office_hours else 1
        model, stormy = prices.name_of(load.model) or load.model, storm and load.model == BUSIEST_MODEL
        for _ in range(int(load.per_hour * busyness * random.uniform(0.75, 1.25) + random.random())):
            yield _call(load, model, hour + random.randrange(HOUR), stormy, random)


def _rhythm(hour: int) -> float:
    """About 1 on average: highest in the UTC afternoon, and lower at weekends."""
    clock = to_datetime(hour)
    return (0.3 + 2.3 * math.exp(-(((clock.hour - 14) / 4.5) ** 2))) * (0.55 if clock.weekday() >= 5 else 1)


def _call(load: Workload, model: str, moment: int, stormy: bool, random: Random) -> Call:
    draw = load.draw(random)
    call = Call(
        str(uuid_utils.uuid7(nanoseconds=moment * 1000)),
        moment,
        "/v1/messages",
        load.fingerprint,
        customer=draw.customer,
        tags=draw.tags,
        requested_model=load.model,
        stream=load.streams,
        generates=True,
        request_id=new_id("req", random),
        duration_ms=round(draw.wait_seconds * 1000),
    )
    if random.random() < (0.4 if stormy else 0.002):
        call.status, call.error_type = (529, "overloaded_error") if stormy else (429, "rate_limit_error")
        call.outcome, call.free = "error", True
        return call

    output = min(draw.output_tokens, draw.max_tokens)
    written = load.cached_tokens * (random.random() < 0.12)
    for_hour = written * (load.cache_ttl == "1h")
    reported = input_usage(draw.prompt_tokens, load.cached_tokens - written, written - for_hour, for_hour)
    call.status, call.model, call.message_id = 200, model, new_id("msg", random)
    if load.streams:
        call.ttft_ms = call.duration_ms
        call.first_text_ms = round((draw.wait_seconds + draw.write_seconds / 2 * load.thinks) * 1000)
    call.duration_ms = round((draw.wait_seconds + draw.write_seconds) * 1000)
    if draw.leaves_early:
        call.outcome, call.usage = "disconnected", Usage(reported | {"output_tokens": 1}, estimated_output=output)
    else:
        call.outcome, call.usage = "complete", Usage(reported | {"output_tokens": output})
        call.stop_reason = (
            "max_tokens" if output < draw.output_tokens else "tool_use" if load.uses_tools else "end_turn"
        )
    return call
