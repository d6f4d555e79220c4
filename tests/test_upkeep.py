import contextlib
import json
import os
import shutil
import signal
import stat
import subprocess
from pathlib import Path

import pytest
import sqlalchemy as sa

from meter.ledger import bulk, records, schema
from meter.ledger import check as checking
from meter.ledger import move as moving
from meter.ledger import prune as pruning
from meter.ledger.database import Ledger, parse_url, pruned_before
from meter.ledger.journal import Journal
from meter.ledger.rollups import MONTH, ROLLUPS
from meter.ledger.times import DAY, HOUR, day_of, now
from tests.support import eventually
from tests.support.calls import at, closed_call, put
from tests.support.commands import run
from tests.support.meter import COMMAND

both = pytest.mark.usefixtures("database")
EDGE = "2026-03-02"


def traffic():
    """60 calls of every kind from 27 February to 3 March, 36 of them before `EDGE`."""
    kinds = [
        {"ttft_ms": 300, "reported": {"cache_read_input_tokens": 7}},
        {"customer": "Åcme\t\\N", "tags": {"a": "b\n"}, "stream": True},
        {"model": "claude-haiku-4-5", "key": "b" * 16},
        {"usage": None, "outcome": "error", "error_type": "overloaded_error", "free": True},
        {"usage": None, "outcome": "interrupted"},
    ]
    return [closed_call(at("2026-02-27") + n * 2 * HOUR, **kinds[n % 5]) for n in range(60)]


def contents(ledger, tables=schema.metadata.sorted_tables):
    with ledger.reading() as connection:
        return {table.name: set(map(tuple, connection.execute(table.select()))) for table in tables}


def rollups(books):
    return contents(books.ledger, [rollup.table for rollup in ROLLUPS])


def call_ids(ledger):
    return {row[0] for row in contents(ledger, [schema.calls])["calls"]}


def execute(books, *statements):
    with books.ledger.writing() as connection:
        for statement in statements:
            connection.execute(sa.text(statement))


def total(meter):
    (row,) = json.loads(run(meter, "report", "--by=key", "--since=2026-01-01", "--format=json").stdout)
    return row["requests"], row["cost_usd"]


def leave_in_journal(books, *calls):
    """As a server that died before its bookkeeper had taken them."""
    books.folder.bind(books.database, books.ledger.prepare(), None)
    journal = Journal(books.folder.journal)
    for call in calls:
        journal.note(call)
    journal.close()


def fill_every_table(books):
    put(books, *traffic(), closed_call("2026-03-01", key_hint="sk-...abcd", container_id="c"))
    made = closed_call("2026-03-01", usage=None, free=True, batch_id="open", batch_step="created")
    result = closed_call("2026-03-01", batch_id="open", batch_step="result")
    put(books, made, result)
    with books.ledger.writing() as connection:
        bulk.insert(connection, schema.customers, [("acme", "10")])
        bulk.insert(connection, schema.budgets, [("customer", "acme", "month", "5")])
        bulk.insert(connection, schema.holds, [(made.id, "k", "acme", 5, 2**62)])
        bulk.insert(connection, schema.earlier_charges, [(result.id, 1, None, None, None)])
        bulk.insert(connection, schema.statements, [("acme", at("2026-02-01"), 1, "10", "{}")])
    assert all(contents(books.ledger).values())
    return made, result


# Checking


@both
def test_check_finds_a_wrong_value_in_any_column_of_any_rollup_and_span(books, monkeypatch):
    monkeypatch.setattr(checking, "CHUNK_ROWS", 5)
    put(books, *traffic()[-12:])
    right = rollups(books)
    assert not list(checking.check(books.ledger, rebuild=False))
    for rollup in ROLLUPS:
        measures = [column.name for column in rollup.table.c if not column.primary_key]
        for span in rollup.spans:
            for name in measures if span == DAY else measures[-1:]:
                execute(books, f'UPDATE {rollup.table.name} SET "{name}" = "{name}" + 1 WHERE span = {span}')
                (fault,) = checking.check(books.ledger, rebuild=True)
                assert list(fault.wrong_rows) == [rollup.table.name]
                assert rollups(books) == right


