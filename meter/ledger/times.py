"""Times as the ledger stores them (microseconds since 1970) and as people type them."""

import contextlib
import re
import time
from collections.abc import Iterator
from datetime import UTC, date, datetime, timedelta, timezone, tzinfo
from functools import lru_cache
from zoneinfo import ZoneInfo, available_timezones

from meter.errors import BadInput

SECOND = 10**6
QUARTER_HOUR = 900 * SECOND
HOUR = 3600 * SECOND
DAY = 24 * HOUR
END_OF_TIME = 2**62

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_AGO = re.compile(r"(\d{1,6}) ?(s|m|h|d|w|sec|second|min|minute|hour|day|week)(?:(?<=...)s)?(?: ago)?")
_UNITS = {"s": SECOND, "m": 60 * SECOND, "h": HOUR, "d": DAY, "w": 7 * DAY}
_DATE_SPELLINGS = (
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%Y/%m/%d %H:%M", "%Y-%m", "%Y/%m"),
    *("%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%b %d %Y", "%B %d %Y", "%b %Y", "%B %Y"),
)
_OFFSET = re.compile(r"(?:utc|gmt)?([+-])(0?\d|1[0-4])(?::?([0-5]\d))?")


def now() -> int:
    return time.time_ns() // 1000


def to_micros(moment: datetime) -> int:
    return (moment - _EPOCH) // _MICROSECOND


def to_datetime(micros: int, zone: tzinfo = UTC) -> datetime:
    return (_EPOCH + micros * _MICROSECOND).astimezone(zone)


def rfc3339(micros: int) -> str:
    return (_EPOCH + micros * _MICROSECOND).isoformat(timespec="microseconds")[:-6] + "Z"


def day_of(micros: int) -> date:
    return _numbered_day(micros // DAY)


@lru_cache(1024)
def _numbered_day(number: int) -> date:
    return _EPOCH.date() + timedelta(number)


def start_of_day(day: date, zone: tzinfo = UTC) -> int:
    return to_micros(datetime(day.year, day.month, day.day, tzinfo=zone))


def start_of_month(micros: int, zone: tzinfo = UTC, months_on: int = 0) -> int:
    local = to_datetime(micros, zone)
    year, month = divmod(local.year * 12 + local.month - 1 + months_on, 12)
    return start_of_day(date(year, month + 1, 1), zone)


def offset_at(micros: int, zone: tzinfo) -> int:
    return (to_datetime(micros, zone).utcoffset() or timedelta()) // _MICROSECOND


def steady_stretches(since: int, until: int, zone: tzinfo) -> Iterator[tuple[int, int, int]]:
    """Split a range where the zone's clocks change, as (since, until, offset from UTC)."""
    while since < until:
        offset, same = offset_at(since, zone), since
        while same < until - 1 and offset_at(probe := min(same + 7 * DAY, until - 1), zone) == offset:
            same = probe
        end = until if same == until - 1 else probe
        while end - same > 1:
            middle = (same + end) // 2
            same, end = (middle, end) if offset_at(middle, zone) == offset else (same, middle)
        yield since, end, offset
        since = end


def parse_zone(text: str | None) -> tzinfo:
    wanted = (text or "").strip().lower()
    if wanted in ("", "utc", "z"):
        return UTC
    if offset := _OFFSET.fullmatch(wanted):
        size = timedelta(hours=int(offset[2]), minutes=int(offset[3] or 0))
        return timezone(-size if offset[1] == "-" else size)
    with contextlib.suppress(KeyError, ValueError, OSError):
        return ZoneInfo(str(text).strip())
    for name in available_timezones():
        if name.lower() == wanted.replace(" ", "_"):
            return ZoneInfo(name)
    raise BadInput("tz", f"no time zone is called {text!r}; try a name like Europe/Berlin, or +05:30")


def parse_time(name: str, text: str, zone: tzinfo = UTC) -> int:
    """`name` is the option that carried `text`. A time with no offset of its own is read in `zone`."""
    typed = " ".join(text.lower().split())
    if typed == "now":
        return now()
    if typed in ("today", "yesterday"):
        return start_of_day(datetime.now(zone).date() - timedelta(typed == "yesterday"), zone)
    if ago := _AGO.fullmatch(typed):
        return max(0, now() - int(ago[1]) * _UNITS[ago[2][0]])
    if moment := _parse_moment(typed, zone):
        if not 1970 <= moment.year < 9000:
            raise BadInput(name, f"{text!r} is not between the years 1970 and 8999")
        return to_micros(moment)
    if re.fullmatch(r"\d\d?[-/.]\d\d?[-/.]\d{2,4}", typed):
        raise BadInput(name, f"{text!r} could be day first or month first; write it like 2027-01-04")
    raise BadInput(name, f"cannot read {text!r} as a time; try 2027-01-04, 7d, 12h or 2027-01-04T09:30:00Z")


def _parse_moment(typed: str, zone: tzinfo) -> datetime | None:
    with contextlib.suppress(ValueError):
        # In a URL, an offset's plus sign arrives as a space.
        moment = datetime.fromisoformat(re.sub(r"(:[\d.]+) (\d\d:\d\d)$", r"\1+\2", typed.upper()))
        return moment if moment.tzinfo else moment.replace(tzinfo=zone)
    for spelling in _DATE_SPELLINGS:
        with contextlib.suppress(ValueError):
            return datetime.strptime(typed.replace(",", ""), spelling).replace(tzinfo=zone)
    return None
