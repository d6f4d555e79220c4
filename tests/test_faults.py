"""The rows of the table in docs/faults.md that concern processes, disks and databases."""

import contextlib
import http.client
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from meter.billing import budgets, keys
from meter.ledger.books import Books
from meter.ledger.database import LOCK_WAIT_SECONDS
from tests.support import eventually, faults
from tests.support.faults import processes
from tests.support.postgres import Postgres
from tests.support.upstream import ENDING, STOP, Reply, answer, delta, start


@pytest.fixture
def own_postgres():
    server = Postgres()
    yield server
    server.remove()


@pytest.fixture
def disk(tmp_path):
    with contextlib.closing(faults.Disk(tmp_path / "disk")) as mounted:
        if not mounted.mounted:
            pytest.skip("mounting a small file system needs root")
        yield mounted


def open_stream(tap, upstream, **options):
    """Returns the response, and the event that lets it end."""
    release = threading.Event()
    upstream.reply = Reply([start() + delta("x" * 400), release, ENDING])
    response = tap.post(**options)
    assert response.read1().startswith(start())
    upstream.reply = Reply(answer())
    return response, release


def whole(response):
    return response.read().endswith(STOP)


def metric(tap, name):
    lines = tap.admin("/metrics").read().decode().splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith((f"{name} ", f"{name}{{")))


def endings(tap, count):
    return [(call["outcome"], call["cost_usd"]) for call in tap.calls(count)]


COMPLETE, INTERRUPTED = ("complete", "0.0105"), ("interrupted", "0.0045")


@pytest.mark.parametrize("restart", [False, True])
def test_kill_9_of_everything(tap, upstream, database, restart):
    with faults.database_locked(tap):
        assert whole(tap.post())
        streaming, _ = open_stream(tap, upstream)
        upstream.reply = Reply([threading.Event()], framing="raw")
        with ThreadPoolExecutor(1) as pool:
            waiting = pool.submit(tap.post)
            eventually(lambda: len(upstream.requests) == 3)
            tap.kill()
    for fails in (streaming.read, waiting.result):
        with pytest.raises((http.client.HTTPException, ConnectionError)):
            fails()
    if restart:
        tap.serve(upstream.url)
    assert endings(tap, 3) == [COMPLETE, INTERRUPTED, ("interrupted", None)]
    eventually(lambda: len(list((tap.data_dir / "journal").glob("[!.]*"))) == restart)


def test_a_process_that_dies_is_replaced_while_streams_go_on(tap, upstream):
    response, release = open_stream(tap, upstream)
    for role in ("books", "admin"):
        [victim] = processes(tap, role)
        victim.kill()
        eventually(lambda: set(processes(tap, role)) - {victim})  # noqa: B023
    release.set()
    assert whole(response)
    response, _ = open_stream(tap, upstream)
    processes(tap, "tap")[0].kill()
    with pytest.raises((http.client.IncompleteRead, ConnectionError)):
        response.read()
    assert whole(tap.post())
    assert endings(tap, 3) == [COMPLETE, INTERRUPTED, COMPLETE]
    assert metric(tap, "meter_process_restarts_total") == 3


def test_nothing_outlives_the_parent(meter, upstream):
    tap = meter.serve(upstream.url, "--workers=2")
    held, children = open_stream(tap, upstream), processes(tap)
    tap.process.kill()
    eventually(lambda: all(map(faults.is_gone, children)))
    assert len(children) == 4 and endings(tap, 1) == [INTERRUPTED] and held


def test_sigterm_lets_streams_finish_and_tells_the_balancer_first(meter, upstream, database):
    tap = meter.serve(upstream.url, "--drain-delay=3")
    response, release = open_stream(tap, upstream)
    # As a terminal or a service manager does it.
    for process in (*processes(tap), tap.process):
        process.send_signal(signal.SIGTERM)
    eventually(lambda: tap.admin("/readyz").status == 503)
    late = tap.post()
    assert whole(late) and tap.admin("/healthz").status == 200

    def port_is_closed():
        try:
            return not tap.post(headers={"x-meter-tags": "bad"}).read()
        except ConnectionError:
            return True

    eventually(port_is_closed)
    release.set()
    assert whole(response) and tap.process.wait(30) == 0
    assert not list((tap.data_dir / "journal").iterdir())
    assert [call["cost_usd"] for call in tap.json("requests", "--outcome=complete")] == ["0.0105"] * 2


@pytest.mark.parametrize("ended_by", ["a second signal", "the timeout"])
def test_a_drain_that_is_cut_short_keeps_its_rows(meter, upstream, ended_by):
    tap = meter.serve(upstream.url, *["--drain-timeout=0.5"] * (ended_by == "the timeout"))
    response, _ = open_stream(tap, upstream)
    tap.process.terminate()
    if ended_by == "a second signal":
        eventually(lambda: tap.admin("/readyz").status == 503)
        tap.process.send_signal(signal.SIGINT)
    with pytest.raises((http.client.IncompleteRead, ConnectionError)):
        response.read()
    assert tap.process.wait(30) == 0 and endings(tap, 1) == [INTERRUPTED]


