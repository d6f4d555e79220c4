"""Judging the gaps between the ledger and Anthropic's reports, and naming their likely causes."""

import re
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import Any

from meter.billing.reconcile_sides import WEB_SEARCH, Place, Side, Sides
from meter.errors import BadInput
from meter.ledger.selection import Selection
from meter.ledger.times import DAY, day_of, now, start_of_month
from meter.pricing.money import TYPED_DOLLARS, from_usd, usd

FIELDS = (
    *("day", "model", "key", "ledger_usd", "anthropic_usd", "gap_usd"),
    *("ledger_quantity", "anthropic_quantity", "status", "cause"),
)
CAUSES = {
    "bypassed": "Anthropic counted traffic that bypassed meter",
    "estimated": "meter estimated calls whose final count never came",
    "unknown": "meter could not read the usage of some calls",
    "unpriced": "calls have no rate yet; add one, then run `meter reprice`",
    "rate": "the counts agree, so a rate differs; correct it, then run `meter reprice`",
    "discount": "the ledger has list prices, and Anthropic gave a discount; set a `factor` in a price file",
    "batch": "a batch's results have not all passed through meter; fetch them",
    "not metered": "meter does not read this kind of charge",
    "unlisted key": "this organization does not list the key",
    "not reported": "the ledger has usage that Anthropic does not report",
    "not in yet": "Anthropic's data is not in yet for the latest calls; run this again later",
    "other day": "the opposite gap is on the next or previous day; meter dates calls and batches by their start",
}

_TOLERANCE = re.compile(TYPED_DOLLARS + r"|(?P<percent>\d{1,3}(\.\d{1,6})?) ?%")


@dataclass(frozen=True)
class Tolerance:
    """An amount, or else a share of Anthropic's."""

    pico: int
    share: Fraction

    @classmethod
    def parse(cls, typed: str) -> Tolerance:
        if not (found := _TOLERANCE.fullmatch(typed.strip())):
            raise BadInput("tolerance", f"{typed!r} is not dollars such as 0.50, or a share such as 1%")
        return cls(from_usd(Decimal(found["usd"] or 0)), Fraction(found["percent"] or 0) / 100)

    def allows(self, ours: int, theirs: int) -> bool:
        return abs(theirs - ours) <= self.pico + self.share * abs(theirs)


@dataclass(frozen=True)
class Reconciliation:
    rows: list[dict[str, Any]]
    total: dict[str, str | None]
    agrees: bool


def whole_days(selection: Selection) -> tuple[int, int]:
    """The UTC days that the range touches, up to today. By default, from the start of the month."""
    until = -(-min(now() + 1 if selection.until is None else selection.until, now() + 1) // DAY) * DAY
    since = start_of_month(until - 1) if selection.since is None else selection.since // DAY * DAY
    if since >= until:
        raise BadInput("since", "is in the future")
    return since, until


def reconcile(sides: Sides, tolerance: Tolerance) -> Reconciliation:
    """It agrees if every row is within the tolerance, and so is their sum. Gaps that time explains do not count."""
    pairs = {place: (sides.ours[place], sides.theirs[place]) for place in sorted({*sides.ours, *sides.theirs})}
    causes = {place: _cause(sides, place, tolerance) for place, (a, b) in pairs.items() if a.cost != b.cost}
    past = {place for place in causes if not tolerance.allows(pairs[place][0].cost, pairs[place][1].cost)}
    for place in sorted(past):
        after = place._replace(day=place.day + DAY)
        if after in past and {causes[place], causes[after]} <= {"bypassed", "not reported", "not in yet"}:
            both_days = (first.cost + second.cost for first, second in zip(pairs[place], pairs[after], strict=True))
            if tolerance.allows(*both_days):
                causes[place] = causes[after] = "other day"

    rows = []
    for place, (ours, theirs) in pairs.items():
        if ours.cost or theirs.cost or _is_partial(ours):
            cause = causes.get(place)
            status = "ok" if place not in past else "timing" if cause in ("not in yet", "other day") else "gap"
            quantity = None if _is_partial(ours) and not ours.quantities.total() else ours.quantities.total()
            rows.append(
                {"day": str(day_of(place.day)), "model": place.model or None}
                | {"key": sides.names.get(place.key, place.key) or None, **_amounts([(ours, theirs)])}
                | {"ledger_quantity": quantity, "anthropic_quantity": theirs.quantities.total()}
                | {"status": status, "cause": cause}
            )
    settled = [pair for place, pair in pairs.items() if causes.get(place) != "not in yet"]
    agrees = all(row["status"] != "gap" for row in rows) and tolerance.allows(*_costs(settled))
    return Reconciliation(rows, _amounts(list(pairs.values())), agrees)


def _cause(sides: Sides, place: Place, tolerance: Tolerance) -> str:
    ours, theirs = sides.ours[place], sides.theirs[place]
    gap = theirs.cost - ours.cost
    differing = {
        kind for kind in ours.quantities | theirs.quantities if ours.quantities[kind] != theirs.quantities[kind]
    }
    # A call that could not be read may name no model.
    unknown = ours.calls["unknown"] or sides.ours[place._replace(model="")].calls["unknown"]
    more_requests = theirs.calls["requests"] > ours.calls["requests"]
    if gap < 0 and place.key not in sides.in_organization:
        return "unlisted key"
    if not ours.quantities and place.model != WEB_SEARCH and place.model[:1] in ("", "("):
        return "not metered"
    if 0 < -gap <= sides.recent_cost[place.day, place.key] and (differing or not (theirs.cost and sides.in_step)):
        return "not in yet"
    if not differing:
        discounted = theirs.cost < theirs.list_cost and tolerance.allows(ours.cost, theirs.list_cost)
        return "discount" if discounted else "rate"
    if gap > 0 and (place.day, place.key) in sides.outstanding:
        return "batch"
    if gap > 0 and ours.calls["unpriced"] and not more_requests:
        return "unpriced"
    if gap > 0 and unknown and not (more_requests and ours.calls["unknown"]):
        return "unknown"
    if ours.calls["estimated"] and (differing == {"output"} or theirs.calls["requests"] == ours.calls["requests"]):
        return "estimated"
    return "bypassed" if gap > 0 else "not reported"


def _is_partial(ours: Side) -> bool:
    return bool(ours.calls["unpriced"] or ours.calls["unknown"])


def _costs(pairs: list[tuple[Side, Side]]) -> tuple[int, int]:
    return sum(ours.cost for ours, _ in pairs), sum(theirs.cost for _, theirs in pairs)


def _amounts(pairs: list[tuple[Side, Side]]) -> dict[str, str | None]:
    ours, theirs = _costs(pairs)
    unknown = not ours and any(_is_partial(side) for side, _ in pairs)
    return {"ledger_usd": None if unknown else usd(ours), "anthropic_usd": usd(theirs), "gap_usd": usd(theirs - ours)}
