"""`meter prices`."""

from pathlib import Path
from typing import Any

import click

from meter.cli.options import books_options, format_option
from meter.cli.printing import print_rows, print_table
from meter.ledger.books import Books
from meter.ledger.times import day_of, now, parse_time
from meter.pricing.price_file import TERMS
from meter.wire.usage import Tokens


@click.command()
@click.option("--on", metavar="DAY", help="The prices of this UTC day. By default, today's.")
@format_option()
@books_options
def prices(on: str | None, format: str, data_dir: Path | None, database: str | None, prices_file: Path | None) -> None:
    """Show the price table in force."""
    table = Books.as_last_served(data_dir, database, prices_file, needs_ledger=False).prices
    day = day_of(parse_time("on", on) if on else now())
    rows: list[dict[str, Any]] = [
        {"model": model}
        | {name: f"{terms.values[name].normalize():f}" if name in terms.values else None for name in TERMS}
        for model in table.models
        if (terms := table.terms(model, day))
    ]
    if format != "table":
        print_rows(format, ("model", *TERMS), rows)
        return
    click.echo(f"Dollars for a million tokens on {day}\n")
    shown = {"model": "model", **dict(zip(Tokens._fields, ("in", "read", "5m", "1h", "out"), strict=True))}
    shown |= {name: f"{name} x" for name in ("factor", "priority", "us", "fast") if any(row[name] for row in rows)}
    print_table(list(shown.values()), [[row[name] for name in shown] for row in rows], numbers_from=1)
    click.echo()
    for name, text in (("batch", "Batches cost x{}"), ("web_search", "A web search costs ${}")):
        click.echo(text.format(" or ".join(sorted({row[name] for row in rows if row[name]}))) + ".")
    for row in rows:
        if row["long_prompt_over"]:
            factors = f"input x{row['long_prompt_input'] or 1}, output x{row['long_prompt_output'] or 1}"
            click.echo(f"{row['model']}, with a prompt over {int(float(row['long_prompt_over'])):,}: {factors}.")
