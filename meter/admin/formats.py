"""Numbers and times as the page writes them."""

from collections.abc import Mapping
from datetime import datetime, tzinfo
from decimal import Decimal
from typing import Any

from meter.admin.window import is_midnight
from meter.ledger.report import CAVEATS
from meter.ledger.schema import TOKEN_FIELDS
from meter.ledger.times import DAY, HOUR, to_datetime
from meter.pricing.money import readable


def count(number: int | None) -> str:
    return "unknown" if number is None else f"{number:,}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def share(part: int, whole: int) -> str:
    """Only none is 0%, and only all is 100%."""
    if not whole:
        return "-"
    if part in (0, whole):
        return f"{part / whole:.0%}"
    return "<0.1%" if part / whole < 0.001 else ">99.9%" if part / whole > 0.999 else f"{part / whole:.1%}"


def change(now: int, before: int) -> str:
    if not before:
        return "new" if now else "-"
    ratio = now / before
    return f"\u00d7{ratio:,.0f}" if ratio >= 10 else f"{ratio - 1:+.1%}".replace("-", "\u2212")


def duration(milliseconds: int | None) -> str:
    if milliseconds is None:
        return "-"
    if milliseconds < 1000:
        return f"{milliseconds} ms"
    minutes, seconds = divmod(round(milliseconds / 1000), 60)
    return f"{milliseconds / 1000:.3g} s" if minutes < 2 else f"{minutes:,} min {seconds} s"


def length(span: int) -> str:
    return counted(round(span / DAY), "day") if span >= 2 * DAY else counted(round(span / HOUR), "hour")


def axis_dollars(dollars: float) -> str:
    amount = Decimal(f"{dollars:.6g}")
    return f"${amount:,.2f}" if amount.as_tuple().exponent == -1 else f"${amount:,f}"


def roughly(dollars: str) -> str:
    return f"${Decimal(dollars):,.0f}" if Decimal(dollars) >= 100 else readable(dollars)


def prompt_tokens(row: Mapping[str, Any]) -> int | None:
    """Plain input, cache reads and cache writes together."""
    return None if row["input_tokens"] is None else sum(row[name] for name in TOKEN_FIELDS[:4])


def caveats(row: Mapping[str, Any]) -> str:
    return ", ".join(f"{row[name]:,} {name.replace('_', ' ')}" for name in CAVEATS if row[name] > 0)


def clock(rfc3339: str, zone: tzinfo) -> str:
    return f"{datetime.fromisoformat(rfc3339).astimezone(zone):%Y-%m-%d %H:%M:%S}"


def span(since: int | None, until: int | None, zone: tzinfo) -> str:
    """Whole days are given first to last, so the end is the day before `until`."""
    whole_days = all(is_midnight(edge, zone) for edge in (since, until) if edge is not None)
    form = "{0:%a} {0.day} {0:%b %Y}" + ", {0:%H:%M}" * (not whole_days)
    first = None if since is None else form.format(to_datetime(since, zone))
    last = None if until is None else form.format(to_datetime(until - whole_days, zone))
    if not (first and last):
        return f"Since {first}" if first else f"Up to {last}" if last else "All time"
    return first if first == last else f"{first} to {last.removeprefix(first.partition(',')[0] + ', ')}"