@both
@pytest.mark.parametrize(
    "damage",
    [
        [f"DELETE FROM {rollup.table.name}" for rollup in ROLLUPS],
        [f"INSERT INTO ttft_totals VALUES ({HOUR}, {at('2025-05-05T05')}, 'stray', 1, 1)"],
        [f"UPDATE key_totals SET start = {at('2025-01-01')} WHERE span = {MONTH} AND start = {at('2026-03-01')}"],
    ],
    ids=["missing", "stray", "misplaced month"],
)
def test_check_fails_until_it_rebuilds(meter, books, damage):
    put(books, *traffic())
    right = rollups(books)
    execute(books, *damage)
    damaged = rollups(books)
    assert "rows that differ" in run(meter, "check", status=1).stdout
    assert rollups(books) == damaged
    assert "were corrected" in run(meter, "check", "--rebuild").stdout
    assert rollups(books) == right
    assert run(meter, "check").stdout == "The totals match the calls.\n"


@both
def test_check_takes_any_spelling_of_an_amount(meter, books):
    put(books, closed_call(EDGE))
    execute(books, "UPDATE totals SET cost_micro = cost_micro - 1, cost_pico = cost_pico + 1000000")
    assert "match" in run(meter, "check").stdout


@both
@pytest.mark.parametrize("rival", ["rebuild", "booking", "prune"])
def test_a_rebuild_is_right_whatever_comes_between_its_reading_and_writing(meter, books, monkeypatch, rival):
    put(books, closed_call(EDGE))
    execute(books, *(f"DELETE FROM {rollup.table.name}" for rollup in ROLLUPS))
    amending = checking.amending
    rivals = {
        "rebuild": lambda: list(checking.check(books.ledger, rebuild=True)),
        "booking": lambda: put(books, closed_call(EDGE)),
        "prune": lambda: pruning.prune(books.ledger, at(EDGE) + DAY),
    }

    def overtake(ledger):
        monkeypatch.undo()
        rivals[rival]()
        return amending(ledger)

    monkeypatch.setattr(checking, "amending", overtake)
    run(meter, "check", "--rebuild")
    run(meter, "check")
    assert total(meter) == ((2, "0.021") if rival == "booking" else (1, "0.0105"))


@both
def test_a_month_that_is_partly_pruned_is_rebuilt_whole(meter, books):
    put(books, *traffic())
    right = rollups(books)
    pruning.prune(books.ledger, at(EDGE))
    assert f"before {EDGE} were pruned" in run(meter, "check").stderr
    execute(books, f"DELETE FROM key_totals WHERE start >= {at(EDGE)} OR span = {MONTH} AND start = {at('2026-03-01')}")
    run(meter, "check", "--rebuild")
    assert rollups(books) == right


@pytest.mark.parametrize("command", [["check"], ["backup", "copy.db"], ["journal", "take-over"], ["journal", "retry"]])
def test_a_mistyped_folder_is_not_taken_for_an_empty_ledger(meter, command, tmp_path):
    with contextlib.chdir(tmp_path):
        assert str(meter.data_dir) in run(meter, *command, status=1).stderr
    assert not list(tmp_path.rglob("*.db"))


# Pruning


@both
def test_prune_drops_only_detail(meter, books, monkeypatch):
    monkeypatch.setattr(pruning, "CHUNK_ROWS", 5)
    made, result = fill_every_table(books)
    before = contents(books.ledger)
    done = run(meter, "prune", f"--before={EDGE}T15:00", input="y\n")
    assert f"38 calls before {EDGE}" in done.stderr and "Pruned 38 calls" in done.stdout
    put(books, result)

    after = contents(books.ledger)
    assert {name for name in before if before[name] != after[name]} == {"calls", "earlier_charges", "meta"}
    assert after["calls"] == {row for row in before["calls"] if row[1] >= at(EDGE) or row[0] == made.id}
    assert not after["earlier_charges"]
    assert "were pruned" in run(meter, "report", "--by=tag:a", "--since=2026-02-01", status=2).stderr


