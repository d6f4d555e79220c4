import contextlib
import os
import pty
import signal
import socket
import subprocess
import sys
from urllib.parse import urlsplit

import psutil
import pytest

from tests.support import eventually
from tests.support.meter import COMMAND, KEY, environment
from tests.support.upstream import MODEL, Reply, answer

PRELUDE = """
import os, signal, sys, time, urllib.request

def call(**headers):
    url = os.environ["ANTHROPIC_BASE_URL"] + "/v1/messages"
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    urllib.request.urlopen(urllib.request.Request(url, b"{}", {"x-api-key": "k", **headers})).read()
"""
SDK_SCRIPT = f"""
import anthropic
for _ in range(2):
    with anthropic.Anthropic().messages.stream(model="{MODEL}", max_tokens=9, messages=[]) as stream:
        print(stream.get_final_text())
"""
COUNT_SIGNALS = """
got = []
signal.signal(int(sys.argv[1]), lambda *_: got.append(1))
print("ready", flush=True)
while not got:
    time.sleep(0.01)
call()
time.sleep(0.5)
sys.exit(40 + len(got))
"""


def python(script, *arguments):
    return ["--", sys.executable, "-c", PRELUDE + script, *map(str, arguments)]


@pytest.fixture
def run(meter, upstream, tmp_path):
    def run(*arguments, **options):
        defaults = {"check": False, "ANTHROPIC_BASE_URL": upstream.url, "TMPDIR": tmp_path}
        return meter.run("run", *arguments, **defaults | options)

    return run


@pytest.fixture
def start(upstream, tmp_path):
    started = []

    def start(*arguments, before=(), **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "start_new_session": True, **options}
        env = environment(ANTHROPIC_BASE_URL=upstream.url, TMPDIR=tmp_path)
        started.append(subprocess.Popen([*before, COMMAND, "run", *arguments], env=env, text=True, **options))
        return started[-1]

    yield start
    for process in started:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def test_a_script_on_the_sdk_gets_the_right_cost_and_nothing_is_kept(run, upstream, tmp_path):
    upstream.reply = Reply(answer(cache_read_input_tokens=10_000))
    real = {"METER_UPSTREAM_KEY": "sk-real", "METER_DATABASE": f"sqlite:///{tmp_path}/real.db"}
    done = run(*python(SDK_SCRIPT), ANTHROPIC_API_KEY=KEY, **real)
    assert (done.returncode, done.stdout) == (0, "Hello\nHello\n")
    assert "total 2 2,000 20,000 0 1,000 $0.027 Caching saved $0.054." in " ".join(done.stderr.split())
    assert KEY in str(upstream.requests[0].headers) and not list(tmp_path.iterdir())


def test_input_options_and_exit_code_pass_through(run):
    done = run("sh", "-c", 'cat; echo "$1"; exit 7', "sh", "--help", input="typed\n")
    assert (done.returncode, done.stdout) == (7, "typed\n--help\n") and "no calls came" in done.stderr
    assert run("sh", "-c", "kill -9 $$").returncode == 137


def test_a_kept_ledger_has_every_run_and_a_summary_only_its_own(run, meter, upstream, database):
    keep = ["--data-dir", meter.data_dir, *(["--database", database] if database else [])]
    # The inner run's call starts during the outer one, in the same ledger, and goes straight upstream.
    inner = [COMMAND, "run", *map(str, keep), *python("call()")]
    script = "import subprocess; call(); call(); subprocess.run(sys.argv[2:], env={'ANTHROPIC_BASE_URL': sys.argv[1]})"
    done = run(*keep, *python(script, upstream.url, *inner))
    assert [line.split()[1] for line in done.stderr.splitlines() if line.startswith("total")] == ["1", "2"]
    assert len({call["tags"]["run"] for call in meter.calls(3)}) == 2


def test_a_new_folder_remembers_which_ledger_its_calls_are_for(run, meter, postgres):
    run("--data-dir", meter.data_dir, "--database", postgres.new_database(), "true")
    assert "name it with --database" in meter.run("report", check=False).stderr


def test_the_exit_code_survives_a_summary_that_cannot_be_written(start):
    with open("/dev/full", "w") as full:
        assert start(*python("call(); sys.exit(7)"), stderr=full).wait() == 7


def test_in_front_of_a_server_a_call_is_billed_once_and_keeps_its_labels(run, tap):
    done = run(*python("call(x_meter_customer='acme', x_meter_tags='a=1')"), ANTHROPIC_BASE_URL=tap.url)
    assert "$0.0105" in done.stderr
    call = tap.call()
    assert (call["customer"], call["tags"], call["cost_usd"]) == ("acme", {"a": "1"}, "0.0105")
    twice = run("--data-dir", tap.data_dir, *python("call()"), ANTHROPIC_BASE_URL=tap.url)
    assert twice.returncode == 2 and "book each call twice" in twice.stderr and tap.call() == call


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGQUIT])
def test_a_signal_arrives_once_and_the_tap_outlives_it(start, send, number):
    process = start(*python(COUNT_SIGNALS, int(number)))
    assert process.stdout.readline() == "ready\n"
    send(process.pid, number)
    assert "$0.0105" in process.communicate(timeout=60)[1] and process.returncode == 41


def test_the_command_has_the_terminal_and_its_ctrl_c(start):
    keyboard, terminal = pty.openpty()
    take_terminal = [sys.executable, "-c", "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"]
    script = "assert os.tcgetpgrp(1) == os.getpgrp()\n" + COUNT_SIGNALS
    process = start(*python(script, int(signal.SIGINT)), before=take_terminal, stdin=terminal, start_new_session=False)
    with open(keyboard, "r+b", buffering=0) as screen:
        assert b"ready" in screen.readline()
        screen.write(b"\x03")
        assert process.wait(60) == 41
    os.close(terminal)


def test_a_killed_tap_is_replaced_but_none_outlives_meter(start):
    script = "print(os.environ['ANTHROPIC_BASE_URL'], flush=True); input(); call(); print(flush=True); input()"
    process = start(*python(script), stdin=subprocess.PIPE)
    port = urlsplit(process.stdout.readline().strip()).port

    def taps():
        return [child for child in psutil.Process(process.pid).children() if os.getsid(child.pid) == child.pid]

    eventually(taps)[0].kill()
    print(file=process.stdin, flush=True)
    assert process.stdout.readline() == "\n"
    process.kill()

    def port_is_closed():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) != 0

    eventually(port_is_closed, 30)


def test_a_proxy_is_not_asked_for_the_tap(run):
    assert "$0.0105" in run(*python("call()"), http_proxy="http://127.0.0.1:9").stderr


@pytest.mark.parametrize(
    ("arguments", "env", "code", "cause"),
    [
        (["no-such-program"], {}, 127, "cannot run no-such-program"),
        (["/dev/null"], {}, 126, "Permission denied"),
        (["true"], {"ANTHROPIC_BASE_URL": "127.0.0.1:9"}, 2, "ANTHROPIC_BASE_URL: must be a URL"),
        (["--database=sqlite:///x", "true"], {}, 2, "needs --data-dir"),
    ],
)
def test_what_cannot_start_gets_one_line(run, arguments, env, code, cause):
    done = run(*arguments, **env)
    assert done.returncode == code and cause in done.stderr and done.stderr.count("\n") == 1
