import errno
import os
import re
import socket
import subprocess
import threading
import time

import pytest

from meter.billing.budgets import remove_budget, set_budget
from meter.ledger import follower, records
from meter.ledger.books import Books
from meter.ledger.journal import Journal
from meter.ledger.times import HOUR, SECOND, now
from meter.telemetry import labels
from meter.telemetry.service import Telemetry
from meter.telemetry.vitals import Vitals
from meter.wire.usage import Usage
from tests.support import ROOT, eventually, program
from tests.support.calls import closed_call, put
from tests.support.meter import KEY, ask
from tests.support.monitoring import Scrape, rules, targets
from tests.support.upstream import ENDING, MODEL, Reply, answer, block, delta, error, message, start

GOLDEN = ROOT / "tests/golden/metrics.txt"
ALIAS, DATED = "claude-haiku-4-5", "claude-haiku-4-5-20251001"


class Watched:
    """Telemetry in this process, over a real journal."""

    def __init__(self, books):
        self.journal, self.vitals = Journal(books.folder.journal), Vitals(2)
        self.telemetry = Telemetry(books, self.vitals)

    def scrape(self, *calls):
        for call in calls:
            self.journal.note(call)
        return Scrape(self.telemetry.scrape()[0])


@pytest.fixture
def watched(books):
    made = Watched(books)
    yield made
    made.journal.close()


@pytest.fixture
def running(watched):
    stop = threading.Event()
    thread = threading.Thread(target=watched.telemetry.run, args=(stop,))
    thread.start()
    yield watched
    stop.set()
    thread.join()


def refused(status, error_type, model=MODEL, **fields):
    fields = {"outcome": "error", "requested_model": model, "usage": None, "free": True, **fields}
    return closed_call(model=None, status=status, error_type=error_type, **fields)


def scrape(meter):
    return Scrape(meter.admin("/metrics").read())


def test_fixed_traffic_gives_the_golden_file(meter, upstream, books):
    """After a change that is meant, refresh the file with METER_UPDATE_GOLDEN=1."""
    meter.run("keys", "name", "-", "web", input=KEY)
    meter.serve(upstream.url)
    limits = [("anthropic-ratelimit-input-tokens-limit", 9000), ("anthropic-ratelimit-input-tokens-remaining", 8000)]
    for body, upstream.reply in (
        (ask(), Reply([*answer(cache_read_input_tokens=2000)[:-1], 0.1, ENDING], headers=limits)),
        (ask(stream=False), Reply.json(message(stop_reason="max_tokens", cache_creation_input_tokens=400))),
        (ask(), Reply.error(529, "overloaded_error")),
        (ask(), Reply([start(), block(), delta("Hell"), error()])),
        (ask(), Reply([start()])),
        (ask("no-such-model", stream=False), Reply.error(404, "not_found_error")),
        (ask(stream=False), Reply.json(b"not JSON")),
    ):
        meter.post(body).read()
    meter.calls(7)
    eventually(lambda: scrape(meter).sum("open_requests") == 0)
    text = scrape(meter).text

    unused = "|".join(re.escape(model) for model in books.prices.models if model != MODEL)
    shown = re.sub(rf'(?m)^.*model="({unused}|none)".* 0\.0\n', "", text)
    timed = r"\w+_(?:bucket|sum){.*}|meter_start_time_seconds|meter_ledger_backlog_\w+"
    shown = re.sub(rf"(?m)^({timed}) \S+$", r"\1 *", shown)
    shown = re.sub(r'(python|version)="[^"]+"', r'\1="*"', shown)
    if os.environ.get("METER_UPDATE_GOLDEN"):
        GOLDEN.write_text(shown)
    assert shown == GOLDEN.read_text()
    linted = subprocess.run([program("promtool"), "check", "metrics"], input=text, text=True, capture_output=True)
    assert (linted.returncode, linted.stderr) == (0, "")


def test_every_metric_that_is_used_or_documented_exists(watched):
    names = watched.scrape().names
    queries = [rule["expr"] for rule in rules()] + [target["expr"] for _, target in targets("expr")]
    used = set(re.findall(r"(?<![:\w])meter_\w+", " ".join(queries)))
    assert {re.sub("_(bucket|count)$", "", name) for name in used} <= names
    documented = set(re.findall(r"(?m)^\| `(meter_\w+)`", (ROOT / "docs/monitoring.md").read_text()))
    assert documented == names | {"meter_spans_total"}


def test_what_alerts_need_starts_at_zero(watched, books):
    found = watched.scrape()
    for model in books.prices.models:
        assert found.sum("requests_total", model=model, outcome="interrupted") == 0
        assert found.sum("generations_total", model=model, result="overloaded") == 0
        assert found.sum("upstream_errors_total", model=model, error_type="overloaded_error", phase="stream") == 0
    assert found.sum("stop_reasons_total", stop_reason="max_tokens") == 0
    assert watched.scrape(closed_call()).sum("key_generations_total", key="a" * 16, result="overloaded") == 0