@both
def test_prune_changes_nothing_unless_it_is_safe_and_wanted(meter, books):
    put(books, closed_call("2026-02-01"), closed_call("2026-03-01", "claude-new-1"))
    before = contents(books.ledger)
    for answer in ("n\n", ""):
        assert "--yes" in run(meter, "prune", "--before=2026-03-01", input=answer, status=1).stderr
    assert "1 of these calls have no rate" in run(meter, "prune", f"--before={EDGE}", "--yes", status=1).stderr
    assert "may still be open" in run(meter, "prune", f"--before={day_of(now() + DAY)}", "--yes", status=2).stderr
    assert "cannot read" in run(meter, "prune", "--before=soon", "--yes", status=2).stderr
    assert contents(books.ledger) == before
    assert "Pruned 2 calls" in run(meter, "prune", f"--before={EDGE}", "--yes", "--force").stdout


@both
def test_an_interrupted_prune_is_finished_by_the_next_and_the_edge_never_moves_back(meter, books, monkeypatch):
    monkeypatch.setattr(pruning, "CHUNK_ROWS", 5)
    put(books, *traffic())

    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        pruning.prune(books.ledger, at(EDGE), interrupt)
    run(meter, "check")
    assert "Pruned 31 calls" in run(meter, "prune", f"--before={EDGE}", "--yes").stdout
    run(meter, "prune", "--before=2026-01-01", "--yes")
    with books.ledger.reading() as connection:
        assert pruned_before(connection) == at(EDGE)


@both
def test_a_call_of_a_pruned_day_is_set_aside_and_not_counted_again(meter, books):
    replayed, late = closed_call("2026-03-01"), closed_call("2026-03-01")
    put(books, replayed)
    pruning.prune(books.ledger, at(EDGE))
    leave_in_journal(books, replayed, late, closed_call(EDGE))
    assert "2 records are set aside" in run(meter, "journal", "take-over").stderr
    assert "may be on the books already" in run(meter, "journal", "retry", status=1).stdout
    assert total(meter) == (2, "0.021")

    next(path for path in books.folder.set_aside.iterdir() if replayed.id in path.read_text()).unlink()
    run(meter, "journal", "retry", "--force")
    assert total(meter) == (3, "0.0315")


# Backing up and restoring


@both
def test_a_backup_beside_a_server_restores_and_the_journal_drains_into_it(
    request, meter, new_meter, upstream, books, tmp_path
):
    copy = tmp_path / "it's a copy?.bak"
    meter.serve(upstream.url).post().read()
    saved = meter.call()["id"]
    if meter.database:
        postgres = request.getfixturevalue("postgres")
        assert "pg_dump" in run(meter, "backup", copy, status=1).stderr
        subprocess.run([postgres.bin / "pg_dump", "--format=custom", f"--file={copy}", meter.database], check=True)
    else:
        run(meter, "backup", copy)
        assert stat.S_IMODE(copy.stat().st_mode) == 0o600
    meter.post().read()
    meter.calls(2)
    meter.stop()
    leave_in_journal(books, waiting := closed_call())
    books.ledger.close()

    if meter.database:
        meter = new_meter(postgres.new_database(), meter.data_dir)
        options = ["--single-transaction", "--no-owner", f"--dbname={meter.database}"]
        subprocess.run([postgres.bin / "pg_restore", *options, copy], check=True)
    else:
        for path in meter.data_dir.glob("ledger.db*"):
            path.unlink()
        shutil.copy(copy, meter.data_dir / "ledger.db")
    run(meter, "check")
    assert [call["id"] for call in meter.serve(upstream.url).calls(2)] == [saved, waiting.id]


def test_a_backup_holds_what_was_committed_and_does_not_wait_for_a_writer(meter, books, tmp_path):
    fill_every_table(books)
    committed = contents(books.ledger)
    with books.ledger.writing() as connection:
        connection.execute(schema.calls.delete())
        run(meter, "backup", tmp_path / "copy.db")
    with contextlib.closing(Ledger(parse_url(f"sqlite:///{tmp_path}/copy.db"))) as copy:
        assert contents(copy) == committed


