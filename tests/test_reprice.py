import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

from meter.ledger import listing, schema
from meter.ledger import reprice as repricing
from meter.ledger.check import check
from meter.ledger.journal import Journal
from meter.ledger.prune import prune
from meter.ledger.reprice import reprice
from meter.ledger.rollups import ROLLUPS
from meter.ledger.selection import Selection
from meter.pricing.table import PriceTable
from tests.support.calls import at, closed_call, put
from tests.support.commands import run
from tests.support.upstream import MODEL

pytestmark = pytest.mark.usefixtures("database")

NEW = "claude-new-1"
DAY = "2026-03-10"


@pytest.fixture
def price_file(tmp_path):
    def write(model, input, output, more="", name="own.toml"):
        path = tmp_path / name
        path.write_text(f'{more}\n[[price]]\nmodels = ["{model}"]\ninput = {input}\noutput = {output}\n')
        return path

    return write


def count(books, table):
    with books.ledger.reading() as connection:
        return connection.scalar(sa.select(sa.func.count()).select_from(table))


def costs(meter):
    rows = json.loads(run(meter, "report", "--by=model", "--since=2026-01-01", "--format=json").stdout)
    return {row["model"]: row["cost_usd"] for row in rows}


def test_shows_the_change_and_makes_it_only_with_yes(meter, books, price_file):
    call = closed_call(DAY, NEW)
    put(books, call, closed_call(DAY))
    prices = f"--prices={price_file(NEW, 2, 10)}"

    shown = run(meter, "reprice", prices)
    assert "1 of 2 calls would change" in shown.stdout and "$0.007" in shown.stdout
    assert costs(meter) == {NEW: None, MODEL: "0.0105"}

    made = run(meter, "reprice", prices, "--yes", "--format=json")
    assert json.loads(made.stdout) == [
        {"model": NEW, "calls": 1, "newly_priced": 1, "before_usd": None, "after_usd": "0.007", "change_usd": "0.007"}
    ]
    assert "restart it" in made.stderr
    assert costs(meter) == {NEW: "0.007", MODEL: "0.0105"}
    assert "0 of 2 calls changed" in run(meter, "reprice", prices, "--yes").stdout
    assert not list(check(books.ledger, rebuild=False))


def test_each_earlier_charge_stays_on_record_and_old_rates_leave_the_rollups(meter, books, price_file):
    call = closed_call(DAY, reported={"cache_read_input_tokens": 333})
    put(books, call)
    for rate in (1.2345, 2):
        run(meter, "reprice", "--yes", f"--prices={price_file(MODEL, rate, 10)}")
    found = listing.find(books.ledger, call.id)
    charged = [charge["cost_usd"] for charge in (*found["earlier_charges"], found)]
    assert charged == ["0.0105999", "0.0063344", "0.0070999"]
    assert count(books, schema.line_totals) == 3
    assert not list(check(books.ledger, rebuild=False))


def test_new_wording_of_the_same_rate_is_no_change(meter, books, price_file):
    put(books, closed_call(DAY))
    assert "0 of 1 calls changed" in run(meter, "reprice", "--yes", f"--prices={price_file(MODEL, 3, 15)}").stdout
    assert count(books, schema.earlier_charges) == 0


def test_a_forgotten_price_file_unprices_nothing(meter, books, price_file):
    put(books, closed_call(DAY, NEW), closed_call(DAY, "claude-other-1"))
    run(meter, "reprice", "--yes", f"--prices={price_file(NEW, 2, 10)}")
    notes = run(meter, "reprice", "--yes").stderr
    assert "1 priced calls keep their charge" in notes and "1 calls still have no rate" in notes
    assert costs(meter)[NEW] == "0.007"


def test_a_preview_books_waiting_calls_at_the_servers_prices(meter, books, tmp_path):
    books.folder.bind(books.database, books.ledger.prepare(), None)
    journal = Journal(books.folder.journal)
    journal.note(closed_call())
    journal.close()
    (trial := tmp_path / "trial.toml").write_text('[[price]]\nmodels = ["*"]\nfactor = 0.1\n')
    assert "1 of 1 calls would change" in run(meter, "reprice", f"--prices={trial}").stdout


def test_filters_narrow_it(meter, books, price_file):
    chosen = closed_call(DAY, customer="acme", tags={"team": "a"})
    others = [closed_call(DAY, customer="acme"), closed_call(DAY, tags={"team": "a"})]
    others.append(closed_call("2026-03-09", customer="acme", tags={"team": "a"}))
    put(books, chosen, *others)
    filters = ("--customer=acme", "--tag=team=a", f"--since={DAY}")
    run(meter, "reprice", "--yes", f"--prices={price_file(MODEL, 2, 10)}", *filters)
    assert [listing.find(books.ledger, call.id)["cost_usd"] for call in (chosen, *others)] == ["0.007", *["0.0105"] * 3]