@pytest.mark.parametrize(("alias", "dated"), [(ALIAS, DATED), ("claude-next", "claude-next-20300101")])
def test_overloads_on_an_alias_join_the_answers_series(watched, alias, dated):
    found = watched.scrape(
        closed_call(model=dated, requested_model=alias),
        refused(529, "overloaded_error", alias, stream=True),
        closed_call(model=dated, requested_model=alias, stream=True, outcome="error", error_type="overloaded_error"),
    )
    assert found.sum("requests_total", model=dated) == 3
    assert found.sum("generations_total", model=dated, result="overloaded") == 2
    assert [found.sum("upstream_errors_total", model=dated, phase=phase) for phase in ("http", "stream")] == [1, 1]
    assert alias not in found.values("model")


@pytest.mark.parametrize(
    ("call", "result", "error_type"),
    [
        (closed_call(), "answered", None),
        (closed_call(outcome="disconnected"), "abandoned", None),
        (closed_call(outcome="interrupted", duration_ms=None), "abandoned", None),
        (closed_call(outcome="truncated", stream=True), "failed", "truncated"),
        (refused(429, "rate_limit_error"), "rate_limited", "rate_limit_error"),
        (refused(401, "authentication_error"), "invalid", "authentication_error"),
        (refused(504, "timeout_error", outcome="truncated"), "failed", "timeout_error"),
        (refused(429, "rate_limit_error", outcome="rejected"), None, None),
        (refused(529, "overloaded_error", generates=False), None, "overloaded_error"),
    ],
)
def test_each_ending_counts_where_it_belongs(watched, call, result, error_type):
    found = watched.scrape(call)

    def counted(metric, label):
        return [(sample.labels[label], sample.value) for sample in found.series(metric) if sample.value]

    assert counted("requests_total", "outcome") == [(call.outcome, 1)]
    assert counted("generations_total", "result") == [(result, 1)] * bool(result)
    assert counted("key_generations_total", "result") == [(result, 1)] * bool(result)
    assert counted("upstream_errors_total", "error_type") == [(error_type, 1)] * bool(error_type)
    assert found.sum("request_duration_seconds_count") == (result == "answered")


def test_a_refusal_of_the_upstream_key_is_not_the_tenants_mistake(meter, upstream):
    key = meter.run("keys", "create", "tenant").stdout.strip()
    meter.serve(upstream.url, METER_UPSTREAM_KEY=KEY)
    for status in (401, 402, 404):
        upstream.reply = Reply.json({}, status=status)
        meter.post(key=key).read()
    assert [scrape(meter).sum("generations_total", result=result) for result in ("failed", "invalid")] == [2, 1]


def test_only_a_stream_whose_message_has_not_begun_is_stalled(meter, upstream):
    meter.serve(upstream.url)
    release, responses = threading.Event(), []
    for first in (start(), b": waiting\n\n"):
        upstream.reply = Reply([first, release, ENDING])
        responses.append(meter.post())
    eventually(lambda: scrape(meter).sum("stalled_streams"), 30)
    time.sleep(1)
    assert [scrape(meter).sum(f"{kind}_streams") for kind in ("open", "stalled")] == [2, 1]
    release.set()
    eventually(lambda: scrape(meter).sum("stalled_streams") == 0)


def test_timings_fall_in_their_buckets(watched):
    found = watched.scrape(
        closed_call(stream=True, ttft_ms=500, first_text_ms=4000, duration_ms=5500), closed_call(duration_ms=3_500_000)
    )
    assert [found.sum("time_to_first_token_seconds_bucket", le=le) for le in ("0.25", "0.5", "+Inf")] == [0, 1, 1]
    assert [found.sum("request_duration_seconds_bucket", le=le) for le in ("1800.0", "3600.0")] == [1, 2]
    assert found.sum("time_to_first_text_seconds_sum") == 4
    assert found.sum("output_tokens_per_second_sum") == 100


def test_inexact_calls_are_counted_and_never_priced_at_a_guess(watched):
    found = watched.scrape(
        closed_call(usage=Usage({"input_tokens": 1000}, estimated_output=500), outcome="disconnected"),
        closed_call(model="claude-next"),
        closed_call(usage=None, unreadable=True),
    )
    kinds = ("estimated_requests", "unpriced_requests", "unknown_usage_requests", "reader_failures")
    assert [found.sum(f"{kind}_total") for kind in kinds] == [1, 1, 1, 1]
    assert (found.sum("cost_usd_total"), found.sum("requests_without_cost_total")) == (0.0105, 2)
    assert found.sum("tokens_total", model="claude-next") == 1500


def test_refused_calls_add_no_series(watched):
    found = watched.scrape(
        *(refused(401, "authentication_error", f"model-{n}", key=f"{n:016x}") for n in range(500)),
        *(closed_call(model=None, key=f"{n:016x}", generates=False, usage=None, free=True) for n in range(500)),
    )
    assert found.values("key") == {"other"}
    assert found.sum("requests_total", model="other") == 500
    assert "model-" not in found.text
    assert len(watched.scrape(refused(404, "not_found_error", "more", key="b" * 16)).samples) == len(found.samples)


