"""From traffic to invoices that match Anthropic's bill, as docs/billing.md tells it."""

import csv
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from decimal import ROUND_HALF_UP, Decimal

import anthropic
import pytest

from meter.billing import statements
from meter.ledger.times import DAY, SECOND, day_of, now, start_of_month
from tests.support import eventually, outside_data
from tests.support.admin_api import Organization, as_admin
from tests.support.commands import run
from tests.support.meter import KEY
from tests.support.upstream import MODEL, Reply, block, delta, event, message, start, totals

NEW_MODEL, HAIKU = "claude-new-1", "claude-haiku-4-5-20251001"
# Anthropic's side of the story: dollars for a million tokens in and out.
RATES = {MODEL: (3, 15), NEW_MODEL: (10, 40), HAIKU: (1, 5)}
HELLO = {"max_tokens": 20_000, "messages": [{"role": "user", "content": "Hi"}]}
COUNTS = {"input_tokens": 1_000, "output_tokens": 19_800}
"""On `MODEL`, a call costs $0.30."""


class Anthropic:
    """Answers calls and batches, and charges the organization for each."""

    def __init__(self, results):
        self.organization = Organization()
        self.key_id = self.organization.add_key("production", KEY)
        self.may_answer = threading.Event()
        self.answered = 0
        self._results = results

    def __call__(self, request):
        if request.target.startswith("/v1/organizations/"):
            return self.organization(request)
        if KEY not in (request.header("x-api-key"), (request.header("authorization") or "").removeprefix("Bearer ")):
            return Reply.error(401, "authentication_error")
        if request.target.endswith("/results"):
            return Reply([self._results], content_type="application/x-jsonl")
        if "/batches" in request.target:
            return self._batch(created=request.method == "POST")
        model = json.loads(request.body)["model"]
        self.answered += 1
        self._charge(model, COUNTS)
        ending = event("content_block_stop", index=0) + totals(**COUNTS) + event("message_stop")
        return Reply([start(model), block(), delta("Hello"), self.may_answer, ending])

    def _batch(self, created):
        for line in self._results.splitlines() if created else ():
            result = json.loads(line)["result"]["message"]
            self._charge(result["model"], result["usage"], Decimal("0.5"))
        url = "http://127.0.0.1:9/v1/messages/batches/msgbatch_1/results"
        return Reply.json(
            {"id": "msgbatch_1", "type": "message_batch", "processing_status": "ended", "results_url": url}
        )

    def _charge(self, model, usage, factor=Decimal(1)):
        (rate_in, rate_out), tokens_in, tokens_out = RATES[model], usage["input_tokens"], usage["output_tokens"]
        usd = (tokens_in * rate_in + tokens_out * rate_out) * factor / 10**6
        self.organization.charge(self.key_id, usd, model=model, input=tokens_in, output=tokens_out)


@pytest.fixture(params=["scripted", "recorded"])
def results(request):
    """The results of a batch, as JSON lines."""
    if request.param == "recorded":
        return outside_data("recordings/ruby_llm-json-b8fae75fc6.body").read_bytes()
    answer = message(HAIKU, input_tokens=150_000, output_tokens=4_321, service_tier="batch")
    lines = ({"custom_id": id, "result": {"type": "succeeded", "message": answer}} for id in "01")
    return "\n".join(map(json.dumps, lines)).encode()


def ask(client, model=MODEL):
    """The status of a streamed call."""
    try:
        with client.messages.stream(model=model, **HELLO) as stream:
            assert stream.get_final_text() == "Hello"
    except anthropic.APIStatusError as error:
        return error.status_code
    return 200


