import csv
import json
import math
import random
import re
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meter.billing import statements
from meter.billing.customers import set_markup
from meter.ledger.books import Books
from meter.ledger.prune import prune
from meter.ledger.report import report
from meter.ledger.reprice import reprice
from meter.ledger.selection import Selection
from meter.ledger.times import day_of, now
from meter.pricing.table import PriceTable
from meter.wire.usage import Usage
from tests.support.calls import at, closed_call, put
from tests.support.commands import run

MODEL = "claude-3-7-sonnet-20250219"  # Its rates are the same on any day, and for any size of prompt.
FORMATS = ("table", "csv", "json", "html")
ESTIMATE = Usage({"input_tokens": 1_000_000, "output_tokens": 1}, estimated_output=20_000)


def call(when="2026-03-10", tokens=1_000_000, customer="acme", reported=None, **fields):
    """By default it costs $3."""
    counts = {"input_tokens": tokens, "output_tokens": 0, **(reported or {})}
    return closed_call(when, reported=counts, customer=customer, **{"model": MODEL, **fields})


def shown(meter, *options, month="2026-03", status=0):
    return run(meter, "statement", "--customer=acme", f"--month={month}", *options, status=status)


def draft(books, month):
    return statements.statement_for(books.ledger, "acme", at(f"2026-{month:02}-01"))


def close(books, month):
    return statements.close(books.ledger, "acme", at(f"2026-{month:02}-01"))


def adjustments(statement):
    lines = (line for line in statement.lines if line.section == "adjustment")
    return [(line.month, line.quantity, line.rate_usd, line.amount_usd) for line in lines]


def correct_price(books, tmp_path, rate, model=MODEL):
    (tmp_path / "prices.toml").write_text(f'[[price]]\nmodels = ["{model}"]\ninput = {rate}\noutput = 15\n')
    reprice(books.ledger, PriceTable(tmp_path / "prices.toml"), Selection(), True, lambda calls: None)


def test_lines_by_model_kind_and_rate_after_markup(database, meter, books):
    set_markup(books.ledger, "acme", "12.5")
    searches = {"output_tokens": 10_000, "server_tool_use": {"web_search_requests": 8}}
    put(books, call("2026-03-01"), call("2026-03-31T23:59:59.999999", reported=searches, key="b" * 16))
    put(books, call(reported={"service_tier": "batch"}), call(usage=ESTIMATE), unknown := call(usage=None))
    put(books, call("2026-04-01"), call("2026-02-28T23:59:59"), call(customer="other"))
    found = json.loads(shown(meter, "--format=json").stdout)
    fields = ("section", "kind", "quantity", "rate_usd", "amount_usd")
    assert [tuple(line[name] for name in fields) for line in found["lines"]] == [
        ("usage", "input", 1_000_000, "1.6875", "1.69"),
        ("usage", "input", 2_000_000, "3.375", "6.75"),
        ("usage", "output", 10_000, "16.875", "0.17"),
        ("usage", "web_search", 8, "0.01125", "0.09"),
        ("estimated", "input", 1_000_000, "3.375", "3.37"),
        ("estimated", "output", 20_000, "16.875", "0.34"),
    ]
    assert (found["total_usd"], found["closed_at"], found["estimated"]) == ("12.41", None, 1)
    assert [listed["id"] for listed in found["unknown_calls"]] == [unknown.id]
    rows = list(csv.DictReader(shown(meter, "--format=csv").stdout.splitlines()))
    assert sum(Decimal(row["amount_usd"]) for row in rows[:-1]) == Decimal("12.41")
    assert (rows[-1]["call_id"], rows[-1]["amount_usd"]) == (unknown.id, "")
    for format in ("table", "html"):
        text = shown(meter, f"--format={format}").stdout
        assert all(part in text for part in ("$12.41", "$0.01125", "2,000,000", "Estimated usage", unknown.id))


