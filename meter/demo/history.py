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
from meter.wire.usage import Usage

LENGTH = 7 * DAY
RUNAWAY_FACTOR = 14
BUDGETS = (("key", RUNAWAY.key, "month", "2500"), ("customer", "Tidewater Freight", "day", "150"))


def fill(books: Books, until: int) -> None:
    """Fill the time since the ledger's last call, or a week at most, so that no hour is invented twice."""
    ledger = books.ledger
    with ledger.reading() as connection:
        latest = connection.scalar(sa.select(sa.func.max(calls.c.started_at)))
    fingerprints = {load.key: keys.digest(load.secret.encode())[: keys.FINGERPRINT_LENGTH] for load in WORKLOADS}
    if latest is None:
        for name, fingerprint in fingerprints.items():
            keys.name_by_fingerprint(ledger, fingerprint, name, None)
        for customer, markup in CUSTOMERS.items():
            customers.set_markup(ledger, customer, markup)
        for budget in BUDGETS:
            budgets.set_budget(ledger, *budget)
    since = max(until - LENGTH, (latest or 0) + 1)
    invented = [
        _call(load, fingerprints[load.key], books.prices.name_of(load.model) or load.model, moment, stormy, random)
        for load, moment, stormy, random in _arrivals(since, until)
    ]
    book(ledger, books.prices, invented)


def _arrivals(since: int, until: int) -> Iterator[tuple[Workload, int, bool, Random]]:
    # Two days ago a job ran away for most of the working day; four days ago there was an overload storm.
    today = until - until % DAY
    runaway_hours = range(today - 2 * DAY + 9 * HOUR, today - 2 * DAY + 16 * HOUR)
    storm_hour = today - 4 * DAY + 14 * HOUR
    for hour in range(since - since % HOUR, until, HOUR):
        random = Random(hour)
        for load in WORKLOADS:
            busyness = _rhythm(hour) if load.office_hours else 1
            if load is RUNAWAY and hour in runaway_hours:
                busyness = 2 * RUNAWAY_FACTOR
            for _ in range(int(load.per_hour * busyness * random.uniform(0.75, 1.25) + random.random())):
                if since <= (moment := hour + random.randrange(HOUR)) < until:
                    yield load, moment, hour == storm_hour and load.model == BUSIEST_MODEL, random


def _rhythm(hour: int) -> float:
    """About 1 on average: highest in the UTC afternoon, and lower at weekends."""
    clock = to_datetime(hour)
    return (0.3 + 2.3 * math.exp(-(((clock.hour - 14) / 4.5) ** 2))) * (0.55 if clock.weekday() >= 5 else 1)


def _call(load: Workload, key: str, model: str, moment: int, stormy: bool, random: Random) -> Call:
    draw = load.draw(random)
    call = Call(
        str(uuid_utils.uuid7(nanoseconds=moment * 1000)),
        moment,
        "/v1/messages",
        key,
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