def test_the_whole_story(database, meter, upstream, results, tmp_path, monkeypatch):
    def cli(*arguments, status=0):
        return run(meter, *arguments, status=status)

    def listed(*arguments, status=0):
        return json.loads(cli(*arguments, "--format=json", status=status).stdout)

    # The story takes place within one UTC day.
    if (left := (DAY - now() % DAY) / SECOND) < 120:
        time.sleep(left)
    month, next_month = (f"{day_of(start_of_month(now(), months_on=on)):%Y-%m}" for on in (0, 1))
    upstream.reply = api = Anthropic(results)

    # Two customers, each with an issued key. One has a dollar of credit.
    markups = {"acme": 20, "birch": 50}
    secrets = [cli("keys", "create", f"{name}-prod", "--customer", name).stdout.strip() for name in markups]
    for name, markup in markups.items():
        cli("customers", "set", name, "--markup", markup)
    cli("budgets", "set", "--customer=birch", "--usd=1", "--per=total")
    meter.serve(upstream.url, METER_UPSTREAM_KEY=KEY)
    acme, birch, stranger = (
        anthropic.Anthropic(base_url=meter.url, api_key=secret, max_retries=0) for secret in (*secrets, KEY)
    )
    assert ask(stranger) == 401

    # A rush. Birch pays $0.45 a call, so the third takes it past its credit, and no fourth starts.
    with ThreadPoolExecutor(12) as threads:
        rush = [threads.submit(ask, birch) for _ in range(12)]
        try:
            eventually(lambda: sum(call.done() for call in rush) + api.answered == 12, 60)
        finally:
            api.may_answer.set()
    assert {call.result() for call in rush} == {200, 429}
    eventually(lambda: ask(birch) == 402)
    assert (api.answered, listed("budgets", "list")[0]["spent_usd"]) == (3, "1.35")
    assert ask(acme) == 200

    # A batch is charged once, however often it is fetched, and only its maker can fetch it.
    batch = acme.messages.batches.create(
        requests=[{"custom_id": id, "params": {"model": HAIKU, **HELLO}} for id in "01"]
    )
    for _ in range(2):
        assert [entry.custom_id for entry in acme.messages.batches.results(batch.id)] == ["0", "1"]
    with pytest.raises(anthropic.NotFoundError):
        birch.messages.batches.retrieve(batch.id)

    # A model with no price: a budgeted customer is refused, and another's month cannot close until it has one.
    assert (ask(birch, NEW_MODEL), ask(acme, NEW_MODEL)) == (403, 200)
    for client in (acme, birch, stranger):
        client.close()
    meter.stop()
    closing = ("statement", "--month", month, "--close", "--customer")
    assert "has not ended" in cli(*closing, "acme", status=1).stderr
    monkeypatch.setattr(statements, "now", lambda: now() + 31 * DAY)
    assert "lack a rate" in cli(*closing, "acme", status=1).stderr

    def set_price(output):
        prices = tmp_path / "prices.toml"
        prices.write_text(f'[[price]]\nmodels = ["{NEW_MODEL}"]\ninput = 10\noutput = {output}\n')
        assert listed("reprice", "--prices", prices) == listed("reprice", "--prices", prices, "--yes") != []

    def owed(customer):
        exported = csv.DictReader(cli("export", "--lines", "--customer", customer).stdout.splitlines())
        cost = sum(Decimal(line["cost_usd"]) for line in exported)
        assert cost == Decimal(listed("report", "--by=customer", "--customer", customer)[0]["cost_usd"])
        return (cost * (100 + markups[customer]) / 100).quantize(Decimal("0.01"), ROUND_HALF_UP)

    # The price is typed wrongly. The closed statements add up to the ledger.
    set_price(output=30)
    invoiced = {}
    for customer in markups:
        statement = listed(*closing, customer)
        invoiced[customer] = Decimal(statement["total_usd"])
        assert invoiced[customer] == sum(Decimal(line["amount_usd"]) for line in statement["lines"]) == owed(customer)
    assert invoiced["birch"] == Decimal("1.35")

    # Reconciliation finds the wrong price; the correction goes on the next statement.
    as_admin(meter, upstream.url, METER_UPSTREAM_KEY=KEY)

    def gaps(status):
        rows = listed("reconcile", "--tolerance=0", status=status)
        assert {(row["model"], row["key"]) for row in rows} == {(model, "production") for model in RATES}
        return [(row["model"], row["gap_usd"], row["cause"]) for row in rows if row["status"] != "ok"]

    assert gaps(status=3) == [(NEW_MODEL, "0.198", "rate")]
    set_price(output=40)
    assert gaps(status=0) == []
    following = listed("statement", "--customer=acme", "--month", next_month)
    assert {(line["section"], line["month"]) for line in following["lines"]} == {("adjustment", month)}
    assert invoiced["acme"] + Decimal(following["total_usd"]) == owed("acme")

    # Someone uses the real key without meter.
    with anthropic.Anthropic(base_url=upstream.url, api_key=KEY) as direct:
        assert ask(direct) == 200
    assert gaps(status=3) == [(MODEL, "0.3", "bypassed")]