def test_free_and_unknown_calls_stay_so_and_a_new_alias_moves_them(meter, books, price_file):
    failed = {"model": None, "requested_model": "house", "usage": None, "outcome": "error", "ttft_ms": 50}
    free, unknown = closed_call(DAY, **failed, free=True), closed_call(DAY, **failed)
    put(books, free, unknown)
    run(meter, "reprice", "--yes", f"--prices={price_file(NEW, 2, 10, f'aliases.house = {NEW!r}')}")
    assert list(costs(meter)) == [NEW]
    assert [listing.find(books.ledger, call.id)["cost_usd"] for call in (free, unknown)] == ["0", None]
    assert count(books, schema.earlier_charges) == 0
    with books.ledger.reading() as connection:
        for table in (rollup.table for rollup in ROLLUPS if "model" in rollup.dimensions):
            assert "house" not in connection.scalars(sa.select(table.c.model)).all()
    assert not list(check(books.ledger, rebuild=False))


def test_pruned_days_keep_their_charges(meter, books, price_file):
    # The call that made an outstanding batch is the one row that a pruned day keeps.
    put(books, closed_call("2026-03-09", batch_id="b", batch_step="created"), closed_call(DAY))
    prune(books.ledger, at(DAY))
    done = run(meter, "reprice", "--yes", f"--prices={price_file(MODEL, 2, 10)}")
    assert "1 of 1 calls changed" in done.stdout and f"before {DAY} were pruned" in done.stderr
    assert costs(meter) == {MODEL: "0.0175"}


@pytest.mark.parametrize("rival", ["reprice", "prune"])
def test_a_job_that_comes_between_reading_and_writing_wins(meter, books, price_file, monkeypatch, rival):
    put(books, closed_call(DAY, batch_id="b", batch_step="created"), closed_call(DAY))
    table, amending = PriceTable(price_file(MODEL, 2, 10)), repricing.amending

    def overtake(ledger):
        monkeypatch.undo()
        reprice(ledger, table, Selection(), True) if rival == "reprice" else prune(ledger, at("2026-03-11"))
        return amending(ledger)

    monkeypatch.setattr(repricing, "amending", overtake)
    found = reprice(books.ledger, table, Selection(), True)
    assert (found.overtaken, found.by_model) == (2, {})
    assert costs(meter) == {MODEL: "0.014" if rival == "reprice" else "0.021"}


def test_an_interrupted_run_leaves_the_books_whole_and_the_next_finishes(meter, books, price_file, monkeypatch):
    monkeypatch.setattr(listing, "PAGE_ROWS", 10)
    put(books, *(closed_call(DAY) for _ in range(25)))
    table, correct, pages = PriceTable(price_file(MODEL, 2, 10)), repricing.correct_rollups, iter([False, True])

    def fail_on_second_page(*arguments):
        if next(pages):
            raise KeyboardInterrupt
        correct(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(repricing, "correct_rollups", fail_on_second_page)
        reprice(books.ledger, table, Selection(), True)
    assert not list(check(books.ledger, rebuild=False))
    assert reprice(books.ledger, table, Selection(), True).by_model[MODEL].calls == 15
    assert (costs(meter), count(books, schema.earlier_charges)) == ({MODEL: "0.175"}, 25)


def test_two_runs_beside_live_booking_and_a_check(meter, books, price_file, monkeypatch):
    monkeypatch.setattr(listing, "PAGE_ROWS", 20)
    put(books, *(closed_call(at(DAY) + n * 10**9, key=f"{n % 3:016}") for n in range(300)))
    table, done = PriceTable(price_file(MODEL, 2, 10)), threading.Event()

    def book_live():
        booked = 0
        while not done.wait(0.01):
            booked += len(put(books, closed_call(at(DAY) + booked * 10**9, key=f"{booked % 3:016}")))
        return booked

    with ThreadPoolExecutor(4) as pool:
        live = pool.submit(book_live)
        try:
            runs = [pool.submit(reprice, books.ledger, table, Selection(), True) for _ in range(2)]
            while not all(each.done() for each in runs):
                assert not list(check(books.ledger, rebuild=False))
        finally:
            done.set()
    changed = sum(job.result().total.calls for job in runs)
    changed += reprice(books.ledger, table, Selection(), True).by_model[MODEL].calls
    assert changed == count(books, schema.earlier_charges) == 300 + live.result()
    assert not list(check(books.ledger, rebuild=False))
