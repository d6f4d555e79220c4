"""What a person at a terminal sees: mistakes, tables and one call's charge."""

import contextlib
import os
import pty
import re
import socket
import subprocess

import pytest

from meter.wire.usage import Usage
from tests.support import free_port
from tests.support.calls import closed_call, put
from tests.support.commands import run
from tests.support.meter import COMMAND
from tests.support.upstream import MODEL

SERVE = ("serve", "--port=0", "--admin-port=0")
MAY = ("--since=2026-05-01", "--until=2026-06-01")
DEAD_DATABASE = "postgresql://meter:hunter2@127.0.0.1:9/meter"
ESCAPES = "\x1b]0;owned\x07\x1b[2J\x9b2J\r\u202e"


def refusal(meter, *arguments, **env):
    """The one line that a real process prints as it fails."""
    done = meter.run(*arguments, check=False, **env)
    assert (done.returncode in (1, 2), done.stdout) == (True, "")
    [line] = done.stderr.splitlines()
    assert "hunter2" not in line
    return line


def on_a_terminal(meter, *arguments):
    """What an 80-column terminal is sent, less the bold that meter itself uses. Click strips escapes from a pipe."""
    ours, theirs = pty.openpty()
    sent = b""
    with subprocess.Popen([COMMAND, *arguments], env=meter.env(COLUMNS=80), stdout=theirs, stderr=theirs) as command:
        os.close(theirs)
        with open(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
            while chunk := terminal.read(2**16):
                sent += chunk
    assert command.returncode == 0, sent
    return re.sub(r"\x1b\[[01]m", "", sent.decode()).replace("\r\n", "\n")


def words(table):
    return [" ".join(line.split()) for line in table.splitlines() if line.strip("─ ")]


@pytest.mark.parametrize("option", ["port", "admin-port"])
def test_a_busy_port(meter, option):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        line = refusal(meter, *SERVE, f"--{option}={port}")
    assert line == f"Error: {option}: cannot listen on 127.0.0.1:{port}: Address already in use"


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ((*SERVE, "--upstream=127.0.0.1:9"), "upstream: must be a URL like https://"),
        ((*SERVE, "--upstream=http://127.0.0.1:port"), "upstream: must be a URL like https://"),
        ((*SERVE, "--upstream=http://me:hunter2@127.0.0.1:9"), "upstream: takes a host, a port and a path prefix"),
        ((*SERVE, "--database=mysql://me:hunter2@127.0.0.1:9/meter"), "must look like postgresql://"),
        ((*SERVE, "--database=sqlite:////no/such/x.db"), "database: there is no folder /no/such"),
        (("report", "--database=ledger.db"), "must look like postgresql://"),
        (("report", f"--database={DEAD_DATABASE}"), "postgresql://meter@127.0.0.1:9/meter: Connection refused"),
        ((*SERVE, "--admin-host=0.0.0.0"), "0.0.0.0 is not a loopback address, so it needs METER_ADMIN_TOKEN"),
        ((*SERVE, "--prices=missing.toml"), "cannot read the price file missing.toml: No such file"),
    ],
)
def test_a_mistake_gets_one_line(meter, arguments, said):
    assert said in refusal(meter, *arguments)


def test_an_upstream_that_is_the_tap_itself(meter):
    port = free_port()
    assert "the tap's own address" in refusal(meter, *SERVE, f"--port={port}", f"--upstream=http://localhost:{port}")


def test_a_bad_price_file_stops_the_server_with_its_place(meter, tmp_path):
    (prices := tmp_path / "own.toml").write_text('# Ours\n\n[[price]]\nmodels = ["*"]\nfacter = 0.9\n')
    said = f"Error: {prices}, [[price]] at line 3: unknown field `facter`; did you mean `factor`?"
    assert refusal(meter, *SERVE, METER_PRICES=prices) == said


def test_a_second_server_on_a_folder_is_refused_and_the_first_goes_on(tap):
    assert refusal(tap, *SERVE) == f"Error: another meter is already serving from {tap.data_dir}"
    assert tap.post().read() and tap.call()["outcome"] == "complete"


