"""Printing rows as a table for people, or as CSV or JSON for programs."""

import shutil
import sys
from collections.abc import Iterable, Sequence

import click
from rich.cells import cell_len, chop_cells

from meter import output

GAP = "  "
NARROWEST = 12


def print_rows(format: str, fields: Sequence[str], rows: Iterable[output.Record]) -> None:
    """As a table, each field is a column under its own name."""
    if format == "table":
        print_table([field.replace("_", " ") for field in fields], [[row[field] for field in fields] for row in rows])
    else:
        write(output.json_array(rows) if format == "json" else output.csv_table(fields, rows))


def write(chunks: Iterable[bytes]) -> None:
    sys.stdout.buffer.writelines(chunks)
    sys.stdout.buffer.flush()


def print_table(
    heads: Sequence[str],
    rows: Iterable[Sequence[object]],
    total: Sequence[object] | None = None,
    numbers_from: int | None = None,
    err: bool = False,
) -> None:
    """Columns from `numbers_from` on are aligned right. On a narrow terminal the text columns wrap."""
    body = [[plain(value) for value in row] for row in (*rows, *[total] * bool(total)) if row]
    numbers_from = len(heads) if numbers_from is None else numbers_from
    widths = [max(map(cell_len, column)) for column in zip(heads, *body, strict=True)]
    if (sys.stderr if err else sys.stdout).isatty():
        _narrow(widths, numbers_from, shutil.get_terminal_size().columns)
    rule = GAP.join("─" * width for width in widths)
    lines = [click.style(_line(heads, widths, numbers_from), bold=True), rule]
    lines += [_line(row, widths, numbers_from) for row in body]
    if total:
        lines[-1:] = [*[rule] * (len(body) > 1), click.style(lines[-1], bold=True)]
    click.echo("\n".join(lines), err=err)


def plain(value: object) -> str:
    """Callers' text must not reach the terminal as escape codes."""
    if value is None:
        return "-"
    if type(value) is bool:
        return str(value).lower()
    text = f"{value:,}" if type(value) is int else output.tags_text(value) if isinstance(value, dict) else str(value)
    return text if text.isprintable() else "".join(char if char.isprintable() else "\ufffd" for char in text)


def _narrow(widths: list[int], text_columns: int, room: int) -> None:
    for _ in range(sum(widths) + len(GAP) * (len(widths) - 1) - room):
        widest = max(range(text_columns), key=widths.__getitem__, default=None)
        if widest is None or widths[widest] <= NARROWEST:
            return
        widths[widest] -= 1


def _line(cells: Sequence[str], widths: list[int], numbers_from: int) -> str:
    columns = [
        [cell] if cell_len(cell) <= width else chop_cells(cell, width)
        for cell, width in zip(cells, widths, strict=True)
    ]
    lines = []
    for level in range(max(map(len, columns))):
        parts = []
        for index, (column, width) in enumerate(zip(columns, widths, strict=True)):
            text = column[level] if level < len(column) else ""
            padding = " " * (width - cell_len(text))
            parts.append(padding + text if index >= numbers_from else text + padding)
        lines.append(GAP.join(parts).rstrip())
    return "\n".join(lines)
