"""Options that several commands share."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from meter.errors import MeterError
from meter.ledger.bookkeeper import catch_up
from meter.ledger.books import Books
from meter.ledger.call import OUTCOMES
from meter.ledger.selection import Selection
from meter.tap.settings import DEFAULT_UPSTREAM

Command = Callable[..., Any]


def setting(name: str, *names: str, **details: Any) -> Callable[[Command], Command]:
    """An option that is also a `METER_*` variable."""
    variable = "METER_" + name.removeprefix("--").replace("-", "_").upper()
    return click.option(name, *names, envvar=variable, show_envvar=True, **{"show_default": True, **details})


def stacked(*decorators: Callable[[Command], Command]) -> Callable[[Command], Command]:
    return lambda command: functools.reduce(lambda inner, decorate: decorate(inner), reversed(decorators), command)


prices_option = setting(
    "--prices",
    "prices_file",
    type=click.Path(dir_okay=False, path_type=Path),
    help="A TOML file of models or rates to lay over the built-in prices.",
)
upstream_option = setting(
    "--upstream",
    default=DEFAULT_UPSTREAM,
    metavar="URL",
    help="The API's address, which may have a path prefix.",
)
books_options = stacked(
    setting(
        "--data-dir",
        type=click.Path(file_okay=False, path_type=Path),
        metavar="DIR",
        help="Where the journal lives. By default, the user's data folder.",
    ),
    setting("--database", metavar="URL", help="A postgresql:// URL. By default, SQLite in the data folder."),
    prices_option,
)
_filter_options = stacked(
    click.option("--since", metavar="TIME", help="From this time: 2027-01-04, 7d, 12h, today or RFC 3339."),
    click.option("--until", metavar="TIME", help="Up to this time, which is left out."),
    click.option("--tz", metavar="ZONE", help="The zone of times and days, such as Europe/Berlin. By default, UTC."),
    click.option("--key", metavar="NAME", help="Only this key, by name or fingerprint."),
    click.option("--customer", metavar="NAME", help="Only this customer."),
    click.option("--model", metavar="ID", help="Only this model."),
    click.option("--outcome", metavar="OUTCOMES", help=f"Any of {', '.join(OUTCOMES)}, with commas between."),
    click.option("--tag", metavar="NAME=VALUE", multiple=True, help="Only calls with this tag. May be repeated."),
)


def format_option(*formats: str) -> Callable[[Command], Command]:
    formats = formats or ("table", "csv", "json")
    choice = click.Choice(formats, case_sensitive=False)
    return click.option("--format", type=choice, default=formats[0], show_default=True, help="How to print it.")


def with_books(command: Command) -> Command:
    """Passes `books`, with the ledger migrated and up to date with the journal."""

    @books_options
    @functools.wraps(command)
    def opened(data_dir: Path | None, database: str | None, prices_file: Path | None, **others: Any) -> Any:
        books = Books.as_last_served(data_dir, database, prices_file)
        click.get_current_context().call_on_close(books.ledger.close)
        if books.ledger.is_absent:
            warn(f"there was no ledger at {books.ledger.address}, so this is a new one; --data-dir names another")
        if warning := catch_up(books.with_servers_prices() if prices_file else books):
            warn(warning)
        return command(books=books, **others)

    return opened


def with_selection(command: Command) -> Command:
    """Passes `books` and `selection`."""

    @with_books
    @_filter_options
    @functools.wraps(command)
    def selected(books: Books, **options: Any) -> Any:
        names = ("since", "until", "tz", "key", "customer", "model", "outcome", "tag")
        selection = Selection.parse(books.prices, **{name: options.pop(name) for name in names})
        return command(books=books, selection=selection, **options)

    return selected


def warn(message: str) -> None:
    click.echo(f"Note: {message}", err=True)


def secret(variable: str) -> str | None:
    value = os.environ.get(variable, "").strip()
    if not (value.isascii() and value.isprintable()):
        raise MeterError(f"{variable} must be one line of printable ASCII")
    return value or None
