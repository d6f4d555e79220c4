"""Issued keys, what tenants may reach, budgets and batches."""

import gzip
import json
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import anthropic
import pytest

from meter.billing import budgets, customers, keys
from meter.ledger.times import DAY, now
from meter.tap.refusal import Refusal
from meter.tap.screening import screen
from tests.support import eventually
from tests.support.calls import closed_call, put
from tests.support.meter import KEY, ask
from tests.support.upstream import CUT, ENDING, MODEL, STOP, Reply, answer, message, start, totals

REAL = "sk-ant-the-real-one"
BATCH = "/v1/messages/batches/msgbatch_1"
NEW_BATCH = json.dumps({"requests": [{"custom_id": id, "params": json.loads(ask())} for id in "abc"]}).encode()


@pytest.fixture
def issue(books):
    return lambda name, customer=None: keys.create(books.ledger, name, customer)


def serve_tenants(meter, upstream, *options):
    return meter.serve(upstream.url, *options, METER_UPSTREAM_KEY=REAL)


def status_of(response):
    response.read()
    return response.status


def batch_api(state="ended"):
    results = [{"type": "succeeded", "message": message(output_tokens=500)}] * 2 + [{"type": "errored"}]
    lines = [
        json.dumps({"custom_id": id, "result": result}).encode() + b"\n"
        for id, result in zip("abc", results, strict=True)
    ]

    def reply(request):
        if request.target.endswith("/results"):
            return Reply([lines[0], CUT] if request.header("x-partly") else lines, content_type="application/binary")
        url = f"http://127.0.0.1:9{BATCH}/results" if state == "ended" else None
        batch = {"id": "msgbatch_1", "type": "message_batch", "processing_status": state, "results_url": url}
        return Reply.json(batch, gzip="gzip" in (request.header("accept-encoding") or ""))

    return reply


def test_naming_a_callers_own_key(tap, database):
    tap.post(headers={"x-meter-customer": "by-header"}).read()
    fingerprint = tap.call()["key"]
    assert fingerprint in tap.run("keys", "name", "-", "search", "--customer=acme", input=f"{KEY}\r\n").stdout
    time.sleep(2)
    tap.post(key="decoy", headers={"x-meter-customer": "by-header", "Authorization": f"bearer {KEY}"}).read()
    assert [(call["key"], call["customer"]) for call in tap.calls(2)] == [("search", "by-header"), ("search", "acme")]
    assert "already named" in tap.run("keys", "name", "f" * 16, "search", check=False).stderr
    assert KEY not in tap.run("keys", "name", KEY, "oops", check=False).stderr


def test_issued_keys_come_and_go_without_a_restart(meter, upstream, database):
    tap = serve_tenants(meter, upstream)
    key = tap.run("keys", "create", "web", "--customer=acme").stdout.removesuffix("\n")
    account = {"anthropic-organization-id": "org", "anthropic-workspace-id": "space"}
    upstream.reply = Reply(answer(), headers=list(account.items()))
    time.sleep(2)
    response = tap.post(key="other", headers={"Authorization": f"Bearer {key}", **account})
    assert status_of(response) == 200 and not account.keys() & dict(response.getheaders())
    assert [pair for pair in upstream.requests[0].headers if not pair[0].startswith(("Host", "Content"))] == [
        ("x-api-key", REAL)
    ]
    tap.run("keys", "revoke", "web")
    time.sleep(2)
    assert [status_of(tap.post(key=bad)) for bad in (key, KEY, None)] == [401] * 3
    assert (tap.call()["key"], len(upstream.requests)) == ("web", 1)
    stored = b"".join(path.read_bytes() for path in tap.data_dir.rglob("*") if path.is_file())
    assert key.encode() not in stored and REAL.encode() not in stored


