import csv
import json
import ssl
from datetime import timedelta
from decimal import Decimal

import anthropic
import pytest
import trustme

from meter.billing import keys, reconcile_api
from meter.ledger.prune import prune
from meter.ledger.times import day_of, now
from meter.wire.usage import Usage
from tests.support.admin_api import ADMIN_KEY, Organization, as_admin
from tests.support.calls import at, closed_call, put
from tests.support.commands import run
from tests.support.meter import KEY
from tests.support.upstream import CUT, MODEL, Reply, Upstream

DAY, NEXT_DAY = "2026-03-20", "2026-03-21"
MARCH = ("--since=2026-03-01", "--until=2026-04-01")
OTHER_KEY = "sk-ant-api03-" + "QrStUvWx" * 11 + "1234"
WEB, OTHER = "apikey_00", "apikey_01"
MILLION = {"input": 1_000_000, "output": 100_000}


@pytest.fixture
def organization(meter, upstream):
    upstream.reply = found = Organization()
    found.add_key("web", KEY)
    found.add_key("laptop", OTHER_KEY)
    as_admin(meter, upstream.url)
    return found


@pytest.fixture
def waits(monkeypatch):
    waited = []
    monkeypatch.setattr(reconcile_api, "sleep", waited.append)
    return waited


def big_call(when=DAY, secret=KEY, reported=None, **fields):
    """It costs $4.50."""
    whose = {"key": keys.digest(secret.encode())[:16], "key_hint": keys.hint(secret.encode())}
    counts = {"input_tokens": 1_000_000, "output_tokens": 100_000, **(reported or {})}
    return closed_call(when, reported=counts, **whose, **fields)


def rows(meter, *options, status=0):
    return json.loads(run(meter, "reconcile", *MARCH, "--format=json", *options, status=status).stdout)


def gaps(meter, *options, status=3):
    found = rows(meter, *options, status=status)
    return [(row["key"], row["gap_usd"], row["cause"]) for row in found if row["status"] != "ok"]


def test_the_official_sdk_reads_the_mock(organization, upstream):
    organization.add_key("third", OTHER_KEY + "5")
    for day in range(1, 6):
        organization.charge(WEB, "2.505", f"2026-03-0{day}", **MILLION)
    headers = {"x-api-key": ADMIN_KEY}
    with anthropic.Anthropic(base_url=upstream.url, api_key=ADMIN_KEY, default_headers=headers) as client:
        asked = {"starting_at": "2026-03-01T00:00:00Z", "ending_at": "2026-04-01T00:00:00Z", "limit": 9}
        asked |= {"time_bucket_width": "1d", "betas": []}
        reports = client.beta.organization.analytics
        usage = list(reports.usage.list(group_by=["api_key_id", "model"], **asked))
        costs = list(reports.cost.list(group_by=["api_key_id", "model", "cost_type"], **asked))
        names = [key.name for key in client.organization.api_keys.list(limit=9)]
    assert [row.usage.total_tokens for row in usage] == [1_100_000] * 5
    assert [Decimal(row.cost.amount) for row in costs] == [Decimal("250.5")] * 5
    assert names == ["web", "laptop", "third"]


def test_every_kind_agrees_over_many_pages_and_months_and_after_pruning(database, meter, books, organization):
    cached = {"cache_read_input_tokens": 10_000, "cache_creation_input_tokens": 3_000}
    cached |= {"cache_creation": {"ephemeral_1h_input_tokens": 1_000}, "server_tool_use": {"web_search_requests": 2}}
    days = [str(day_of(at("2026-04-01")) + timedelta(days)) for days in (0, 1, 2, 30, 31, 62, 89)]
    for day in days:
        put(books, big_call(day, reported=cached), big_call(day, OTHER_KEY, model="claude-haiku-4-5-20251001"))
        organization.charge(WEB, "4.5165", day, **MILLION, read=10_000, write_5m=2_000, write_1h=1_000, searches=2)
        organization.charge(WEB, "0.02", day, None, "web_search")
        organization.charge(OTHER, "1.5", day, "claude-haiku-4-5", **MILLION)
    keys.name_by_secret(books.ledger, OTHER_KEY.encode(), "alice", None)
    prune(books.ledger, at("2026-06-01"))
    found = rows(meter, "--since=2026-04-01", "--until=2026-06-30", "--tolerance=0")
    assert [row["day"] for row in found] == [day for day in days for _ in range(3)]
    assert {(row["key"], row["model"], row["ledger_usd"], row["anthropic_quantity"]) for row in found} == {
        ("web", MODEL, "4.5165", 1_113_000),
        ("web", "(web search)", "0.02", 2),
        ("alice", "claude-haiku-4-5-20251001", "1.5", 1_100_000),
    }
    assert {(row["gap_usd"], row["cause"]) for row in found} == {("0", None)}