def test_a_markup_cannot_be_told_from_a_dearer_model(new_meter, meter, books, tmp_path, monkeypatch):
    monkeypatch.setattr(statements, "now", lambda: at("2026-06-01"))
    marked_up, dearer = meter, new_meter()
    set_markup(books.ledger, "acme", "50")
    run(dearer, "customers", "list")
    other_books = Books(dearer.data_dir)
    for month, late in (("2026-03", "2026-03-05"), ("2026-04", "2026-03-06")):
        for each in (books, other_books):
            put(each, call(late), call(f"{month}-10"))
        correct_price(other_books, tmp_path, "4.5")
        for options in ([], ["--close"]):
            for format in FORMATS:
                one, other = (shown(m, *options, f"--format={format}", month=month) for m in (marked_up, dearer))
                assert (one.stdout, one.stderr) == (other.stdout, other.stderr) and "4.5" in one.stdout
    other_books.ledger.close()


@given(*[st.lists(st.fractions(-1000, 1000, max_denominator=1000), max_size=12)] * 2)
def test_rounded_lines_add_up_to_the_rounded_total(first, later):
    billed = statements.round_to_cents(first, Fraction(), 0)
    adjusted = statements.round_to_cents(later, sum(first), sum(billed))
    assert abs(sum(billed) - sum(first)) <= Fraction(1, 2)
    assert abs(sum(billed + adjusted) - sum(first + later)) <= Fraction(1, 2)
    assert all(abs(cents - exact) < 1 for cents, exact in zip(billed + adjusted, first + later, strict=True))


def test_a_closed_statement_never_changes_and_later_charges_follow_at_its_markup(database, meter, books, tmp_path):
    set_markup(books.ledger, "acme", "20")
    put(books, call(), call("2026-04-02"))
    frozen = shown(meter, "--close", "--format=json").stdout
    set_markup(books.ledger, "acme", "50")
    assert adjustments(draft(books, 4)) == []
    put(books, call(tokens=500_000))
    assert adjustments(april := close(books, 4)) == [("2026-03", 500_000, "3.6", "1.80")]
    assert april.total_usd == "6.30"
    correct_price(books, tmp_path, 2)
    assert adjustments(draft(books, 5)) == [
        ("2026-03", 1_500_000, "2.4", "3.60"),
        ("2026-03", -1_500_000, "3.6", "-5.40"),
        ("2026-04", 1_000_000, "3", "3.00"),
        ("2026-04", -1_000_000, "4.5", "-4.50"),
    ]
    assert "-$3.30" in shown(meter, "--close", month="2026-05").stdout
    assert ",-1500000,3.6,-5.40," in shown(meter, "--format=csv", month="2026-05").stdout
    assert draft(books, 6).lines == []
    assert shown(meter, "--format=json").stdout == shown(meter, "--close", "--format=json").stdout == frozen


def test_an_adjustment_is_billed_once_when_months_are_skipped_or_out_of_order(books):
    put(books, call())
    close(books, 3)
    put(books, call())
    assert adjustments(close(books, 2)) == []
    assert adjustments(close(books, 6)) == [("2026-03", 1_000_000, "3", "3.00")]
    assert adjustments(close(books, 4)) == adjustments(close(books, 7)) == []


def test_fractions_of_a_cent_wait_until_they_make_one(books):
    put(books, call(tokens=1_000))
    assert close(books, 3).total_usd == "0.00"
    put(books, call(tokens=500))
    assert close(books, 4).lines == []
    put(books, call(tokens=500))
    assert adjustments(close(books, 5)) == [("2026-03", 1_000, "3", "0.01")]
    assert draft(books, 6).lines == []


@pytest.mark.parametrize("months", [(4, 4), (4, 5)])
def test_two_closings_at_once_bill_an_adjustment_once(database, books, monkeypatch, months):
    put(books, call())
    close(books, 3)
    put(books, call())
    writing, both_drawn_up, waited = books.ledger.writing, threading.Barrier(2), set()

    def writing_together():
        if threading.get_ident() not in waited:
            waited.add(threading.get_ident())
            both_drawn_up.wait(30)
        return writing()

    monkeypatch.setattr(books.ledger, "writing", writing_together)
    with ThreadPoolExecutor(2) as threads:
        returned = list(threads.map(lambda month: close(books, month), months))
    assert returned == [draft(books, month) for month in months]
    assert sum(Decimal(draft(books, month).total_usd) for month in set(months)) == 3


