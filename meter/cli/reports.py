"""`meter report`, `meter requests` and `meter show`."""

import itertools
from collections.abc import Iterator
from typing import Any

import click

from meter import output
from meter.cli.options import format_option, warn, with_books, with_selection
from meter.cli.printing import plain, print_rows, print_table, write
from meter.ledger import listing
from meter.ledger import report as totals
from meter.ledger.books import Books
from meter.ledger.schema import TOKEN_FIELDS
from meter.ledger.selection import NONE, Selection
from meter.ledger.times import to_datetime
from meter.output import short_count
from meter.pricing.money import in_full, readable, usd


@click.command()
@click.option("--by", multiple=True, metavar="FIELDS", help=f"Any of {', '.join(totals.GROUPINGS)} and tag:NAME.")
@format_option()
@with_selection
def report(books: Books, selection: Selection, by: tuple[str, ...], format: str) -> None:
    """Total the calls: this month's by key, unless told otherwise."""
    found = totals.report(books.ledger, selection, totals.parse_groupings(by or totals.DEFAULT_BY))
    if format != "table":
        print_rows(format, found.fields, found.rows)
        return
    click.echo(_range_text(found.selection) + "\n")
    print_totals(found)


def print_totals(found: totals.Report, err: bool = False) -> None:
    """With more than one grouping, the kinds of input share a column so that 80 are enough."""
    brief = len(found.by) > 1

    def figures(row: dict[str, Any]) -> list[str]:
        plain_input, read, *written, answer, _ = (row[name] for name in TOKEN_FIELDS)
        inputs: list[Any] = [plain_input, read, None if None in written else sum(written)]
        counts = [None if None in inputs else sum(inputs)] if brief else inputs
        cost = readable(row["cost_usd"]) if row["cost_usd"] or not row["unpriced"] else "unpriced"
        return [f"{row['requests']:,}", *map(short_count, (*counts, answer)), cost + _mark(row, found.total)]

    groups = list(found.by) or [""]
    heads = [
        *groups,
        "calls",
        *(["in"] if brief else ["input", "cache rd", "cache wr"]),
        "out",
        "cost" + _mark({}, found.total),
    ]
    rows = [[*(row[name] or NONE for name in found.by), *figures(row)] for row in found.rows if found.by]
    print_table(heads, rows, ["total", *[""] * (len(groups) - 1), *figures(found.total)], len(groups), err)
    for name, meaning in totals.CAVEATS.items():
        if found.total[name]:
            click.echo(f"* {found.total[name]:,} {meaning}", err=err)


@click.command()
@click.option("--limit", type=click.IntRange(0), metavar="N", help="0 lists them all. By default 50, or all as CSV.")
@format_option()
@with_selection
def requests(books: Books, selection: Selection, limit: int | None, format: str) -> None:
    """List calls, newest first."""
    limit = listing.default_limit(format) if limit is None else limit
    pages = listing.pages(books.ledger, selection, limit or None)
    first = next(pages)
    if first.notice:
        warn(first.notice)
    found = itertools.chain([first], pages)
    if format == "table":
        _print_calls(found, selection)
    else:
        print_rows(format, listing.CALL_FIELDS, (call for page in found for call in page.calls))


@click.command()
@click.argument("id")
@format_option("table", "json")
@with_books
def show(books: Books, id: str, format: str) -> None:
    """Explain one call's charge, line by line.

    ID is meter's id, the message id or the request id.
    """
    call = listing.find(books.ledger, id)
    if format == "json":
        write([output.json_object(call)])
        return
    for name in listing.CALL_FIELDS:
        if call[name] not in (None, {}) and name not in (*TOKEN_FIELDS, "cost_usd"):
            click.echo(f"{name:<16} {plain(call[name])}")
    click.echo()
    if call["usage_basis"] == "unknown":
        click.echo("The cost is unknown: the call may have cost money, and no usage could be read.")
    else:
        print_charge(call["lines"], call["cost_usd"])
    for earlier in call["earlier_charges"]:
        click.echo(f"\nBefore it was repriced at {earlier['replaced_at']}:")
        print_charge(earlier["lines"], earlier["cost_usd"])


def print_charge(lines: list[dict[str, Any]], cost: str | None) -> None:
    """Takes lines as `listing.line_json` gives them. The basis of each rate is a footnote."""
    notes = list(dict.fromkeys(line["basis"] for line in lines))
    rows = [
        [line["model"], f"{line['kind']} [{notes.index(line['basis']) + 1}]", line["quantity"]]
        + [in_full(line[name]) if line[name] else "?" for name in ("rate_usd", "cost_usd")]
        for line in lines
    ]
    total = ["total", "", "", "", in_full(cost) if cost else "unpriced"]
    print_table(["model", "kind", "quantity", "rate", "cost"], rows, total, numbers_from=2)
    for number, note in enumerate(notes, 1):
        click.echo(f"[{number}] {plain(note)}")
    if lines:
        click.echo("Rates are for a million tokens, or for one search.")


def _print_calls(pages: Iterator[listing.Page], selection: Selection) -> None:
    """Two lines a call, since an id alone takes half of 80 columns."""
    rows: list[list[object]] = []
    cost = count = missing = estimated = 0
    for page in pages:
        for row in page.rows:
            prompt = (row.input_tokens, row.cache_read_tokens, row.cache_write_5m_tokens, row.cache_write_1h_tokens)
            prompt_size = None if row.input_tokens is None else sum(filter(None, prompt))
            price = (
                readable(usd(row.cost)) if row.cost is not None else "unknown" if prompt_size is None else "unpriced"
            )
            price = "~" * (row.usage_basis == "estimated") + price
            when = to_datetime(row.started_at, selection.zone).strftime("%Y-%m-%d %H:%M:%S")
            who = page.names.get(row.key, row.key) or NONE
            what = row.report_model.removeprefix("claude-") or row.endpoint
            rows.append([f"{when} {who}", what, short_count(prompt_size), short_count(row.output_tokens), price])
            rows.append([row.id, row.error_type or row.outcome, "", "", ""])
            cost, count = cost + (row.cost or 0), count + 1
            missing, estimated = missing + (row.cost is None), estimated + (row.usage_basis == "estimated")
    summed = "unknown" if missing and not cost else "~" * bool(estimated) + readable(usd(cost))
    heads = ["time, key and id", "model and outcome", "in", "out", "cost"]
    print_table(heads, rows, [f"total of {count:,}", "", "", "", summed], numbers_from=2)
    if estimated:
        click.echo(f"~ {estimated:,} {totals.CAVEATS['estimated']}")
    if missing:
        click.echo(f"{missing:,} unpriced or unknown, and not in the total")


def _mark(row: dict[str, Any], total: dict[str, Any]) -> str:
    """A star where a cost has caveats, and a space to keep the others in line with it."""
    return "*" if any(map(row.get, totals.CAVEATS)) else " " if any(map(total.get, totals.CAVEATS)) else ""


def _range_text(selection: Selection) -> str:
    since, until = (
        moment is not None and to_datetime(moment, selection.zone).strftime("%Y-%m-%d %H:%M").removesuffix(" 00:00")
        for moment in (selection.since, selection.until)
    )
    return f"Calls{f' from {since}' * bool(since)}{f' until {until}' * bool(until)} ({selection.zone})"
