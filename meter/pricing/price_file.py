"""Reading a price file, and saying where it is wrong."""

import difflib
import re
import tomllib
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from pathlib import Path
from typing import Any

import msgspec

from meter.errors import MeterError
from meter.wire.usage import Tokens

FACTORS = ("factor", "batch", "priority", "us", "fast", "long_prompt_input", "long_prompt_output")
TERMS = (*Tokens._fields, "web_search", "long_prompt_over", *FACTORS)
MAX_RATE = 100_000
MAX_FACTOR = 100

_ENTRY_HEADER = re.compile(r"^[ \t]*\[\[ *price *\]\]", re.MULTILINE | re.IGNORECASE)


@dataclass(frozen=True)
class Entry:
    """Terms that hold for some models from `since` up to, and not on, `until`."""

    models: list[str]
    since: date | None
    until: date | None
    terms: dict[str, Decimal]
    source: str
    place: str


class _Span(msgspec.Struct, rename={"since": "from"}):
    models: list[str] | str
    since: date | None = None
    until: date | None = None


class _Layout(msgspec.Struct, forbid_unknown_fields=True):
    as_of: date | None = None
    billed_refusals: list[str] | None = None
    aliases: dict[str, str] = {}
    price: list[dict[str, Any]] = []


@dataclass(frozen=True)
class PriceFile:
    path: Path
    entries: list[Entry]
    aliases: dict[str, str]
    billed_refusals: list[str] | None


def read_price_file(path: Path, name: str) -> PriceFile:
    try:
        text = path.read_text(encoding="utf-8-sig")
        layout = msgspec.convert(_lower_keys(tomllib.loads(text, parse_float=Decimal)), _Layout)
    except OSError as error:
        raise MeterError(f"cannot read the price file {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise MeterError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise MeterError(f"{path}: {error}") from None
    source = f"{name} of {layout.as_of}" if layout.as_of else name
    lines = [text.count("\n", 0, header.start()) + 1 for header in _ENTRY_HEADER.finditer(text)]
    entries = []
    for index, fields in enumerate(layout.price):
        place = f"{path}, [[price]] " + (f"at line {lines[index]}" if index < len(lines) else f"number {index + 1}")
        try:
            entries.append(_entry(_lower_keys(fields), source, place))
        except ValueError as error:
            raise MeterError(f"{place}: {error}") from None
    aliases = {alias.strip().lower(): model.strip().lower() for alias, model in layout.aliases.items()}
    return PriceFile(path, entries, aliases, layout.billed_refusals)


def _lower_keys(fields: dict[str, Any]) -> dict[str, Any]:
    return {name.lower(): value for name, value in fields.items()}


def _entry(fields: dict[str, Any], source: str, place: str) -> Entry:
    terms = {name: _term(name, value) for name, value in fields.items() if name not in ("models", "from", "until")}
    span = msgspec.convert(fields, _Span)
    models = [model.strip().lower() for model in ([span.models] if isinstance(span.models, str) else span.models)]
    if not models or not all(models) or not terms:
        raise ValueError("an entry needs at least one model and one rate or factor")
    if any(re.search(r"[\s,]|.\*|\*.", model) for model in models):
        raise ValueError('`models` takes whole ids, as in ["a", "b"], or ["*"] for all')
    if span.since and span.until and span.since >= span.until:
        raise ValueError("`until` must come after `from`")
    return Entry(models, span.since, span.until, terms, source, place)


def _term(name: str, value: object) -> Decimal:
    if name not in TERMS:
        near = difflib.get_close_matches(name, (*TERMS, "models", "from", "until"), n=1)
        raise ValueError(f"unknown field `{name}`" + (f"; did you mean `{near[0]}`?" if near else ""))
    most = 10**9 if name == "long_prompt_over" else MAX_FACTOR if name in FACTORS else MAX_RATE
    try:
        number = msgspec.convert(value, Decimal)
    except ValueError:
        raise ValueError(f"`{name}` must be a plain number such as 3.75, not {value!r}") from None
    if not number.is_finite() or not 0 <= number <= most:
        raise ValueError(f"`{name}` must be from 0 to {most:,}, not {value}")
    if number != round(number, 6):
        raise ValueError(f"`{name}` has more than six decimal places; rates are in dollars for a million tokens")
    return number