def test_a_backup_replaces_no_file_and_leaves_none_when_it_fails(meter, books, tmp_path):
    put(books, *traffic())
    assert "already there" in run(meter, "backup", books.folder.sqlite, status=1).stderr
    assert "No such file" in run(meter, "backup", tmp_path / "nowhere/copy.db", status=1).stderr
    with books.ledger.reading() as connection:
        page = connection.scalar(sa.text("SELECT rootpage FROM sqlite_master WHERE name = 'calls'"))
    books.ledger.close()
    with books.folder.sqlite.open("r+b") as file:
        file.seek((page - 1) * 4096)
        file.write(b"\xff" * 4096)
    assert "malformed" in run(meter, "backup", tmp_path / "copy.db", status=1).stderr
    assert list(tmp_path.iterdir()) == [meter.data_dir]


# Moving


@pytest.fixture
def target(postgres, books):
    ledger = Ledger(parse_url(address := postgres.new_database()))
    yield ledger, address
    ledger.close()


def indexes(ledger):
    with ledger.reading() as connection:
        return set(connection.scalars(sa.text("SELECT indexdef FROM pg_indexes WHERE schemaname = 'public'")))


def test_move_copies_everything_and_the_journal_follows(meter, books, target, new_meter, upstream):
    ledger, url = target
    ledger.prepare()
    fill_every_table(books)
    old, migrated = contents(books.ledger), indexes(ledger)
    assert "Moved 63 calls" in run(meter, "move", f"--to={url}").stdout
    assert (contents(ledger), indexes(ledger)) == (old, migrated)

    assert "--database" in run(meter, "report", status=1).stderr
    assert "was moved to" in meter.run("serve", "--port=0", "--admin-port=0", check=False).stderr
    journal = Journal(books.folder.journal)
    journal.note(closed_call())
    journal.close()
    moved = new_meter(url, meter.data_dir).serve(upstream.url)
    moved.post().read()
    moved.calls(65)
    run(moved, "check")


def test_move_refuses_a_served_folder_a_used_database_and_other_kinds(tap, books, target, new_meter, tmp_path):
    ledger, url = target
    assert "stop it first" in run(tap, "move", f"--to={url}", status=1).stderr
    tap.stop()
    other = new_meter(url)
    run(other, "customers", "set", "acme", "--markup=5")
    theirs = contents(ledger)
    assert "already holds a ledger" in run(tap, "move", f"--to={url}", status=1).stderr
    assert contents(ledger) == theirs
    assert "postgresql://" in run(tap, "move", f"--to=sqlite:///{tmp_path}/other.db", status=2).stderr
    assert "on PostgreSQL already" in run(other, "move", f"--to={url}", status=1).stderr
    unreachable = run(tap, "move", "--to=postgresql://meter:hunter2@127.0.0.1:9/x", status=1).stderr
    assert "cannot use the database" in unreachable and "hunter2" not in unreachable
    run(tap, "check")


def test_a_killed_move_leaves_the_target_empty(meter, books, target):
    ledger, url = target
    other_id = ledger.prepare()
    fill_every_table(books)
    # The last table's copy waits for this test, so the kill comes when the others are in.
    with ledger.writing() as connection:
        connection.exec_driver_sql(
            "CREATE FUNCTION pause() RETURNS trigger LANGUAGE plpgsql AS "
            "'BEGIN PERFORM pg_advisory_xact_lock(7); RETURN NULL; END';"
            "CREATE TRIGGER pause AFTER INSERT ON ttft_totals EXECUTE FUNCTION pause()"
        )
    with ledger.engine.begin() as connection:
        connection.exec_driver_sql("SELECT pg_advisory_xact_lock(7)")
        with subprocess.Popen([COMMAND, "move", f"--to={url}"], env=meter.env()) as process:
            try:
                waiting = sa.text("SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND NOT granted")
                eventually(lambda: connection.scalar(waiting), 60)
            finally:
                process.send_signal(signal.SIGKILL)
    assert ledger.prepare() == other_id
    assert [name for name, rows in contents(ledger).items() if rows] == ["meta"]
    assert "Moved 63 calls" in run(meter, "move", f"--to={url}").stdout


