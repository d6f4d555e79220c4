"""The price table: which terms hold for a model on a day."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from functools import lru_cache
from pathlib import Path

from meter.errors import MeterError
from meter.pricing.names import respellings, spellings
from meter.pricing.price_file import Entry, PriceFile, read_price_file


@dataclass(frozen=True, eq=False)
class Terms:
    """A model's rates and factors by the names in `price_file.TERMS`, and where each came from."""

    model: str
    values: dict[str, Decimal]
    sources: dict[str, str]


class PriceTable:
    """Entries are laid over one another in order, the built-in ones first."""

    def __init__(self, extra: Path | None = None) -> None:
        self.billed_refusals: frozenset[str] = frozenset()
        self.aliases: dict[str, str] = {}
        self._entries: dict[str, list[Entry]] = {}
        self._for_all: list[Entry] = []
        self._add(read_price_file(Path(__file__).with_name("prices.toml"), "list prices"))
        if extra:
            self._add(read_price_file(extra, extra.name))
        # Bounded, because callers choose the model names.
        self.name_of = lru_cache(4096)(self._name_of)
        self.terms = lru_cache(4096)(self._terms)

    @property
    def models(self) -> list[str]:
        return list(self._entries)

    def _name_of(self, model: str | None) -> str | None:
        """The table's one name for a model, or None if the table lacks it."""
        return self._first_known(spellings(model)) if model else None

    def _first_known(self, names: Iterable[str]) -> str | None:
        for name in names:
            if (name := self.aliases.get(name, name)) in self._entries:
                return name
        return None

    def _terms(self, model: str | None, day: date) -> Terms | None:
        if (name := self.name_of(model)) is None:
            return None
        terms = Terms(name, {}, {})
        for entry in self._entries[name]:
            if (entry.since or date.min) <= day < (entry.until or date.max):
                dates = f", from {entry.since}" * bool(entry.since) + f", until {entry.until}" * bool(entry.until)
                terms.values.update(entry.terms)
                terms.sources.update(dict.fromkeys(entry.terms, entry.source + dates))
        return terms if "input" in terms.values else None

    def _add(self, file: PriceFile) -> None:
        self.aliases |= file.aliases
        if file.billed_refusals is not None:
            self.billed_refusals = frozenset(file.billed_refusals)
        for entry in file.entries:
            for model in entry.models:
                self._add_entry(self.aliases.get(model, model), entry)
        for alias, model in file.aliases.items():
            self.aliases[alias] = self._first_known(respellings(model)) or model
            if self.aliases[alias] not in self._entries:
                raise MeterError(f"{file.path}, [aliases]: {alias} points to {model}, which has no price")

    def _add_entry(self, model: str, entry: Entry) -> None:
        if model == "*":
            for entries in (self._for_all, *self._entries.values()):
                entries.append(entry)
        elif model in self._entries:
            self._entries[model].append(entry)
        elif known := self._first_known(respellings(model)):
            # As a model of its own, it would miss the other spellings and lack the cache's rates.
            raise MeterError(f"{entry.place}: {model} is a spelling of {known}; write that, which covers them all")
        elif {"input", "output"} <= entry.terms.keys():
            self._entries[model] = [*self._for_all, entry]
        else:
            raise MeterError(f"{entry.place}: {model} is not in the table, so it needs `input` and `output` rates")
