import asyncio
import contextlib
import json
import re
import shlex
import signal
import sqlite3
import subprocess
from collections import Counter
from random import Random

import psutil
import pytest

from meter.demo import history, traffic
from meter.demo.ownership import claimed
from meter.demo.simulator import Simulator
from meter.errors import MeterError
from meter.ledger.report import report
from meter.ledger.selection import Selection
from meter.ledger.times import DAY, HOUR, now, rfc3339
from tests.support import eventually
from tests.support.calls import at, closed_call, put
from tests.support.meter import COMMAND, environment, send


def totals(books, *by):
    return report(books.ledger, Selection(since=0), by)


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def start_demo(tmp_path):
    started = []

    def start(*options, **env):
        log = tmp_path / f"log{len(started)}"
        with log.open("w") as file:
            command = [COMMAND, "demo", "--port=0", "--admin-port=0", *options]
            started.append(subprocess.Popen(command, env=environment(**env), stdout=file, stderr=file))
        eventually(lambda: " report " in log.read_text() or started[-1].poll() is not None, 120)
        return started[-1], log

    yield start
    for process in started:
        process.kill()
        process.wait()


def test_it_serves_history_and_live_calls_and_leaves_the_real_settings_alone(start_demo, meter, upstream, tmp_path):
    real = {"METER_DATA_DIR": meter.data_dir, "METER_DATABASE": f"sqlite:///{tmp_path}/real.db"}
    upstreams = {"METER_UPSTREAM": upstream.url, "METER_UPSTREAM_KEY": "sk-real"}
    home = {"HOME": tmp_path / "my home", "XDG_DATA_HOME": tmp_path / "my home"}
    process, log = start_demo(METER_ADMIN_TOKEN="t" * 32, **real, **upstreams, **home)
    announced = rfc3339(now())
    page, line = (re.search(pattern, log.read_text())[1] for pattern in (r"page +(\S+)", r"meter'? (report .*)"))

    def answered_live():
        path = f"/api/requests?outcome=complete&since={announced}"
        return json.load(send(page, "GET", path, None, {"Authorization": "Bearer " + "t" * 32}))

    assert eventually(answered_live, 120)[0]["message_id"].startswith("msg_sim")
    assert send(page, "GET", "/api/report").status == 401
    pasted = subprocess.run([COMMAND, *shlex.split(line)], env=environment(**real), capture_output=True, text=True)
    assert "contract-review" in pasted.stdout
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 0 and "Traceback" not in log.read_text()
    assert not (upstream.connections or meter.data_dir.exists() or (tmp_path / "real.db").exists())


def test_a_second_demo_is_refused_and_kill_9_leaves_no_process(start_demo, tmp_path):
    first, _ = start_demo(f"--data-dir={tmp_path}/demo")
    second, log = start_demo(f"--data-dir={tmp_path}/demo")
    assert second.wait() == 1 and "already serving" in log.read_text()
    children = psutil.Process(first.pid).children()
    assert len(children) == 4
    first.kill()

    def alive(child):
        with contextlib.suppress(psutil.NoSuchProcess):
            return child.status() != psutil.STATUS_ZOMBIE

    eventually(lambda: not any(map(alive, children)), 30)


def test_the_week_has_a_rhythm_a_jump_and_caveats(tmp_path):
    with claimed(tmp_path, None) as books:
        history.fill(books, at("2027-01-08T12:30"))
        days = {row["day"]: float(row["cost_usd"]) for row in totals(books, "day").rows}
        hours = {row["hour"][:13]: row["requests"] for row in totals(books, "hour").rows}
        total, keys = totals(books).total, {row["key"] for row in totals(books, "key").rows}
    assert len(days) == 8 and days.pop("2027-01-06") > 2 * max(days.values())
    assert hours["2027-01-05T14"] > 3 * hours["2027-01-05T03"]
    assert all(0 < total[name] < total["requests"] / 50 for name in ("estimated", "unpriced", "overloaded"))
    assert keys == {"support-chat", "contract-review", "platform-team", "search-index", "research-team"}


def test_a_second_run_fills_only_the_gap(tmp_path, database, monkeypatch):
    monkeypatch.setattr(history, "LENGTH", DAY)
    hours = []
    for until in (at("2027-01-08T12"), at("2027-01-08T12"), at("2027-01-08T12") + 3 * HOUR):
        with claimed(tmp_path / "demo", database) as books:
            history.fill(books, until)
            hours.append(totals(books, "hour").rows)
    assert hours[0] == hours[1] == hours[2][:24] and len(hours[2]) == 27


def test_a_real_folder_is_refused_and_left_as_it_was(meter, books):
    books.ledger.close()
    before = files(meter.data_dir)
    done = meter.run("demo", "--port=0", "--admin-port=0", "--data-dir", meter.data_dir, check=False)
    assert done.returncode == 2 and "not the demo's" in done.stderr
    assert files(meter.data_dir) == before


def test_a_real_ledger_is_refused_even_before_its_first_call(database, books, tmp_path):
    url = database or f"sqlite:///{books.folder.sqlite}"
    with pytest.raises(MeterError, match="not the demo's"), claimed(tmp_path / "demo", url):
        pass
    assert totals(books).total["requests"] == 0 and not (tmp_path / "demo").exists()


def test_another_programs_database_is_refused(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "shop.db")) as shop:
        shop.execute("CREATE TABLE meta (orders)")
    with pytest.raises(MeterError, match="not the demo's"), claimed(tmp_path / "demo", f"sqlite:///{tmp_path}/shop.db"):
        pass


def test_its_own_ledger_is_refused_once_real_calls_are_in_it(tmp_path):
    with claimed(tmp_path, None) as books:
        put(books, closed_call(message_id="msg_01real"))
    with pytest.raises(MeterError, match="real calls"), claimed(tmp_path, None):
        pass


def test_storms_come_and_go_and_take_turns():
    faults = [storm and storm.fault for storm in map(traffic.storm_at, (0, 100, 600, 1900, 2400))]
    assert faults == [None, "overload", None, "overload_in_stream", None]


def test_a_storm_overloads_one_model(monkeypatch):
    monkeypatch.setattr(traffic, "FIRST_STORM_SECONDS", 0)
    monkeypatch.setattr(traffic, "CALLS_PER_SECOND", 30)
    overloaded = Counter()
    simulator = Simulator(on_call=lambda seen: overloaded.update([seen.model] * (seen.status == 529)))

    async def until_enough(url):
        sending = asyncio.create_task(traffic.send_for_ever(url, simulator, Random(1)))
        await asyncio.to_thread(eventually, lambda: overloaded.total() >= 10, 60)
        sending.cancel()

    with simulator.running() as url:
        asyncio.run(until_enough(url))
    assert set(overloaded) == {"claude-sonnet-4-5-20250929"}