def test_traffic_that_bypassed_meter(meter, books, organization):
    put(books, big_call())
    organization.charge(WEB, "4.5", DAY, **MILLION)
    organization.charge(WEB, "0.3", DAY, input=100_000)
    organization.charge(OTHER, "3", DAY, input=1_000_000)
    assert gaps(meter) == [("web", "0.3", "bypassed"), ("laptop", "3", "bypassed")]
    table = run(meter, "reconcile", *MARCH, status=3).stdout
    assert "traffic that bypassed meter" in table and "2 of 2" in table
    assert ["all", "rows", "$4.50", "$7.80", "$3.30"] in [line.split() for line in table.splitlines()]
    as_csv = run(meter, "reconcile", *MARCH, "--format=csv", status=3).stdout
    assert [row["gap_usd"] for row in csv.DictReader(as_csv.splitlines())] == ["0.3", "3"]


def test_an_estimated_call(meter, books, organization):
    put(books, big_call(usage=Usage({"input_tokens": 1_000_000, "output_tokens": 1}, estimated_output=60_000)))
    organization.charge(WEB, "4.5", DAY, **MILLION)
    assert gaps(meter) == [("web", "0.6", "estimated")]
    organization.charge(WEB, "3", DAY, input=1_000_000)
    assert [cause for *_, cause in gaps(meter)] == ["bypassed"]


@pytest.mark.parametrize(("fields", "cause"), [({"usage": None}, "unknown"), ({"model": "claude-new-1"}, "unpriced")])
def test_calls_without_a_cost_are_not_shown_as_zero(meter, books, organization, fields, cause):
    put(books, big_call(**fields))
    organization.charge(WEB, "4.5", DAY, fields.get("model", MODEL), **MILLION)
    [row] = rows(meter, status=3)
    assert (row["ledger_usd"], row["ledger_quantity"], row["cause"]) == (None, None, cause)
    organization.charge(WEB, "4.5", DAY, fields.get("model", MODEL), **MILLION)
    assert gaps(meter) == [("web", "9", "bypassed")]


def test_a_different_rate_and_a_discount(meter, books, organization):
    put(books, big_call(), big_call(secret=OTHER_KEY))
    organization.charge(WEB, "4.5", DAY, **MILLION)
    organization.charge(OTHER, "6", DAY, **MILLION)
    organization.discount = Decimal("0.1")
    assert gaps(meter) == [("web", "-0.45", "discount"), ("laptop", "0.9", "rate")]


def test_data_not_in_yet_excuses_only_the_latest_calls(meter, books, organization):
    put(books, big_call(f"{DAY}T08:00"), big_call(f"{DAY}T15:00"))
    organization.refreshed_at = f"{DAY}T12:00:00Z"
    assert gaps(meter) == [("web", "-9", "not reported")]
    organization.charge(WEB, "4.5", DAY, **MILLION)
    assert gaps(meter, status=0) == [("web", "-4.5", "not in yet")]
    organization.charge(WEB, "4", DAY, **MILLION)
    assert gaps(meter) == [("web", "-0.5", "rate")]


def test_a_call_across_midnight_excuses_only_itself(meter, books, organization):
    put(books, big_call(f"{DAY}T23:59:59"), big_call("2026-03-22"))
    organization.charge(WEB, "4.5", NEXT_DAY, **MILLION)
    assert [cause for *_, cause in gaps(meter)] == ["other day", "other day", "not reported"]
    assert [cause for *_, cause in gaps(meter, "--until=2026-03-22", status=0)] == ["other day"] * 2


def test_a_batch_that_nobody_fetched(meter, books, organization):
    put(books, big_call(usage=None, free=True, batch_id="msgbatch_1", batch_step="created"))
    organization.charge(WEB, "2.25", NEXT_DAY, **MILLION)
    assert gaps(meter) == [("web", "2.25", "batch")]


def test_charges_that_only_one_side_can_have(meter, books, organization):
    put(books, big_call(secret=OTHER_KEY + "9"))
    organization.charge(WEB, "0.05", DAY, None, "code_execution")
    organization.charge(None, "3", DAY, input=1_000_000)
    unlisted = ("sk-ant-api03-QrS...2349", "-4.5", "unlisted key")
    assert gaps(meter) == [("web", "0.05", "not metered"), (None, "3", "bypassed"), unlisted]


