import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from meter.ledger import journal as writing
from meter.ledger import records
from meter.ledger.follower import Follower, backlog, sweep, writers
from meter.ledger.journal import Journal
from meter.ledger.times import SECOND, now
from tests.support.calls import closed_call


@pytest.fixture(autouse=True)
def small_files(monkeypatch):
    for name, size in (("SEGMENT_BYTES", 1000), ("SPARE_BYTES", 4096), ("ROOM_TO_RESUME", 1)):
        monkeypatch.setattr(writing, name, size)


def followed(folder, name="ledger", damage=None):
    taken, follower = [], Follower(folder, name, (damage if damage is not None else []).append)
    while follower.follow(taken.extend):
        pass
    return taken


def open_call(journal):
    call = closed_call(outcome=None)
    assert journal.try_to_open(call)
    return call


def close(journal, call):
    call.outcome = "complete"
    journal.note(call)


def test_an_open_call_is_interrupted_only_once_its_writer_is_dead(tmp_path):
    journal = Journal(tmp_path)
    call = open_call(journal)
    assert followed(tmp_path) == []
    journal.close()
    assert followed(tmp_path) == [replace(call, outcome="interrupted")]
    assert followed(tmp_path) == []


def test_files_stay_until_every_follower_has_passed(tmp_path):
    journal = Journal(tmp_path)
    journal.note(call := closed_call())
    journal.close()
    for name in records.FOLLOWERS:
        sweep(tmp_path)
        assert followed(tmp_path, name) == [call]
    sweep(tmp_path)
    assert os.listdir(tmp_path) == []


def test_what_was_not_taken_comes_again(tmp_path):
    journal = Journal(tmp_path)
    journal.note(call := closed_call(now() - 101 * SECOND))
    with pytest.raises(ZeroDivisionError):
        Follower(tmp_path, "ledger").follow(lambda calls: 1 / 0)
    assert backlog(tmp_path).size > 0 and 100 <= backlog(tmp_path).age < 200
    assert followed(tmp_path) == [call]
    assert (backlog(tmp_path).size, backlog(tmp_path).age) == (0, 0)
    journal.close()


def test_half_a_line_of_a_live_writer_is_waited_for(tmp_path):
    journal, line, damage = Journal(tmp_path), records.to_line(records.CLOSED, call := closed_call()), []
    with records.segment_path(writers(tmp_path)[0], 1).open("ab", buffering=0) as segment:
        segment.write(line[:50])
        assert followed(tmp_path, damage=damage) == []
        segment.write(line[50:])
    assert followed(tmp_path, damage=damage) == [call] and not damage
    journal.close()


def test_a_writer_whose_folder_is_deleted_makes_another(tmp_path):
    journal = Journal(tmp_path)
    call = open_call(journal)
    for path in writers(tmp_path)[0].iterdir():
        path.unlink()
    writers(tmp_path)[0].rmdir()
    journal.tend()
    close(journal, call)
    assert followed(tmp_path) == [call]
    journal.close()


@given(st.lists(st.sampled_from(["open", "open", "close", "tend", "follow", "die"]), max_size=60), st.randoms())
def test_any_history_yields_each_call_once(steps, random):
    with tempfile.TemporaryDirectory() as name:
        folder, still_open, wanted = Path(name), [], {}
        journal, seen = Journal(folder), {follower: [] for follower in records.FOLLOWERS}
        lasting = {follower: Follower(folder, follower) for follower in records.FOLLOWERS}
        for step in [*steps, "die"]:
            if step == "open":
                still_open.append(open_call(journal))
                wanted[still_open[-1].id] = "interrupted"
            elif step == "close" and still_open:
                close(journal, call := still_open.pop(random.randrange(len(still_open))))
                wanted[call.id] = "complete"
            elif step == "tend":
                journal.tend()
            elif step == "follow":
                follower = random.choice(records.FOLLOWERS)
                random.choice([lasting[follower], Follower(folder, follower)]).follow(seen[follower].extend)
                sweep(folder)
            elif step == "die":
                journal.close()
                journal, still_open = Journal(folder), []
        journal.close()
        for follower, calls in seen.items():
            calls += followed(folder, follower)
            assert sorted((call.id, call.outcome) for call in calls) == sorted(wanted.items())


@given(st.integers(0, 10**6), st.binary(min_size=1, max_size=40), st.booleans())
def test_damage_costs_only_the_records_that_it_touches(place, noise, torn):
    with tempfile.TemporaryDirectory() as name:
        folder, damage = Path(name), []
        journal, calls = Journal(folder), [closed_call() for _ in range(2)]
        lines = [records.to_line(records.CLOSED, call) for call in calls]
        journal.close()
        whole = b"".join(lines)
        place %= len(whole)
        spoilt = whole[:place] + (b"" if torn else noise + whole[place + len(noise) :])
        records.segment_path(writers(folder)[0], 1).write_bytes(spoilt)
        taken = followed(folder, damage=damage)
        intact = [call for call, line in zip(calls, lines, strict=True) if line in spoilt]
        assert all(call in calls for call in taken) and all(call in taken for call in intact)
        accounted_for = [*(records.to_line(records.CLOSED, call)[:-1] for call in taken), *damage]
        assert sum(map(len, accounted_for)) == len(spoilt.replace(b"\n", b""))
        assert len(taken) == 2 or damage or spoilt.rstrip(b"\n") in (b"", lines[0][:-1])


def test_a_call_whose_ending_is_damaged_still_gets_a_row(tmp_path):
    journal, damage = Journal(tmp_path), []
    close(journal, call := open_call(journal))
    for _ in range(5):
        journal.note(closed_call())
    journal.tend()
    first = records.segment_path(writers(tmp_path)[0], 1)
    first.write_bytes(first.read_bytes().replace(b'"complete"', b'"cOmplete"', 1))
    assert replace(call, outcome="interrupted") in followed(tmp_path, damage=damage) and len(damage) == 1
    journal.close()