def test_a_move_cut_short_after_its_commit_is_finished_only_if_nothing_has_changed(meter, books, target, monkeypatch):
    put(books, *traffic())
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(moving.bulk, "insert", lambda *_: 1 / 0)
        moving.move(books, target[0])
    execute(books, "UPDATE calls SET duration_ms = duration_ms + 1")
    assert "`calls` differs" in run(meter, "move", f"--to={target[1]}", status=1).stderr
    execute(books, "UPDATE calls SET duration_ms = duration_ms - 1")
    assert "Moved 60 calls" in run(meter, "move", f"--to={target[1]}").stdout


def test_a_value_that_postgresql_refuses_moves_nothing(meter, books, target):
    put(books, *traffic())
    execute(books, "UPDATE calls SET status = 1 << 40")
    assert "cannot copy `calls`" in run(meter, "move", f"--to={target[1]}", status=1).stderr
    assert not call_ids(target[0])
    run(meter, "check")


# The journal


@both
def test_take_over_books_a_dead_machines_calls_once(meter, books, new_meter, tmp_path):
    booked, waiting, still_open = closed_call(), closed_call(), closed_call(outcome=None)
    put(books, booked)
    leave_in_journal(books, booked, waiting, still_open)
    database = meter.database or f"sqlite:///{books.folder.sqlite}"
    rescued = new_meter(
        database, shutil.copytree(meter.data_dir, tmp_path / "mounted", ignore=lambda *_: ["ledger.db"])
    )
    assert "Booked 2 calls" in run(rescued, "journal", "take-over").stdout
    assert not list((rescued.data_dir / "journal").iterdir())
    assert "Booked 0 calls" in run(meter, "journal", "take-over").stdout
    assert call_ids(books.ledger) == {booked.id, waiting.id, still_open.id}


def test_a_copy_of_the_ledger_gets_the_journal_only_by_take_over(meter, books, tmp_path):
    books.ledger.prepare()
    run(meter, "backup", tmp_path / "copy.db")
    leave_in_journal(books, closed_call(), closed_call(outcome=None))
    copy = f"--database=sqlite:///{tmp_path}/copy.db"
    assert "some calls are not booked" in run(meter, "check", copy).stderr
    assert "Booked 2 calls" in run(meter, "journal", "take-over", copy).stdout


def test_a_journal_is_not_handed_to_a_database_that_cannot_be_reached(meter, books):
    leave_in_journal(books, closed_call())
    before = books.folder.binding()
    options = ("--port=0", "--admin-port=0", "--upstream=http://127.0.0.1:9", "--database=postgresql://127.0.0.1:9/x")
    assert f"belongs to the ledger at {books.folder.sqlite}" in meter.run("serve", *options, check=False).stderr
    assert books.folder.binding() == before


def test_a_moved_ledger_takes_no_more_calls(tap, books, target, new_meter, upstream):
    tap.post().read()
    tap.calls(1)
    other = new_meter(f"sqlite:///{books.folder.sqlite}")
    assert "--data-dir" in run(other, "move", f"--to={target[1]}", status=1).stderr
    other.serve(upstream.url).stop()
    run(other, "move", f"--to={target[1]}")
    tap.post().read()
    tap.stop()
    assert "was moved to" in tap.log and "some calls are not booked" in tap.log
    run(tap, "journal", "take-over", f"--database={target[1]}")
    assert len(call_ids(target[0])) == 2


def test_a_stopping_server_books_a_backlog_that_takes_a_while(meter, books, upstream, tmp_path):
    leave_in_journal(books, *(closed_call() for _ in range(20_000)))
    (tmp_path / "sitecustomize.py").write_text(
        "import time, meter.ledger.bookkeeper as keeper\n"
        "book = keeper.book\n"
        "keeper.book = lambda ledger, prices, calls: time.sleep(len(calls) / 2500) or book(ledger, prices, calls)\n"
    )
    meter.serve(upstream.url, PYTHONPATH=tmp_path).stop()
    assert len(call_ids(books.ledger)) == 20_000 and "not booked" not in meter.log