def test_the_database_down_at_start_and_then_stopped_or_hanging(new_meter, upstream, own_postgres):
    tap = new_meter(own_postgres.new_database())
    with faults.database_stopped(own_postgres):
        assert whole(tap.serve(upstream.url).post())
        eventually(lambda: "calls wait in the journal" in tap.log)
        assert len(tap.run("report", check=False).stderr.splitlines()) == 1
    tap.calls(1)
    for count, outage in enumerate((faults.database_stopped, faults.database_frozen), 1):
        with outage(own_postgres):
            assert all(whole(tap.post()) for _ in range(20))
            assert tap.admin("/readyz").status == 200 and metric(tap, "meter_requests_total") == 1 + 20 * count
            eventually(lambda: metric(tap, "meter_ledger_backlog_age_seconds") > 1)
        assert endings(tap, 1 + 20 * count) == [COMPLETE] * (1 + 20 * count)


def test_known_keys_work_through_an_outage_and_budgeted_calls_do_not(new_meter, upstream, own_postgres):
    tap = new_meter(own_postgres.new_database())
    ledger = Books(tap.data_dir, tap.database).ledger
    ledger.prepare()
    free, budgeted = (keys.create(ledger, name, None) for name in ("free", "budgeted"))
    budgets.set_budget(ledger, "key", "budgeted", "day", "5")
    ledger.close()
    tap.serve(upstream.url, METER_UPSTREAM_KEY="real")
    eventually((tap.data_dir / "keys.json").exists)
    tap.stop()
    with faults.database_stopped(own_postgres):
        tap.serve(upstream.url, METER_UPSTREAM_KEY="real")
        for _ in range(2):
            assert [tap.post(key=key).status for key in (free, budgeted, "bad")] == [200, 503, 401]
            tap.stop()
            tap.serve(upstream.url, METER_UPSTREAM_KEY="real")
    assert whole(tap.post(key=budgeted))
    assert [call["status"] for call in tap.calls(5)] == [200, 503, 200, 503, 200]


def test_the_database_locked_by_another_program(tap, database):
    with faults.database_locked(tap):
        assert all(whole(tap.post()) for _ in range(3))
        if not database:
            eventually(lambda: "database is locked" in tap.log, 3 * LOCK_WAIT_SECONDS)
    assert endings(tap, 3) == [COMPLETE] * 3


def test_calls_wait_in_the_journal_when_the_ledgers_file_is_deleted(tap):
    for path in tap.data_dir.glob("ledger.db*"):
        path.unlink()
    eventually(lambda: whole(tap.post(headers={"x-meter-customer": "early"})) and "was deleted" in tap.log)
    assert whole(tap.post(headers={"x-meter-customer": "late"}))
    tap.stop()
    tap.run("journal", "take-over", "--force")
    assert [call["cost_usd"] for call in tap.json("requests", "--customer=late")] == ["0.0105"]


def test_a_commit_whose_answer_is_lost_counts_once(new_meter, upstream, postgres):
    with contextlib.closing(faults.CommitDropper(postgres)) as dropper:
        tap = new_meter(dropper.url(postgres.new_database())).serve(upstream.url)
        dropper.dropping = True
        assert all(whole(tap.post()) for _ in range(3))
        eventually(lambda: "caught up" in tap.log)
        assert dropper.dropped and endings(tap, 3) == [COMPLETE] * 3
        assert tap.json("report")[0]["cost_usd"] == "0.0315"


def test_a_record_that_the_database_refuses_holds_up_no_other(tap, database):
    with faults.database_refusing(tap, "%poison%"):
        assert all(whole(tap.post(headers={"x-meter-tags": f"t={tag}"})) for tag in ("a", "poison", "b"))
        assert [call["tags"]["t"] for call in tap.calls(2)] == ["a", "b"]
        assert metric(tap, "meter_records_set_aside") == 1
    tap.run("journal", "retry")
    assert endings(tap, 3) == [COMPLETE] * 3 and metric(tap, "meter_records_set_aside") == 0


def test_a_torn_tail_and_damage_in_the_middle(tap, upstream):
    with faults.database_locked(tap):
        assert all(whole(tap.post()) for _ in range(4))
        tap.kill()
    [segment] = tap.data_dir.glob("journal/*/000000001.v1")
    segment.write_bytes(segment.read_bytes().replace(b'"complete"', b"\0" * 10, 1)[:-30])
    found = [outcome for outcome, _ in endings(tap.serve(upstream.url), 4)]
    assert (
        found == ["interrupted", "complete", "complete", "interrupted"] and metric(tap, "meter_records_set_aside") == 2
    )


def fill_the_last_block(tap, counted):
    """A file's last block still has room on a full disk."""
    while not metric(tap, counted):
        tap.post().read()


