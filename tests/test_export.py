import csv
import io
import json
import os
import pty
import subprocess
import tracemalloc
from collections import deque
from decimal import Decimal

import pytest

from meter.cli import export as command
from meter.ledger import listing
from meter.ledger.prune import prune
from tests.support.calls import at, closed_call, put
from tests.support.commands import run
from tests.support.meter import COMMAND


def as_csv(meter, *options):
    return list(csv.DictReader(io.StringIO(run(meter, "export", *options).stdout_bytes.decode(), newline="")))


def as_json(meter, *options):
    return list(map(json.loads, run(meter, "export", "--format=jsonl", *options).stdout_bytes.splitlines()))


def test_one_row_more_than_a_page_all_at_the_same_moment(database, meter, books):
    booked = put(books, *(closed_call("2026-03-10") for _ in range(listing.PAGE_ROWS + 1)))
    for rows in (as_csv(meter), as_json(meter)):
        assert sorted(row["id"] for row in rows) == sorted(call.id for call in booked)
        assert (tuple(rows[0]), rows[0]["cost_usd"]) == (listing.CALL_FIELDS, "0.0105")
    assert sum(Decimal(row["cost_usd"]) for row in as_csv(meter, "--lines")) == Decimal("0.0105") * len(booked)


def test_lines_show_what_is_not_known_as_null(meter, books):
    put(
        books, closed_call("2026-03-04", customer="acme", tags={"team": "a"}), closed_call("2026-03-03", "claude-new-1")
    )
    put(books, closed_call("2026-03-02", usage=None), closed_call("2026-03-01", usage=None, free=True))
    lines = as_json(meter, "--lines")
    assert [(line["kind"], line["quantity"], line["rate_usd"], line["cost_usd"]) for line in lines] == [
        ("input", 1000, "3", "0.003"),
        ("output", 500, "15", "0.0075"),
        ("input", 1000, None, None),
        ("output", 500, None, None),
        (None, None, None, None),
    ]
    assert (lines[0]["customer"], lines[0]["tags"], lines[-1]["usage_basis"]) == ("acme", {"team": "a"}, "unknown")
    assert as_json(meter, "--lines", "--customer=acme") == as_json(meter, "--lines", "--since=2026-03-04") == lines[:2]


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "\r=1", '=A1,"x"\n=2'])
def test_callers_text_is_never_a_formula(meter, books, text):
    put(books, closed_call(model=text, customer=text, tags={"-a": text}, stop_reason=text))
    for row in (*as_csv(meter), *as_csv(meter, "--lines")):
        assert row["customer"] == row["model"] == f"'{text}"
        assert not any(cell.startswith(("=", "+", "-", "@", "\t", "\r")) for cell in row.values())
    assert as_json(meter)[0]["customer"] == text


def test_nothing_to_export_and_a_bad_filter(meter):
    assert run(meter, "export").stdout.split() == [",".join(listing.CALL_FIELDS)]
    assert run(meter, "export", "--format=jsonl").stdout == ""
    assert run(meter, "export", "--key=nobody", status=2).stdout == ""


def test_memory_does_not_grow_with_the_ledger(meter, books, monkeypatch):
    monkeypatch.setattr(listing, "PAGE_ROWS", 200)
    monkeypatch.setattr(command, "write", lambda chunks: deque(chunks, 0))
    peaks = []
    for more in (1_200, 4_800):
        put(books, *(closed_call() for _ in range(more)))
        tracemalloc.start()
        run(meter, "export", "--lines")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]


def test_the_count_shows_only_on_a_terminal_and_counts_what_is_left_after_pruning(meter, books):
    put(books, *(closed_call(f"2026-03-0{day}") for day in range(1, 6)))
    prune(books.ledger, at("2026-03-03"))
    piped = run(meter, "export")
    assert piped.stderr == "Note: calls before 2026-03-03 were pruned, and are not listed\n"
    ours, terminal = pty.openpty()
    with open(ours, "rb", buffering=0) as screen:
        env = meter.env(TERM="xterm")
        done = subprocess.run([COMMAND, "export"], env=env, stdout=subprocess.PIPE, stderr=terminal, check=True)
        assert b"3 of 3 calls exported" in screen.read(2**16)
    os.close(terminal)
    assert done.stdout == piped.stdout_bytes
