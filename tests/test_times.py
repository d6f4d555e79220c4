from datetime import UTC, timedelta, timezone
from zoneinfo import ZoneInfo

import pytest

from meter.errors import BadInput
from meter.ledger.times import DAY, HOUR, SECOND, now, parse_time, parse_zone
from tests.support.calls import at

BERLIN = ZoneInfo("Europe/Berlin")


@pytest.mark.parametrize(
    "typed",
    [
        *("2027-01-01", " 2027-1-1 ", "2027/01/01", "20270101", "2027-01", "1 Jan 2027", "JANUARY 1, 2027"),
        *("2027-01-01 00:00", "2026-12-31t23:00:00z", "2027-01-01T01:00:00+02:00", "2027-01-01T01:00:00 02:00"),
    ],
)
def test_one_moment_as_people_type_it(typed):
    assert parse_time("since", typed, BERLIN) == at("2026-12-31T23:00")


@pytest.mark.parametrize(
    ("typed", "ago"), [("7d", 7 * DAY), ("12H", 12 * HOUR), ("2 weeks ago", 14 * DAY), ("30m", HOUR // 2)]
)
def test_times_counted_back(typed, ago):
    assert parse_time("since", typed) == pytest.approx(now() - ago, abs=30 * SECOND)


@pytest.mark.parametrize(
    ("typed", "said"),
    [
        ("01/02/2027", "day first"),
        ("soon", "cannot read"),
        ("5ms", "cannot read"),
        ("2027-02-30", "cannot read"),
        ("0001-01-01", "1970"),
    ],
)
def test_times_that_cannot_be_read(typed, said):
    with pytest.raises(BadInput, match=f"since: .*{said}"):
        parse_time("since", typed)


def test_zones():
    assert [parse_zone(name) for name in ("utc", "europe/berlin", "-03:30")] == [
        UTC,
        BERLIN,
        timezone(-timedelta(hours=3.5)),
    ]
    for name in ("Mars/Olympus", "../../etc/passwd", "Europe", "a\0"):
        with pytest.raises(BadInput, match="tz: "):
            parse_zone(name)
