"""`meter export`."""

import sys
from collections.abc import Iterator

import click

from meter import output
from meter.billing.export import LINE_FIELDS, charge_lines, count_calls
from meter.cli.counting import counting
from meter.cli.options import format_option, warn, with_selection
from meter.cli.printing import write
from meter.ledger import listing
from meter.ledger.books import Books
from meter.ledger.selection import Selection


@click.command()
@click.option("--lines", is_flag=True, help="A row for each line of each charge, and not for each call.")
@format_option("csv", "jsonl")
@with_selection
def export(books: Books, selection: Selection, lines: bool, format: str) -> None:
    """Write every call, at cost and newest first, to standard output."""
    pages = listing.pages(books.ledger, selection)
    first = next(pages)
    if first.notice:
        warn(first.notice)
    # Rows that go to the terminal would tear the count.
    with counting("calls exported", lambda: count_calls(books.ledger, selection), sys.stdout.isatty()) as advance:

        def rows(page: listing.Page | None) -> Iterator[output.Record]:
            while page:
                yield from charge_lines(page) if lines else page.calls
                advance(len(page.rows))
                page = next(pages, None)

        fields = LINE_FIELDS if lines else listing.CALL_FIELDS
        write(output.csv_table(fields, rows(first)) if format == "csv" else output.json_lines(rows(first)))