def test_tenants_reach_only_their_endpoints_however_a_path_is_spelt(meter, upstream, issue):
    key = issue("web")
    tap = serve_tenants(meter, upstream)
    closed = ["/v1/files", "/v1/messages/batches", "/v1/messages/batches/", "/v1/models/../files", "/v1/models/.."]
    closed += ["/v1/models/%2e%2e%2ffiles", "//v1/files", "/v1/models/x;/../../files", "/v1/organizations/api_keys"]
    assert {status_of(tap.get(path, key)) for path in closed} == {403}
    assert {status_of(tap.post(path=path, key=key)) for path in ("/v1/sessions", "/v1/messages/../files")} == {403}
    assert status_of(tap.get(BATCH, key)) == 404 and not upstream.requests
    assert {status_of(tap.get(path, key)) for path in ("/v1/models?limit=9", f"/v1/models/{MODEL}")} == {200}
    assert status_of(tap.post(path="/v1/messages/count_tokens", key=key)) == 200
    hidden = gzip.compress(ask(billing_policy={"bill_to": "user_profile"}))
    assert [
        status_of(tap.post(hidden, key=key, headers={"Content-Encoding": coding})) for coding in ("gzip", "br")
    ] == [403, 400]


def saying(*content):
    return ask(messages=[{"role": "user", "content": list(content)}])


A_FILE = {"type": "document", "source": {"type": "file", "file_id": "file_1"}}


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (saying(A_FILE), 403),
        (saying(A_FILE).replace(b"file_id", b"file\\u005Fid"), 403),
        (saying({"type": "tool_result", "content": [A_FILE]}), 403),
        (saying({"type": "container_upload", "file_id": "file_1"}), 403),
        (saying({"type": "file", "file": {"file_id": "file_1"}}), 403),
        (ask(billing_policy={"bill_to": "user_profile"}), 403),
        (ask(container={"skills": [{"type": "custom", "skill_id": "skill_1"}]}), 403),
        (ask(thread={"type": "continue", "previous_message_id": "msg_1"}), 403),
        (ask(container="theirs")[:-1] + b', "container": null}', 400),
        (b'{"container":' + b"[" * 100_000, 400),
    ],
    ids=range(10),
)
def test_requests_that_point_at_the_account_are_refused(body, status):
    with pytest.raises(Refusal) as refused:
        screen(body, batch=False)
    assert refused.value.status == status
    with pytest.raises(Refusal):
        screen(b'{"requests":[{"custom_id":"a","params":{}},{"custom_id":"b","params":%b}]}' % body, batch=True)


def test_a_request_in_another_encoding_is_refused():
    with pytest.raises(Refusal, match="UTF-8"):
        screen(saying(A_FILE).decode().encode("utf-16-le"), batch=False)


def test_a_callers_own_words_are_not_taken_for_references():
    tool = {"name": "f", "input_schema": {"properties": {"file_id": {"type": "string"}}}}
    use = {"type": "tool_use", "input": {"file_id": "mine", "container": "mine"}}
    body = ask(tools=[tool], messages=[{"role": "assistant", "content": [use, {"type": "text", "text": '"file_id"'}]}])
    assert screen(body, batch=False) == set()


def test_a_container_is_its_makers(meter, upstream, issue, database):
    mine, theirs = issue("mine"), issue("theirs")
    tap = serve_tenants(meter, upstream)
    upstream.reply = Reply.json({**message(), "container": {"id": "container_1"}})
    tap.post(key=mine).read()
    assert status_of(tap.post(ask(container="container_1"), key=mine)) == 200
    assert status_of(tap.post(ask(container={"id": "container_1"}), key=theirs)) == 403


def test_a_tenant_that_hangs_up_pays_in_full(meter, upstream, issue):
    key, left = issue("web"), threading.Event()
    tap, upstream.reply = serve_tenants(meter, upstream), Reply([start(), left, 0.2, ENDING])
    tap.post(key=key).close()
    left.set()
    assert (tap.call()["outcome"], tap.call()["cost_usd"]) == ("disconnected", "0.0105")


