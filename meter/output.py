"""Rows as JSON or CSV, in chunks. The CLI prints these and the API sends them."""

import csv
import io
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import msgspec

Record = Mapping[str, Any]

_ROWS_PER_CHUNK = 500
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def json_array(rows: Iterable[Record]) -> Iterator[bytes]:
    """One array, with a row on each line."""
    opening = b"[\n"
    for chunk in _chunks(rows):
        yield opening + b",\n".join(map(msgspec.json.encode, chunk))
        opening = b",\n"
    yield b"[]\n" if opening == b"[\n" else b"\n]\n"


def json_lines(rows: Iterable[Record]) -> Iterator[bytes]:
    return map(msgspec.json.Encoder().encode_lines, _chunks(rows))


def json_object(value: Record) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value), indent=2) + b"\n"


def csv_table(fields: Sequence[str], rows: Iterable[Record]) -> Iterator[bytes]:
    """Fields whose names end in `_usd` are amounts; all other text is kept from running as a formula."""
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(fields)
    for chunk in itertools.chain(_chunks(rows), [[]]):
        writer.writerows(zip(*(_column(field, chunk) for field in fields), strict=True))
        if text := buffer.getvalue():
            yield text.encode()
        buffer.seek(0)
        buffer.truncate()


def tags_text(tags: Mapping[str, str]) -> str:
    return ",".join([f"{name}={value}" for name, value in tags.items()])


def short_count(count: int | None) -> str:
    """At most six characters."""
    if count is None:
        return "?"
    for size, unit in ((10**12, "T"), (10**9, "B"), (10**6, "M")):
        if count >= size * 0.9995:
            return f"{count / size:.{0 if count >= 100 * size else 1}f}{unit}"
    return f"{count / 1000:.0f}k" if count >= 10**5 else f"{count:,}"


def _column(field: str, rows: list[Record]) -> Iterable[object]:
    """Most columns need no change, which is far quicker to see for a whole column than cell by cell."""
    values = [row[field] for row in rows]
    kinds = set(map(type, values)) - {type(None)}
    if (field.endswith("_usd") and not field.startswith("tag:")) or kinds <= {int}:
        return values
    if kinds == {str} and {text[0] for text in values if text}.isdisjoint(_FORMULA_STARTS):
        return values
    return map(_cell, values)


def _cell(value: object) -> object:
    if type(value) is dict:
        value = tags_text(value)
    if type(value) is str:
        return f"'{value}" if value.startswith(_FORMULA_STARTS) else value
    return ("true" if value else "false") if type(value) is bool else value


def _chunks(rows: Iterable[Record]) -> Iterator[list[Record]]:
    remaining = iter(rows)
    while chunk := list(itertools.islice(remaining, _ROWS_PER_CHUNK)):
        yield chunk