def test_issued_keys_are_compared_with_the_one_sent_upstream(meter, books, organization, upstream):
    put(books, *(big_call(secret=keys.create(books.ledger, name, None)) for name in "ab"))
    organization.charge(WEB, "9", DAY, input=2_000_000, output=200_000, requests=2)
    organization.charge(OTHER, "3", DAY, input=1_000_000)
    assert gaps(meter) == [("(unmatched keys)", "3", "bypassed")]
    assert "set METER_UPSTREAM_KEY" in run(meter, "reconcile", *MARCH, status=3).stderr
    as_admin(meter, upstream.url, METER_UPSTREAM_KEY=KEY)
    assert [(row["key"], row["gap_usd"]) for row in rows(meter, status=3)] == [("web", "0"), ("laptop", "3")]
    assert not any(KEY in str(request) for request in upstream.requests)


def test_the_tolerance_holds_for_each_row_and_for_their_sum(meter, books, organization):
    for day in (DAY, NEXT_DAY):
        put(books, big_call(day))
        organization.charge(WEB, "4.51", day, **MILLION)
    assert "Their sum is past it" in run(meter, "reconcile", *MARCH, status=3).stdout
    assert len(gaps(meter, "--tolerance=0.0099")) == len(gaps(meter, "--tolerance=0.2%")) == 2
    assert gaps(meter, "--tolerance=$0.02", status=0) == gaps(meter, "--tolerance=0.25%", status=0) == []


def test_by_default_it_covers_this_month_so_far(meter, books, organization):
    put(books, big_call(moment := now()), big_call("2026-01-01"))
    organization.charge(WEB, "4.5", str(day_of(moment)), **MILLION)
    assert "0 of 1" in run(meter, "reconcile").stdout


def test_passing_failures_are_retried(meter, organization, upstream, waits):
    busy = Reply.error(429, "rate_limit_error", headers=[("retry-after", "7")])
    cut_short = Reply([b'{"data":', CUT, b"[]}"], content_type="application/json", framing="length")
    failures = [Reply([CUT], framing="raw"), cut_short, Reply.error(529, "overloaded_error"), busy]
    upstream.reply = lambda request: failures.pop() if failures else organization(request)
    assert rows(meter) == []
    assert waits == [7, 1, 2, 4]


@pytest.mark.parametrize(
    ("reply", "said", "tries"),
    [
        (Reply.error(500, "api_error"), "answered 500", 5),
        (Reply.json({"error": {"message": f"bad key {ADMIN_KEY}"}}, 401), "must be an admin key", 1),
        (Reply.json(b"", 302, headers=[("Location", "/elsewhere")]), "a redirect", 1),
        (Reply.json(b"<html>"), "cannot read the reply", 1),
        (Reply.json({"data": [], "has_more": True}), "names no new page", 1),
        (Reply.json({"data": [], "has_more": True, "last_id": "same"}), "names no new page", 2),
    ],
)
def test_a_failure_is_one_line_and_no_verdict(books, meter, organization, upstream, waits, reply, said, tries):
    upstream.reply = reply
    result = run(meter, "reconcile", status=1)
    assert said in result.stderr and result.stderr.count("\n") == 1 and ADMIN_KEY not in result.stderr
    assert (result.stdout, len(upstream.requests)) == ("", tries)


@pytest.mark.parametrize(
    "option", ["--tolerance=-1", "--tolerance=nan", "--since=8000-01-01", "--upstream=ftp://127.0.0.1"]
)
def test_bad_options_are_named_before_anything_is_sent(meter, organization, upstream, option):
    assert option[2:].partition("=")[0] in run(meter, "reconcile", option, status=2).stderr
    assert not upstream.requests


def test_the_admin_key_is_required(meter):
    assert "set ANTHROPIC_ADMIN_KEY" in run(meter, "reconcile", status=1).stderr


def test_tls_is_verified_and_the_proxy_never_sees_the_key(meter, upstream, tmp_path, waits):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("localhost").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    secure = Upstream(context)
    try:
        secure.reply = Organization()
        as_admin(meter, secure.url)
        assert "certificate verify failed" in run(meter, "reconcile", status=1).stderr
        assert not (secure.requests or waits)
        as_admin(meter, secure.url, SSL_CERT_FILE=tmp_path / "ca.pem")
        assert rows(meter) == []
        upstream.reply = Reply.json(b"", 403)
        as_admin(meter, secure.url, HTTPS_PROXY=upstream.url)
        assert "403" in run(meter, "reconcile", status=1).stderr
        assert {(asked.method, asked.header("x-api-key")) for asked in upstream.requests} == {("CONNECT", None)}
    finally:
        secure.close()
