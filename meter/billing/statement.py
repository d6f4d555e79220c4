"""A statement as its customer sees it. Nothing here holds a cost or a markup, so no format can show one."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict

from meter.pricing.money import in_full

CSV_FIELDS = (
    *("customer", "statement", "status", "section", "month", "model", "kind", "usage_basis"),
    *("quantity", "rate_usd", "amount_usd", "call_id", "started_at"),
)
_HEADINGS = {"usage": "Usage", "estimated": "Estimated usage", "adjustment": "Adjustments to {month}"}


class Line(Struct, frozen=True):
    section: str
    month: str
    """When the calls were made; for an adjustment, a month that is already closed."""
    model: str
    kind: str
    usage_basis: str
    rate_usd: str
    quantity: int
    amount_usd: str

    @property
    def label(self) -> str:
        return self.kind.replace("_", " ") + " (estimated)" * (self.usage_basis == "estimated")


class UnknownCall(Struct, frozen=True):
    id: str
    started_at: str
    model: str | None
    outcome: str

    @property
    def time(self) -> str:
        return self.started_at[:19].replace("T", " ")


class Statement(Struct, frozen=True):
    """Closed statements are stored in this shape, so a new field needs a default."""

    customer: str
    month: str
    closed_at: str | None
    lines: list[Line]
    total_usd: str
    estimated: int
    unpriced: int
    unknown: int
    outstanding_batches: int
    unknown_calls: list[UnknownCall]
    pruned_before: str | None
    """Set if calls of this month had been pruned."""

    @property
    def status(self) -> str:
        return f"closed on {self.closed_at[:10]}" if self.closed_at else "draft"

    def sections(self) -> dict[str, list[Line]]:
        found: dict[str, list[Line]] = {}
        for line in self.lines:
            found.setdefault(_HEADINGS[line.section].format(month=line.month), []).append(line)
        return found

    def caveats(self) -> list[str]:
        counted = {
            "Calls billed on an estimate, because their final count never came": self.estimated,
            "Calls with no rate yet, which are not in the total": self.unpriced,
            "Batches whose results are still to come, and will be billed when they do": self.outstanding_batches,
            "Calls whose usage is unknown, which are not billed": self.unknown,
        }
        caveats = [f"{meaning}: {count:,}." for meaning, count in counted.items() if count]
        if len(self.unknown_calls) < self.unknown:
            pruned = f"; records of single calls before {self.pruned_before} were pruned" * bool(self.pruned_before)
            caveats.append(f"Only {len(self.unknown_calls):,} of those are listed{pruned}.")
        return caveats

    def notes(self) -> list[str]:
        return [
            "Rates are US dollars for a million tokens, or for one search. Months are UTC.",
            "The total is rounded to the cent, and lines up or down so that they add up to it.",
            *self.caveats(),
        ]

    def csv_rows(self) -> Iterator[dict[str, Any]]:
        """There is no row for the total, so that the amounts can be summed."""
        status = "closed" if self.closed_at else "draft"
        common = dict.fromkeys(CSV_FIELDS) | {"customer": self.customer, "statement": self.month, "status": status}
        for line in self.lines:
            yield common | asdict(line)
        unknown = common | {"section": "unknown", "month": self.month, "usage_basis": "unknown"}
        for call in self.unknown_calls:
            yield unknown | {"model": call.model, "call_id": call.id, "started_at": call.started_at}

    def html(self) -> str:
        import jinja2

        source = Path(__file__).with_name("statement.html").read_text("utf-8")
        template = jinja2.Template(source, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
        return str(template.render(statement=self, dollars=in_full)) + "\n"