@pytest.mark.parametrize("seed", range(4))
def test_whatever_happens_each_month_is_invoiced_its_exact_sum_rounded_once(books, tmp_path, seed):
    chance, markups = random.Random(seed), {}
    for month in chance.sample(range(1, 9), 6):
        for _ in range(20):
            counts = {"output_tokens": chance.randrange(3000), "cache_read_input_tokens": chance.randrange(9999)}
            put(books, call(f"2026-{chance.randint(1, 8):02}-15", chance.randrange(9999), reported=counts))
        if chance.random() < 0.5:
            correct_price(books, tmp_path, chance.randint(1, 999) / 100)
        markups[month] = set_markup(books.ledger, "acme", f"{chance.uniform(-50, 90):.4f}")
        close(books, month)
    close(books, 12)
    invoiced = Counter()
    for month in (*markups, 12):
        for line in draft(books, month).lines:
            invoiced[line.month] += Fraction(line.amount_usd) * 100
    costs = {row["month"]: row["cost_usd"] for row in report(books.ledger, Selection(since=0), ["month"]).rows}
    for month, markup in markups.items():
        exact = Fraction(costs[f"2026-{month:02}"]) * (100 + Fraction(markup))
        assert invoiced[f"2026-{month:02}"] == math.floor(exact + Fraction(1, 2))


def test_closing_waits_for_the_month_to_end_and_for_every_rate(meter, books, tmp_path):
    put(books, call(model="claude-new-1"), call(model="claude-new-2", customer="other"))
    assert "has not ended" in shown(meter, "--close", month=f"{day_of(now() + 10**9):%Y-%m}", status=1).stderr
    assert "lack a rate" in shown(meter, "--close", status=1).stderr
    assert "no rate yet, which are not in the total: 1" in shown(meter, "--format=csv").stderr
    correct_price(books, tmp_path, 7, "claude-new-1")
    assert close(books, 3).total_usd == "7.00"


def test_a_call_that_was_pruned_without_a_rate_does_not_keep_its_month_open(books):
    put(books, call(model="claude-new-1"))
    prune(books.ledger, at("2026-04-01"))
    assert close(books, 3).unpriced == 1


def test_a_batch_still_outstanding_is_named(books):
    put(books, call(usage=None, free=True, batch_id="msgbatch_1", batch_step="created"))
    assert (draft(books, 3).outstanding_batches, draft(books, 4).outstanding_batches) == (1, 0)


def test_pruning_keeps_the_charges_and_says_which_calls_it_cannot_list(meter, books, monkeypatch):
    put(books, call(), *(call(f"2026-03-{day}", usage=None) for day in (10, 20, 21)))
    with monkeypatch.context() as patched:
        patched.setattr(statements, "MAX_UNKNOWN_LISTED", 2)
        assert "not billed: 3.\nOnly 2 of those are listed." in shown(meter).stdout
    prune(books.ledger, at("2026-03-21"))
    assert "Only 1 of those are listed; records of single calls before 2026-03-21 were pruned" in shown(meter).stdout
    assert close(books, 3).total_usd == "3.00"


def test_callers_text_stays_text(meter, books):
    name = "=<b>Ünï & co</b>"
    put(books, call(customer=name, usage=None, model="@<i>\x1b[31m"))
    table, as_csv, _, html = (shown(meter, f"--customer={name}", f"--format={format}").stdout for format in FORMATS)
    assert "\x1b" not in table and name in table
    [row] = csv.DictReader(as_csv.splitlines())
    assert (row["customer"], row["model"][:2]) == (f"'{name}", "'@")
    assert "=&lt;b&gt;Ünï &amp; co" in html and not re.search("<[bi]>", html)


@pytest.mark.parametrize(
    ("option", "status", "said"),
    [
        ("--month=2026-13", 2, "YYYY-MM"),
        ("--month=2026-03-15", 2, "YYYY-MM"),
        ("--customer=acne", 1, "no customer is named 'acne'"),
        ("--customer=", 2, "customer"),
    ],
)
def test_a_mistake_closes_nothing(meter, books, option, status, said):
    put(books, call())
    assert said in shown(meter, "--close", option, status=status).stderr
    assert draft(books, 3).closed_at is None
