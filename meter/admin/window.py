"""The overview's range of time: what to compare it with, and how to cut it into bars."""

from dataclasses import dataclass
from datetime import timedelta, tzinfo

from meter.ledger.times import DAY, HOUR, QUARTER_HOUR, offset_at, start_of_day, start_of_month, to_datetime

# Each is an hour over, for a change of the clocks.
_LONGEST = {"hour": 3 * DAY + HOUR, "day": 124 * DAY + HOUR}


@dataclass(frozen=True)
class Window:
    since: int
    until: int
    zone: tzinfo

    def before(self, now: int) -> Window:
        """The period before. One that is still running is compared with as much of that as has passed of it."""
        if all(edge == start_of_month(edge, self.zone) for edge in (self.since, self.until)):
            first, last = to_datetime(self.since, self.zone), to_datetime(self.until, self.zone)
            since = start_of_month(self.since, self.zone, (first.year - last.year) * 12 + first.month - last.month)
        elif all(is_midnight(edge, self.zone) for edge in (self.since, self.until)):
            first_day, last_day = (to_datetime(edge, self.zone).date() for edge in (self.since, self.until))
            since = start_of_day(first_day - (last_day - first_day), self.zone)
        else:
            since = 2 * self.since - self.until
        # To the nearest quarter hour, where the rollups answer.
        as_far = (since + now - self.since + QUARTER_HOUR // 2) // QUARTER_HOUR * QUARTER_HOUR
        return Window(since, min(as_far, self.since) if now < self.until else self.since, self.zone)

    @property
    def period(self) -> str:
        """What one bar stands for."""
        return next((name for name, most in _LONGEST.items() if self.until - self.since <= most), "month")

    def edges(self) -> list[int]:
        """Where each bar starts, and where the last one ends."""
        edges = [self.since]
        while edges[-1] < self.until:
            edges.append(min(self.until, end_of(self.period, edges[-1], self.zone)))
        return edges


def end_of(period: str, moment: int, zone: tzinfo) -> int:
    if period == "month":
        return start_of_month(moment, zone, 1)
    if period == "day":
        return start_of_day(to_datetime(moment, zone).date() + timedelta(1), zone)
    return moment + HOUR - (moment + offset_at(moment, zone)) % HOUR


def is_midnight(moment: int, zone: tzinfo) -> bool:
    return moment == start_of_day(to_datetime(moment, zone).date(), zone)


def presets(now: int, zone: tzinfo) -> dict[str, tuple[str | None, str | None]]:
    """Values for `since` and `until`. Whole days need no rows, so they are quick and outlive pruning."""
    today = to_datetime(now, zone).date()
    year_ago, last_month, this_month = (typed(start_of_month(now, zone, back), zone) for back in (-11, -1, 0))
    return {
        "Today": ("today", None),
        "7 days": (str(today - timedelta(6)), None),
        "30 days": (str(today - timedelta(29)), None),
        "This month": (None, None),
        "Last month": (last_month, this_month),
        "12 months": (year_ago, None),
    }


def typed(moment: int, zone: tzinfo) -> str:
    """The moment as one would give it to `since` or `until`."""
    local = to_datetime(moment, zone)
    return str(local.date()) if is_midnight(moment, zone) else local.isoformat()
