"""`meter statement`."""

import click
import msgspec

from meter import output
from meter.billing import statements
from meter.billing.statement import CSV_FIELDS, Statement
from meter.cli.options import format_option, warn, with_books
from meter.cli.printing import plain, print_rows, print_table, write
from meter.ledger.books import Books
from meter.pricing.money import in_full


@click.command()
@click.option("--customer", required=True, metavar="NAME", help="Whose statement it is.")
@click.option("--month", required=True, metavar="YYYY-MM", help="The UTC month.")
@click.option("--close", is_flag=True, help="Freeze it for good. Later changes become adjustments on the next one.")
@format_option("table", "csv", "json", "html")
@with_books
def statement(books: Books, customer: str, month: str, close: bool, format: str) -> None:
    """Show what a customer owes for a month, after markup."""
    draw_up = statements.close if close else statements.statement_for
    found = draw_up(books.ledger, customer, statements.parse_month(month))
    if format == "json":
        write([output.json_object(msgspec.to_builtins(found))])
    elif format == "html":
        write([found.html().encode()])
    elif format == "csv":
        print_rows(format, CSV_FIELDS, found.csv_rows())
        for caveat in found.caveats():
            warn(caveat)
    else:
        _print_statement(found)


def _print_statement(found: Statement) -> None:
    click.echo(f"Statement for {plain(found.customer)}, {found.month} ({found.status})\n")
    rows: list[list[object]] = []
    for heading, lines in found.sections().items():
        rows.append([heading, "", "", "", ""])
        for line in lines:
            rows.append([f"  {line.model}", line.label, line.quantity, *map(in_full, (line.rate_usd, line.amount_usd))])
    total = ["total", "", "", "", in_full(found.total_usd)]
    print_table(["model", "kind", "quantity", "rate", "amount"], rows, total, numbers_from=2)
    click.echo("\n" + "\n".join(found.notes()))
    if found.unknown_calls:
        click.echo()
        calls = [[call.id, call.time, call.model] for call in found.unknown_calls]
        print_table(["call not billed", "time (UTC)", "model"], calls)
