"""A request's query parameters: checking them, reading them, and making links from them."""

from collections.abc import Iterable, Sequence
from typing import Any
from urllib.parse import urlencode

from meter.errors import BadInput
from meter.ledger.selection import ROW_DIMENSIONS, Selection
from meter.pricing.table import PriceTable

SELECTION = ("since", "until", "tz", *ROW_DIMENSIONS, "tag")
_REPEATABLE = ("tag", "by")


class Parameters:
    """An empty value counts as not given, since a form sends every field."""

    def __init__(self, pairs: Iterable[tuple[str, str]]) -> None:
        self._values: dict[str, list[str]] = {}
        for name, value in pairs:
            self._values.setdefault(name, []).extend(filter(None, [value]))

    def allow(self, *names: str) -> Parameters:
        """A mistyped filter that was passed over would give the wrong total with no warning."""
        if unknown := [name or "(no name)" for name in self._values if name not in names]:
            raise BadInput(", ".join(unknown), f"unknown here; the parameters are {', '.join(names)}")
        if repeated := [name for name, values in self._values.items() if values[1:] and name not in _REPEATABLE]:
            raise BadInput(", ".join(repeated), "may be given only once")
        return self

    def all(self, name: str) -> list[str]:
        return self._values.get(name, [])

    def one(self, name: str) -> str | None:
        return next(iter(self.all(name)), None)

    def choice(self, name: str, *choices: str) -> str:
        """The first choice is the default."""
        if (chosen := (self.one(name) or choices[0]).lower()) not in choices:
            raise BadInput(name, f"{self.one(name)!r} is not one of {', '.join(choices)}")
        return chosen

    def number(self, name: str, default: int, most: int) -> int:
        text = (self.one(name) or str(default)).strip()
        if not (text.isdecimal() and len(text) < 20 and int(text) <= most):
            raise BadInput(name, f"must be a whole number from 0 to {most}")
        return int(text)

    def selection(self, prices: PriceTable) -> Selection:
        typed: dict[str, Any] = {name: self.all(name) if name == "tag" else self.one(name) for name in SELECTION}
        return Selection.parse(prices, **typed)

    def link(self, path: str, **changes: str | int | Sequence[str] | None) -> str:
        """`path` with this selection, and with `changes` laid over it. None takes a parameter out."""
        merged = {**{name: self.all(name) for name in SELECTION}, **changes}
        query = urlencode({name: value for name, value in merged.items() if value is not None}, True, safe=":/,")
        return f"{path}?{query}" if query else path

    def call_link(self, id: str) -> str:
        return Parameters([("tz", self.one("tz") or "")]).link("/call", id=id)
