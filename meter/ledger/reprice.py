"""Pricing booked calls again, from the usage that the ledger keeps."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from meter.ledger import bulk, listing, rollups
from meter.ledger.amending import amending, correct_rollups
from meter.ledger.call import Call, settle
from meter.ledger.database import Ledger, pruned_before
from meter.ledger.rows import CHARGE_FIELDS, Row, charge_fields, lines_of, to_json, usage_of
from meter.ledger.schema import calls, earlier_charges
from meter.ledger.selection import Selection
from meter.ledger.times import now
from meter.pricing.charge import Line
from meter.pricing.table import PriceTable

_REPRICED = ("report_model", "usage_basis", *Row._fields[CHARGE_FIELDS], "lines")


class _Change(NamedTuple):
    old: Row
    new: Row

    @property
    def of_charge(self) -> bool:
        return self.old.lines != self.new.lines or self.old[CHARGE_FIELDS] != self.new[CHARGE_FIELDS]


@dataclass
class Changed:
    """Sums over changed calls, in pico-dollars. An amount is None if none of them has a price."""

    calls: int = 0
    newly_priced: int = 0
    before: int | None = None
    after: int | None = None

    @property
    def change(self) -> int | None:
        return None if self.after is None else self.after - (self.before or 0)

    def add(self, old_cost: int | None, new_cost: int | None) -> None:
        self.calls += 1
        if old_cost is not None:
            self.before = (self.before or 0) + old_cost
        if new_cost is not None:
            self.after = (self.after or 0) + new_cost
            self.newly_priced += old_cost is None


@dataclass
class Repricing:
    pruned_before: int
    examined: int = 0
    by_model: dict[str, Changed] = field(default_factory=lambda: defaultdict(Changed))
    total: Changed = field(default_factory=Changed)
    still_unpriced: int = 0
    kept: int = 0
    """Priced calls that this table has no rate for. They keep their charge."""
    overtaken: int = 0
    """Calls that another job repriced or pruned between this one's reading and writing."""


def reprice(
    ledger: Ledger,
    prices: PriceTable,
    selection: Selection,
    apply: bool,
    advance: Callable[[int], None] = lambda calls: None,
) -> Repricing:
    """Each page of calls is changed in one transaction, so the books agree wherever this stops."""
    with ledger.reading() as connection:
        found = Repricing(pruned_before(connection))
    for page in listing.pages(ledger, replace(selection, since=max(selection.since or 0, found.pruned_before))):
        changes = []
        for old in page.rows:
            new = _priced_again(old, prices)
            if new.cost_micro is None and old.cost_micro is not None:
                found.kept += 1
                continue
            found.still_unpriced += new.cost_micro is None and new.usage_basis != "unknown"
            if new != old:
                changes.append(_Change(old, new))
        made = _write(ledger, changes) if apply and changes else changes
        found.examined += len(page.rows)
        found.overtaken += len(changes) - len(made)
        for old, new in made:
            for changed in (found.by_model[new.report_model], found.total):
                changed.add(old.cost, new.cost)
        advance(len(page.rows))
    return found


def _priced_again(row: Row, prices: PriceTable) -> Row:
    if not row.model and (name := prices.name_of(row.requested_model)):
        row = row._replace(report_model=name)
    if row.usage is None:
        return row
    call = Call(row.id, row.started_at, "", requested_model=row.requested_model, model=row.model)
    call.usage = usage_of(row.usage)
    charge, basis = settle(call, prices)
    fields, lines = charge_fields(charge), charge.lines if charge else []
    values: list[Any] = list(row)
    if fields == tuple(values[CHARGE_FIELDS]) and _figures(lines) == _figures(lines_of(row.lines)):
        return row
    values[CHARGE_FIELDS] = fields
    return Row._make(values)._replace(usage_basis=basis, lines=to_json(lines))


def _figures(lines: list[Line]) -> list[tuple[Any, ...]]:
    """All but `basis`, whose wording changes with a file's name or an entry's dates."""
    return [(line.model, line.kind, line.quantity, line.rate) for line in lines]


def _write(ledger: Ledger, changes: list[_Change]) -> list[_Change]:
    """Make the changes whose rows are still as they were read, and return those."""
    differences = _differences(changes)
    with amending(ledger) as connection:
        # By id alone: with a condition on time, the database might scan that index.
        same_ids = calls.select().where(calls.c.id.in_([old.id for old, _ in changes]))
        stored, cut = set(map(tuple, connection.execute(same_ids).all())), pruned_before(connection)
        fresh = [change for change in changes if change.old in stored and change.old.started_at >= cut]
        if len(fresh) < len(changes):
            differences = _differences(fresh)
        moment, charged = now(), [change.old for change in fresh if change.of_charge]
        history = [(old.id, moment, old.cost_micro, old.cost_pico, old.lines) for old in charged]
        bulk.insert(connection, earlier_charges, history)
        bulk.insert(connection, calls, [new for _, new in fresh], "replace", only=_REPRICED)
        correct_rollups(connection, differences)
    return fresh


def _differences(changes: list[_Change]) -> dict[rollups.Rollup, rollups.Sums]:
    return rollups.sum_rows((new for _, new in changes), less=(old for old, _ in changes))
