"""`meter reprice`."""

from typing import Any

import click

from meter.cli.counting import counting
from meter.cli.options import format_option, warn, with_selection
from meter.cli.printing import plain, print_rows, print_table
from meter.ledger import reprice as repricing
from meter.ledger.books import Books
from meter.ledger.selection import NONE, Selection
from meter.ledger.times import day_of
from meter.pricing.money import readable, usd

_FIELDS = ("model", "calls", "newly_priced", "before_usd", "after_usd", "change_usd")


@click.command()
@click.option("--yes", is_flag=True, help="Make the changes. Without it, they are only shown.")
@format_option()
@with_selection
def reprice(books: Books, selection: Selection, yes: bool, format: str) -> None:
    """Price calls again after a price is added or corrected.

    It covers every call that is not pruned, unless filters narrow it. `meter show` lists a call's earlier charges.
    """
    with counting("calls priced") as advance:
        found = repricing.reprice(books.ledger, books.prices, selection, yes, advance)
    rows = [_row(model or None, changed) for model, changed in sorted(found.by_model.items())]
    if format != "table":
        print_rows(format, _FIELDS, (dict(zip(_FIELDS, row, strict=True)) for row in rows))
    elif rows:
        rows.append(_row("total", found.total))
        *body, total = [[row[0] or NONE, *row[1:3], *map(readable, row[3:])] for row in rows]
        print_table(["model", "calls", "newly priced", "before", "after", "change"], body, total, numbers_from=1)
        click.echo()

    changed = found.total.calls
    table = plain(f"the list prices{f' and {books.prices_file}' * bool(books.prices_file)}")
    summary = f"{changed:,} of {found.examined:,} calls {'changed' if yes else 'would change'}, by {table}."
    click.echo(summary + " Add --yes to change them." * bool(changed and not yes), err=format != "table")
    _warn_of(found, selection)
    if changed and yes:
        warn("a running server keeps its old prices: restart it with these, then reprice the calls it took meanwhile")


def _row(name: str | None, changed: repricing.Changed) -> list[Any]:
    amounts = (None if amount is None else usd(amount) for amount in (changed.before, changed.after, changed.change))
    return [name, changed.calls, changed.newly_priced, *amounts]


def _warn_of(found: repricing.Repricing, selection: Selection) -> None:
    if found.kept:
        warn(f"{found.kept:,} priced calls keep their charge, as this table lacks their rates; is --prices missing?")
    if found.still_unpriced:
        warn(f"{found.still_unpriced:,} calls still have no rate; add one to a file, and name it with --prices")
    if found.overtaken:
        warn(f"{found.overtaken:,} calls were left alone, as another job repriced or pruned them meanwhile")
    if (selection.since or 0) < found.pruned_before:
        warn(f"calls before {day_of(found.pruned_before)} were pruned, and keep their charges")
