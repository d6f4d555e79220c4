"""Work that goes through many calls. Each function yields a table: its heads, then its rows."""

import contextlib
import statistics
import time

from msgspec.structs import replace

from benchmarks import ledger_traffic as traffic
from benchmarks.ledger_build import DAYS, UNTIL, drop_later_calls, settle, warm_message_index
from benchmarks.ledger_timing import cost_of, duration, timed
from meter.ledger.bookkeeper import Bookkeeper
from meter.ledger.database import write_meta
from meter.ledger.journal import Journal
from meter.ledger.schema import earlier_charges
from meter.ledger.times import DAY, SECOND, day_of

BACKLOG = 60_000
CALLS_A_SECOND = 3_000
JOB_CALLS = 1_000_000


def catch_up(small, large):
    yield "Ledger", "Backlog", "Calls a second", "Bookkeeper's CPU a call"
    for month, name, reshape in (
        (small, "200 keys, 5 models, random message ids", replace),
        (large, "200 keys, 5 models, random message ids", replace),
        (large, "200 keys, 5 models, rising message ids", _with_rising_id),
        (large, "one key and model, rising message ids", _as_in_short),
    ):
        seconds, cpu = map(statistics.median, zip(*(_drain(month, reshape) for _ in range(3)), strict=True))
        settle(month.ledger)
        yield f"{month.calls:,} calls", name, f"{BACKLOG / seconds:,.0f}", f"{cpu / BACKLOG * 1e6:.0f} µs"


def _with_rising_id(call):
    return replace(call, message_id=call.message_id and call.request_id.replace("req", "msg"))


def _as_in_short(call):
    model = traffic.MODELS[0]
    alike = {"key": traffic.KEYS[-1], "customer": "", "requested_model": model, "model": call.model and model}
    return replace(_with_rising_id(call), **alike)


def _drain(month, reshape):
    """Returns the seconds and the CPU seconds that booking a backlog takes."""
    calls = traffic.calls(UNTIL, UNTIL + BACKLOG * SECOND // CALLS_A_SECOND, BACKLOG, seed=time.time_ns())
    _write_backlog(month.books.folder.journal, map(reshape, calls))
    warm_message_index(month.ledger)
    bookkeeper, cpu_before = Bookkeeper(month.books), time.process_time()
    try:
        seconds, _ = timed(lambda: bookkeeper.drain(("ledger",)))
        assert bookkeeper.booked == BACKLOG
        return seconds, time.process_time() - cpu_before
    finally:
        drop_later_calls(month.ledger)


def _write_backlog(folder, calls):
    """As a tap writes it: a record at each call's opening, at a stream's start, and at the end."""
    with contextlib.closing(Journal(folder)) as journal:
        for call in calls:
            journal.note(replace(call, outcome=None, usage=None, message_id=None, request_id=None))
            if call.stream:
                journal.note(replace(call, outcome=None))
            journal.note(call)
            journal.tend()


def bulk_jobs(small, large):
    """On the large ledger, each job covers the month's last days: about `JOB_CALLS` calls."""
    days = max(1, min(DAYS, round(JOB_CALLS * DAYS / large.calls)))
    ranges = [(small, DAYS), (large, days)]
    heads = ("{:,} calls: time a call", "CPU a call", "peak memory")
    yield "Job", *(head.format(month.calls * days // DAYS) for month, days in ranges for head in heads)
    for job in ("export", "export --format jsonl", "export --lines", "check", "reprice", "reprice --yes"):
        yield f"`meter {job}`", *(cell for month, days in ranges for cell in _run(job.split(), month, days))


def statement(*months):
    yield "Ledger", "Time", "Peak memory"
    for month in months:
        cost = cost_of(month.meter, "statement", "--customer=customer-00", "--month=2026-11")
        yield f"{month.calls:,} calls", duration(cost.seconds), f"{cost.peak_bytes / 10**6:.0f} MB"


def _run(job, month, days):
    since, count = UNTIL - days * DAY, month.calls * days // DAYS
    if job[0] == "check":
        with _as_if_pruned(month.ledger, since):
            cost = cost_of(month.meter, *job)
    else:
        cost = cost_of(month.meter, *job, f"--since={day_of(since)}", f"--prices={_new_prices(month)}")
    if "--yes" in job:
        with month.ledger.writing() as connection:
            assert connection.execute(earlier_charges.delete()).rowcount > 0.9 * count
    per_call = (f"{seconds / count * 1e6:.0f} µs" for seconds in (cost.seconds, cost.cpu_seconds))
    return *per_call, f"{cost.peak_bytes / 10**6:.0f} MB"


@contextlib.contextmanager
def _as_if_pruned(ledger, before):
    """`meter check` takes no range, but it skips pruned days."""
    with ledger.writing() as connection:
        write_meta(connection, "pruned_before", str(before))
    try:
        yield
    finally:
        with ledger.writing() as connection:
            write_meta(connection, "pruned_before", "0")


def _new_prices(month):
    """A discount that no earlier run gave, so that repricing changes every charge."""
    path = month.books.folder.path / "discount.toml"
    path.write_text(f'[[price]]\nmodels = ["*"]\nfactor = 0.9{int(time.time()) % 100_000:05d}\n')
    return path