@pytest.mark.parametrize("killed", [False, True])
def test_a_full_disk_refuses_new_calls_and_keeps_open_ones(new_meter, upstream, disk, killed):
    tap = new_meter(data_dir=disk.path / "data").serve(upstream.url)
    response, release = open_stream(tap, upstream, headers={"x-meter-customer": "open"})
    with disk.full():
        fill_the_last_block(tap, "meter_journal_failing")
        sent, refused = len(upstream.requests), tap.post()
        assert refused.status == 503 and b"No space left" in refused.read() and len(upstream.requests) == sent
        assert tap.admin("/readyz").status == 503
        release.set()
        assert whole(response)
        if killed:
            tap.kill()
    if killed:
        tap.serve(upstream.url)
    eventually(lambda: tap.admin("/readyz").status == 200)
    assert whole(tap.post())
    assert endings(tap, sent + 1) == [COMPLETE] * (sent + 1) and metric(tap, "meter_records_set_aside") == 0


def test_a_full_disk_for_those_who_would_rather_relay(new_meter, upstream, disk):
    tap = new_meter(data_dir=disk.path / "data").serve(upstream.url, "--on-journal-failure=relay")
    with disk.full():
        fill_the_last_block(tap, "meter_relayed_without_journal_total")
        assert whole(tap.post()) and tap.admin("/readyz").status == 200
    assert set(endings(tap, len(upstream.requests))) == {COMPLETE}


def test_running_out_of_descriptors(tap, upstream):
    response, release = open_stream(tap, upstream)
    kept = http.client.HTTPConnection(tap.url.removeprefix("http://"))
    upstream.reply = Reply(answer(), framing="close")
    kept.request("POST", "/v1/messages", b"{}")
    assert whole(kept.getresponse())
    with ThreadPoolExecutor(1) as pool, faults.out_of_descriptors(processes(tap, "tap")[0]):
        queued = pool.submit(tap.post)
        kept.request("POST", "/v1/messages", b"{}")
        assert kept.getresponse().status == 502
        release.set()
        assert whole(response)
        time.sleep(0.5)
    assert whole(queued.result())
    assert sorted(endings(tap, 4)) == [*[COMPLETE] * 3, ("error", "0")]


def test_the_clock_stepping_back(meter, upstream, tmp_path):
    clock = faults.Clock(tmp_path)
    if not clock.LIBRARY:
        pytest.skip("libfaketime is not installed")
    tap = meter.serve(upstream.url, **clock.env)
    response, release = open_stream(tap, upstream)
    clock.set_back(3600)
    time.sleep(2.5)
    release.set()
    assert whole(response) and whole(tap.post())
    later, earlier = tap.calls(2)
    assert earlier["id"] == response.getheader("x-meter-id") and 2500 <= earlier["duration_ms"] < 600_000
    assert later["cost_usd"] == earlier["cost_usd"] == "0.0105"


def test_meters_start_and_migrate_at_the_same_moment(new_meter, upstream, postgres):
    database = postgres.new_database()
    with ThreadPoolExecutor(3) as pool:
        taps = list(pool.map(lambda meter: meter.serve(upstream.url), [new_meter(database) for _ in range(3)]))
    assert all(whole(tap.post()) for tap in taps)
    assert endings(taps[0], 3) == [COMPLETE] * 3 and not any("meter[" in tap.log for tap in taps)


def test_a_rolling_restart_behind_a_balancer_fails_no_call(new_meter, upstream, postgres):
    database, done = postgres.new_database(), threading.Event()
    taps = [new_meter(database).serve(upstream.url, "--drain-delay=2") for _ in range(2)]
    upstream.reply = Reply([start(), 0.3, ENDING])

    def is_ready(tap):
        with contextlib.suppress(OSError):
            return tap.admin("/readyz").status == 200

    def call_until_done(first):
        while not done.is_set():
            assert whole(next(filter(is_ready, taps[first:] + taps[:first])).post())

    with ThreadPoolExecutor(4) as pool:
        callers = [pool.submit(call_until_done, number % 2) for number in range(4)]
        try:
            for tap in taps:
                tap.stop()
                tap.serve(upstream.url, "--drain-delay=2")
        finally:
            done.set()
        assert [caller.result() for caller in callers] == [None] * 4
    assert set(endings(taps[0], len(upstream.requests))) == {COMPLETE}


def test_a_journal_drains_only_into_its_own_ledger(tap, upstream, postgres):
    with faults.database_locked(tap):
        assert whole(tap.post())
        tap.kill()
    other = f"--database={postgres.new_database()}"
    assert "belongs to the ledger" in tap.run("serve", "--port=0", "--admin-port=0", other, check=False).stderr
    assert tap.json("requests", other) == [] and endings(tap, 1) == [COMPLETE]
    assert whole(tap.serve(upstream.url, other).post())
    assert "name it with --database" in tap.run("report", check=False).stderr