def test_a_server_whose_database_is_unreachable_says_so_once_and_relays(new_meter, upstream):
    tap = new_meter(DEAD_DATABASE).serve(upstream.url)
    assert tap.post().status == 200
    tap.stop()
    assert tap.log.count("Connection refused; calls wait in the journal") == 1
    assert "hunter2" not in tap.log


@pytest.fixture
def busy_month(books):
    """Long names and large counts, for $4,500.0105 in all."""
    large = {"input_tokens": 10**9, "output_tokens": 10**8}
    put(
        books,
        closed_call("2026-05-02", "claude-sonnet-4-5-20250929", key="b" * 16, customer="A long name " * 9),
        closed_call("2026-05-03", "claude-sonnet-4-6", large, customer="acme"),
    )


@pytest.mark.parametrize(
    ("arguments", "total"),
    [
        (("report", "--by=key"), "total 2 1.0B 0 0 100M $4,500.01"),
        (("report", "--by=customer"), "total 2 1.0B 0 0 100M $4,500.01"),
        (("report", "--by=day,key,model"), "total 2 1.0B 100M $4,500.01"),
        (("requests",), "total of 2 $4,500.01"),
    ],
)
def test_a_table_fits_80_columns_and_ends_with_its_total(meter, busy_month, arguments, total):
    table = on_a_terminal(meter, *arguments, *MAY)
    assert max(map(len, table.splitlines())) <= 80
    assert words(table)[-1] == total


def test_the_prices_fit_80_columns_unwrapped(meter):
    table = run(meter, "prices", "--on=2027-01-04").stdout
    assert max(map(len, table.splitlines())) <= 80
    assert "claude-sonnet-4-6 3 0.3 3.75 6 15 1.1 -" in words(table)


def test_a_total_says_what_it_leaves_out(meter, books):
    estimate = Usage({"input_tokens": 1000}, estimated_output=500)
    put(books, closed_call(usage=estimate), closed_call(model="claude-unheard-of"), closed_call(usage=None))
    total, *notes = words(run(meter, "report", "--since=1d").stdout)[-4:]
    assert total == "total 3 2,000 0 0 1,000 $0.0105*"
    assert [re.match(r"\* 1 (\w+)", note)[1] for note in notes] == ["estimated", "unpriced", "unknown"]
    total, _, missing = words(run(meter, "requests").stdout)[-3:]
    assert (total, missing) == ("total of 3 ~$0.0105", "2 unpriced or unknown, and not in the total")


def test_callers_text_sends_no_escapes_to_the_terminal(meter, books):
    texts = dict.fromkeys(("model", "customer", "message_id", "stop_reason", "error_type"), ESCAPES)
    [call] = put(books, closed_call("2026-05-02", tags={"note": ESCAPES}, **texts))
    reports = [("report", f"--by={by}", *MAY) for by in ("customer", "model", "tag:note")]
    for arguments in (*reports, ("requests",), ("show", call.id)):
        shown = on_a_terminal(meter, *arguments)
        assert "]0;owned" in shown and shown.replace("\n", "").isprintable(), arguments


def test_show_prints_the_charge_line_by_line(meter, books):
    reported = {"cache_read_input_tokens": 2000, "inference_geo": "us", "server_tool_use": {"web_search_requests": 2}}
    [call] = put(books, closed_call("2027-01-05", reported=reported, message_id="msg_1", request_id="req_1"))
    [shown] = {run(meter, "show", id).stdout for id in (call.id, "msg_1", "req_1")}
    charge = words(shown.partition("\n\n")[2])
    assert charge[1:6] == [
        f"{MODEL} input [1] 1,000 $3.30 $0.0033",
        f"{MODEL} cache_read [1] 2,000 $0.33 $0.00066",
        f"{MODEL} output [1] 500 $16.50 $0.00825",
        f"{MODEL} web_search [2] 2 $0.01 $0.02",
        "total $0.03221",
    ]
    assert re.fullmatch(r"\[1\] (list prices of \S+), us x1.1\n\[2\] \1", "\n".join(charge[6:8]))


def test_a_tag_named_like_an_amount_is_still_no_formula(meter, books):
    put(books, closed_call(tags={"price_usd": "=1+1"}))
    assert run(meter, "report", "--by=tag:price_usd", "--format=csv").stdout.splitlines()[1].startswith("'=1+1,")