def test_accepted_calls_add_series_only_up_to_the_caps(watched, books):
    models = [*books.prices.models, *(f'new "{n}"\\' for n in range(71))]
    calls = [
        closed_call(key=f"{n % 300:016x}", model=models[n % len(models)], stop_reason=f"s{n}", error_type=f"e{n}")
        for n in range(9000)
    ]
    for call in calls[::2]:
        call.outcome = "error"
    found = watched.scrape(*calls)
    assert len(found.values("key") - {"other"}) == labels.MAX_UNNAMED_KEYS
    assert len(found.values("model") - {*books.prices.models, "other", "none"}) == labels.MAX_NEW_MODELS
    for label in ("stop_reason", "error_type"):
        assert sum(value[1:].isdigit() for value in found.values(label)) == labels.MAX_NEW_WORDS
    pairs = [sample for sample in found.series("cost_usd_total") if sample.labels["key"] != "other"]
    assert labels.MAX_KEY_MODEL_PAIRS * 0.9 < len(pairs) <= labels.MAX_KEY_MODEL_PAIRS
    assert found.sum("requests_total") == found.sum("stop_reasons_total") == 9000
    assert found.sum("tokens_total") == 9000 * 1500


def test_headroom_is_the_newest_and_is_forgotten_when_old(watched):
    def call(age, left, **fields):
        return closed_call(now() - age, rate_limits={"requests-remaining": left}, **fields)

    found = watched.scrape(call(SECOND, 7), call(60 * SECOND, 90), call(HOUR, 3, model=DATED))
    assert [(s.labels["model"], s.value) for s in found.series("rate_limit_remaining")] == [(MODEL, 7)]


def test_a_restart_counts_nothing_twice_and_misses_nothing(watched, books):
    watched.scrape(closed_call())
    watched.journal.note(closed_call())
    assert Scrape(Telemetry(books, Vitals(1)).scrape()[0]).sum("requests_total") == 1


def test_a_cursor_that_cannot_be_saved_counts_nothing_twice(watched, monkeypatch, caplog):
    def read_only(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    with monkeypatch.context() as patch:
        patch.setattr(follower, "_save_cursor", read_only)
        assert [watched.scrape(closed_call()).sum("requests_total") for _ in range(3)] == [1, 2, 3]
    assert watched.scrape(closed_call()).sum("requests_total") == 4
    assert caplog.text.count("Read-only") == 1


def test_a_call_that_cannot_be_priced_holds_up_no_other(watched, caplog):
    past_any_calendar = closed_call(2**62)
    assert watched.scrape(past_any_calendar, closed_call()).sum("requests_total") == 1
    assert past_any_calendar.id in caplog.text


def test_a_batch_result_counts_once_it_is_booked_and_has_no_latency(watched):
    usage = Usage({"input_tokens": 1000, "output_tokens": 500}, batch=True)
    result = closed_call(usage=usage, generates=False, requested_model=None, batch_step="result")
    for kind in (records.RESULT, records.BOOKED, records.RESULT):
        watched.journal.append(kind, result)
    found = watched.scrape()
    assert (found.sum("requests_total"), found.sum("cost_usd_total")) == (1, 0.00525)
    assert found.sum("generations_total") == found.sum("request_duration_seconds_count") == 0


def test_health_covers_every_tap_and_the_folder(watched, books):
    for tap in watched.vitals.taps:
        tap.open_streams, tap.journal_failing, tap.records_dropped = 2, 1, 3
        tap.refused_for_journal, tap.refused_for_key, tap.relayed_without_journal = 4, 5, 6
    watched.vitals.server.restarts = 7
    books.folder.put_aside("damaged", b"x")
    found = watched.scrape(closed_call(now() - HOUR))
    expected = {"open_streams": 4, "journal_failing": 2, "records_dropped_total": 6, "process_restarts_total": 7}
    expected |= {"relayed_without_journal_total": 12, "records_set_aside": 1, "ready": 0}
    assert {name: found.sum(name) for name in expected} == expected
    assert [found.sum("turned_away_total", reason=reason) for reason in ("journal", "key")] == [8, 10]
    assert found.sum("ledger_backlog_age_seconds") > 3590
    assert found.sum("ledger_backlog_bytes") > 100


def test_budgets_come_and_go(running, books, database):
    put(books, closed_call(customer="acme"))
    set_budget(books.ledger, "customer", "acme", "total", "0.0125")
    eventually(lambda: running.scrape().sum("budget_used_ratio", scope="customer", name="acme", per="total") == 0.84)
    remove_budget(books.ledger, "customer", "acme", None)
    eventually(lambda: not running.scrape().series("budget_used_ratio"), 70)


def test_a_scrape_needs_no_database(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        watched = Watched(Books(tmp_path, f"postgresql://meter@127.0.0.1:{silent.getsockname()[1]}/meter"))
        assert watched.scrape(closed_call()).sum("cost_usd_total") == 0.0105
        watched.journal.close()
        silent.setblocking(False)
        with pytest.raises(BlockingIOError):
            silent.accept()