def test_a_rush_overshoots_by_at_most_one_call_across_machines(meter, new_meter, books, upstream, issue, database):
    key, release = issue("web", "acme"), threading.Event()
    budgets.set_budget(books.ledger, "customer", "acme", "month", "1")
    other = new_meter(database or f"sqlite:///{books.folder.sqlite}")
    taps = [serve_tenants(machine, upstream, "--workers=2") for machine in (meter, other)]
    upstream.reply = Reply([start(), release, totals(output_tokens=33_200), STOP])
    with ThreadPoolExecutor(10) as pool:
        responses = list(pool.map(lambda number: taps[number % 2].post(ask(max_tokens=33_200), key=key), range(10)))
    assert Counter((response.status, response.getheader("retry-after")) for response in responses) == {
        (200, None): 2,
        (429, "2"): 8,
    }
    release.set()
    meter.calls(10)
    [budget] = meter.json("budgets", "list")
    assert (budget["spent_usd"], budget["held_usd"]) == ("1.002", "0")
    client = anthropic.Anthropic(base_url=meter.url, api_key=key)
    with pytest.raises(anthropic.APIStatusError, match="billing_error") as spent:
        client.messages.create(model=MODEL, max_tokens=1, messages=[])
    assert spent.value.status_code == 402
    meter.calls(11)


def test_a_key_with_little_left_works_call_after_call(meter, books, upstream, issue, database):
    key, free = issue("web"), issue("free")
    budgets.set_budget(books.ledger, "key", "web", "total", "0.03")
    tap = serve_tenants(meter, upstream)
    unpriced = tap.post(ask("claude-new-1"), key=key)
    assert unpriced.status == 403 and b"has no price" in unpriced.read()
    assert status_of(tap.post(ask("claude-new-1"), key=free)) == 200
    assert [status_of(tap.post(ask(max_tokens=128_000), key=key)) for _ in range(4)] == [200, 200, 200, 402]
    assert status_of(tap.post(path="/v1/messages/count_tokens", key=key)) == 200
    tap.run("budgets", "remove", "--key=web")
    eventually(lambda: status_of(tap.post(key=key)) == 200)


def test_a_reply_with_no_price_stops_its_budget_until_it_is_repriced(meter, books, upstream, issue, database, tmp_path):
    key, free = issue("web"), issue("free")
    budgets.set_budget(books.ledger, "key", "web", "total", "1")
    tap, upstream.reply = serve_tenants(meter, upstream), Reply(answer(service_tier="priority"))
    assert status_of(tap.post(key=key)) == 200 and tap.call()["cost_usd"] is None
    refused = tap.post(key=key)
    assert refused.status == 403 and b"repriced" in refused.read() and status_of(tap.post(key=free)) == 200
    (prices := tmp_path / "own.toml").write_text('[[price]]\nmodels = ["*"]\npriority = 1\n')
    tap.run("reprice", "--yes", f"--prices={prices}")
    assert status_of(tap.post(key=key)) == 200


def test_a_hold_covers_the_fallbacks(meter, books, upstream, issue):
    key, release = issue("web"), threading.Event()
    budgets.set_budget(books.ledger, "key", "web", "total", "1")
    tap, upstream.reply = serve_tenants(meter, upstream), Reply([start(), release, ENDING])
    body = ask(max_tokens=1, fallbacks=[{"model": "claude-opus-4-8", "max_tokens": 64_000}])
    responses = [tap.post(body, key=key) for _ in range(2)]
    assert [response.status for response in responses] == [200, 429]


def test_deleting_a_batch_frees_its_hold(meter, books, upstream, database):
    keys.name_by_secret(books.ledger, KEY.encode(), "own", None)
    budgets.set_budget(books.ledger, "key", "own", "total", "1")
    tap, upstream.reply = meter.serve(upstream.url), batch_api()
    tap.post(NEW_BATCH, "/v1/messages/batches").read()
    assert tap.call() and budgets.list_budgets(books.ledger)[0]["held_usd"] != "0"
    assert status_of(tap.get(BATCH, method="DELETE")) == 200
    assert tap.calls(2) and budgets.list_budgets(books.ledger)[0]["held_usd"] == "0"