def test_root_leaves_a_folder_usable_by_its_owner(meter, books, target):
    if os.geteuid():
        pytest.skip("needs root")
    books.ledger.prepare()
    os.chown(meter.data_dir, 12345, 12345)
    run(meter, "move", f"--to={target[1]}")
    assert {(meter.data_dir / name).stat().st_uid for name in ("folder.json", "server.lock", "books.lock")} == {12345}


def test_an_empty_database_is_not_taken_for_a_ledger(meter, target):
    assert "there is no ledger" in run(meter, "check", f"--database={target[1]}", status=1).stderr


def test_a_servers_price_file_that_is_gone_is_named_as_such(meter, books, tmp_path):
    books.folder.bind(None, books.ledger.prepare(), tmp_path / "gone.toml")
    assert "last server, is gone; give --prices" in run(meter, "report", status=1).stderr


def test_take_over_refuses_a_served_folder(tap):
    assert "a server is using" in run(tap, "journal", "take-over", "--force", status=1).stderr


def test_take_over_drains_into_another_ledger_only_by_force(meter, books, target, new_meter):
    leave_in_journal(books, call := closed_call())
    elsewhere = new_meter(target[1], meter.data_dir)
    assert "--force" in run(elsewhere, "journal", "take-over", status=1).stderr
    assert not call_ids(target[0])
    assert "Booked 1 calls" in run(elsewhere, "journal", "take-over", "--force").stdout
    assert (call_ids(target[0]), call_ids(books.ledger)) == ({call.id}, set())
    assert books.folder.binding().ledger == target[0].prepare()


@both
def test_retry_books_what_it_can_and_names_the_rest(meter, books):
    refused = closed_call(stop_reason="odd")
    execute(books, "CREATE UNIQUE INDEX picky ON calls (stop_reason)")
    put(books, closed_call(stop_reason="odd"))
    leave_in_journal(books, refused)
    assert "Booked 0 calls" in run(meter, "journal", "take-over").stdout
    books.folder.put_aside("damaged", records.to_line(records.CLOSED, closed_call())[:-9])

    first = run(meter, "journal", "retry", status=1)
    assert refused.id in first.stdout
    assert "refused the data" in first.stdout and "damaged, so" in first.stdout and "2 records" in first.stderr
    execute(books, "DROP INDEX picky")
    assert "1 set-aside calls are now on the books" in run(meter, "journal", "retry", status=1).stdout
    assert refused.id in call_ids(books.ledger)
    (damaged,) = books.folder.set_aside.iterdir()
    damaged.unlink()
    run(meter, "journal", "retry")


# A newer meter's data


def stored_bytes(folder):
    """Lock files are empty, and hold nothing."""
    return {path: data for path in Path(folder).rglob("*") if path.is_file() and (data := path.read_bytes())}


@both
@pytest.mark.parametrize("newer", ["ledger", "segment", "binding"])
def test_what_a_newer_meter_wrote_is_refused_untouched(meter, books, tmp_path, newer):
    put(books, *traffic())
    leave_in_journal(books, closed_call())
    if newer == "ledger":
        execute(books, "UPDATE alembic_version SET version_num = '9999'")
    elif newer == "segment":
        segment = min(books.folder.journal.glob("*/*.v1"))
        segment.rename(segment.with_suffix(".v2"))
    else:
        binding = meter.data_dir / "folder.json"
        binding.write_text(json.dumps(json.loads(binding.read_text()) | {"format": 2}))
    rows = contents(books.ledger)
    books.ledger.close()
    files = stored_bytes(meter.data_dir)

    served = meter.run("serve", "--port=0", "--admin-port=0", check=False)
    assert served.returncode == 1 and "newer meter" in served.stderr
    commands = [
        *(["report"], ["keys", "create", "a"], ["reprice", "--yes"], ["check", "--rebuild"]),
        *(["prune", f"--before={EDGE}", "--yes"], ["backup", tmp_path / "copy.db"]),
        *(["move", "--to=postgresql://127.0.0.1:9/x"], ["journal", "take-over", "--force"], ["journal", "retry"]),
    ]
    for command in commands:
        assert "newer meter" in run(meter, *command, status=1).stderr
    assert stored_bytes(meter.data_dir) == files
    assert contents(books.ledger) == rows
