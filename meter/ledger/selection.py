"""Which calls a question is about: the filters that the CLI, the API and the page share."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, tzinfo
from typing import Any

import sqlalchemy as sa

from meter.errors import BadInput
from meter.ledger import schema
from meter.ledger.call import OUTCOMES
from meter.ledger.times import now, parse_time, parse_zone, start_of_month
from meter.pricing.table import PriceTable

NONE = "(none)"
"""As a filter, it selects the calls that have no key, customer, model or such tag."""

FINGERPRINT = re.compile(r"[0-9a-f]{16}")
TAG_NAME = re.compile(r"[A-Za-z0-9_.:-]{1,64}")
MAX_TAGS = 32

Column = sa.ColumnElement[Any]

# The rows' columns under the names that the rollups give them.
ROW_DIMENSIONS: Mapping[str, Column] = {
    "key": schema.calls.c.key,
    "customer": schema.calls.c.customer,
    "model": schema.calls.c.report_model,
    "outcome": schema.calls.c.outcome,
}


@dataclass(frozen=True)
class Selection:
    since: int | None = None
    until: int | None = None
    zone: tzinfo = UTC
    filters: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """For each of `ROW_DIMENSIONS` that is filtered, the values that pass. A key may be a name."""
    tags: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def parse(
        cls,
        prices: PriceTable,
        *,
        since: str | None = None,
        until: str | None = None,
        tz: str | None = None,
        key: str | None = None,
        customer: str | None = None,
        model: str | None = None,
        outcome: str | None = None,
        tag: Sequence[str] = (),
    ) -> Selection:
        zone = parse_zone(tz)
        start = parse_time("since", since, zone) if since else None
        end = parse_time("until", until, zone) if until else None
        if start is not None and end is not None and start >= end:
            raise BadInput("until", "must be later than since, as it is exclusive")
        typed = {"key": key, "customer": customer, "model": model}
        filters = {name: [_filter_value(name, value)] for name, value in typed.items() if value}
        if outcome:
            filters["outcome"] = [_parse_outcome(name) for name in outcome.split(",")]
        if model and (dated := prices.aliases.get(model.strip().lower())):
            filters["model"].append(dated)
        return cls(start, end, zone, filters, _parse_tags(tag))

    def or_this_month(self) -> Selection:
        if self.since is not None or self.until is not None:
            return self
        return replace(self, since=start_of_month(now(), self.zone), until=start_of_month(now(), self.zone, 1))

    def resolved(self, connection: sa.Connection) -> Selection:
        """The same, with a key's name turned into its fingerprint."""
        if "key" not in self.filters:
            return self
        found = [key and fingerprint_of(connection, key) for key in self.filters["key"]]
        return replace(self, filters={**self.filters, "key": found})

    def on_rollup(self, table: sa.Table) -> list[Column]:
        return [table.c[name].in_(values) for name, values in self.filters.items()]

    def on_rows(self, connection: sa.Connection) -> list[Column]:
        """The conditions on `calls`, the range of time aside."""
        conditions: list[Column] = [ROW_DIMENSIONS[name].in_(values) for name, values in self.filters.items()]
        # A partial index is used only where the query repeats its condition.
        for name, left_out in (("customer", ""), ("outcome", "complete")):
            if left_out not in self.filters.get(name, [left_out]):
                conditions.append(ROW_DIMENSIONS[name] != sa.literal_column(f"'{left_out}'"))
        return conditions + [tag_column(connection, name) == value for name, value in self.tags.items()]


def tag_column(connection: sa.Connection, name: str) -> Column:
    """A tag's value, or the empty string. `name` is written into the SQL so that it can be grouped by."""
    if not TAG_NAME.fullmatch(name):
        raise ValueError(name)
    sqlite = connection.dialect.name == "sqlite"
    value = f"json_extract(calls.tags, '$.\"{name}\"')" if sqlite else f"calls.tags::json ->> '{name}'"
    return sa.literal_column(f"coalesce({value}, '')")


def fingerprint_of(connection: sa.Connection, key: str) -> str:
    """From a key's name or its fingerprint."""
    if named := connection.scalar(sa.select(schema.keys.c.fingerprint).where(schema.keys.c.name == key)):
        return str(named)
    if FINGERPRINT.fullmatch(key.lower()):
        return key.lower()
    # A raw key pasted here must not be echoed.
    shown = "that" if key.startswith("sk-") else repr(key)
    raise BadInput("key", f"no key is named {shown}; `meter keys list` shows names and fingerprints")


def key_names(connection: sa.Connection) -> dict[str, str]:
    """Names by fingerprint."""
    named = sa.select(schema.keys.c.fingerprint, schema.keys.c.name).where(schema.keys.c.name.is_not(None))
    return dict(connection.execute(named).all())


def _filter_value(name: str, typed: str) -> str:
    if not typed.isprintable():
        raise BadInput(name, "must not hold control characters")
    return "" if typed == NONE else typed.strip()


def _parse_outcome(typed: str) -> str:
    if (outcome := typed.strip().lower()) not in OUTCOMES:
        raise BadInput("outcome", f"{typed!r} is not one of {', '.join(OUTCOMES)}")
    return outcome


def _parse_tags(pairs: Sequence[str]) -> dict[str, str]:
    if len(pairs) > MAX_TAGS:
        raise BadInput("tag", f"a call has at most {MAX_TAGS} tags")
    tags: dict[str, str] = {}
    for pair in filter(None, pairs):
        name, equals, typed = pair.partition("=")
        if not equals or not TAG_NAME.fullmatch(name.strip()):
            raise BadInput("tag", f"write {pair!r} as NAME=VALUE, with letters, digits and _.:- in the name")
        value = _filter_value("tag", typed)
        if tags.setdefault(name.strip(), value) != value:
            raise BadInput("tag", f"{name.strip()!r} is given two values")
    return tags