def test_budgets_count_what_the_customer_pays_in_their_period(books, database):
    customers.set_markup(books.ledger, "acme", "100%")
    put(books, closed_call(customer="acme"), closed_call(now() - 40 * DAY, customer="acme"), closed_call())
    for per in budgets.PERIODS:
        budgets.set_budget(books.ledger, "customer", "acme", per, "$1")
    budgets.set_budget(books.ledger, "key", "a" * 16, "day", "1")
    assert [row["spent_usd"] for row in budgets.list_budgets(books.ledger)] == ["0.021", "0.021", "0.042", "0.0315"]


def test_a_hold_expires(books, database):
    budgets.set_budget(books.ledger, "key", "a" * 16, "total", "1")
    assert budgets.admit(books.ledger, closed_call(), 10**12) is None
    assert not budgets.admit(books.ledger, closed_call(), 1).is_spent
    assert budgets.admit(books.ledger, closed_call(now() + budgets.HOLD_LIFETIME), 1) is None


def test_each_result_is_charged_once_to_the_key_that_made_the_batch(tap, upstream, database):
    upstream.reply = batch_api()
    tap.post(NEW_BATCH, "/v1/messages/batches", headers={"x-meter-customer": "acme"}).read()
    tap.get(f"{BATCH}/results", "another-key", headers={"x-partly": "1"}).read1()
    tap.calls(3)
    assert "1 batches outstanding" in tap.run("report").stdout
    for _ in range(2):
        client = anthropic.Anthropic(base_url=tap.url, api_key="another-key", max_retries=0)
        assert [result.custom_id for result in client.messages.batches.results("msgbatch_1")] == list("abc")
        tap.stop()
        tap.serve(upstream.url)
    maker, fetcher = tap.json("report", "--by=customer")
    assert (maker["customer"], maker["cost_usd"], maker["outstanding_batches"]) == ("acme", "0.0105", 0)
    assert (maker["requests"], fetcher["requests"], fetcher["cost_usd"]) == (3, 5, "0")


def test_a_batch_made_elsewhere_is_charged_to_the_key_that_fetches_it(tap, upstream):
    upstream.reply = batch_api()
    behind = {"Host": "meter.example", "X-Forwarded-Proto": "https"}
    assert json.load(tap.get(BATCH, headers=behind))["results_url"] == f"https://meter.example{BATCH}/results"
    tap.get(f"{BATCH}/results").read()
    assert sorted(call["cost_usd"] for call in tap.calls(4) if call["key"]) == ["0", "0", "0.00525", "0.00525"]


def test_a_tenants_batch_holds_money_until_meter_collects_it(meter, books, upstream, issue, database):
    mine, theirs = issue("mine"), issue("theirs")
    budgets.set_budget(books.ledger, "key", "mine", "total", "0.02")
    tap, upstream.reply = serve_tenants(meter, upstream, "--collect-interval=0.3"), batch_api("in_progress")
    assert status_of(tap.post(NEW_BATCH, "/v1/messages/batches", mine)) == 200
    assert [status_of(tap.get(BATCH, key)) for key in (mine, theirs)] == [200, 404]
    assert (status_of(tap.post(key=mine)), status_of(tap.get(BATCH, mine, "DELETE"))) == (429, 409)
    upstream.reply = batch_api()
    eventually(lambda: budgets.list_budgets(books.ledger)[0]["held_usd"] == "0")
    assert budgets.list_budgets(books.ledger)[0]["spent_usd"] == "0.0105"
    assert status_of(tap.get(BATCH, mine, "DELETE")) == 200
    assert {request.header("x-api-key") for request in upstream.requests} == {REAL}
