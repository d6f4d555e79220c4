"""`meter keys`, `meter customers` and `meter budgets`."""

import sys

import click

from meter.billing import budgets as limits
from meter.billing import customers as markups
from meter.billing import keys as key_store
from meter.cli.options import format_option, stacked, with_books
from meter.cli.printing import plain, print_rows, print_table
from meter.ledger.books import Books
from meter.pricing.money import readable

_customer_option = click.option("--customer", metavar="NAME", help="Bill the key's calls from now on to this customer.")
_subject_options = stacked(
    click.option("--key", metavar="NAME", help="The key, by name or fingerprint."),
    click.option("--customer", metavar="NAME", help="The customer."),
)
_PER = click.Choice(limits.PERIODS, case_sensitive=False)


@click.group()
def keys() -> None:
    """Issue keys, or name those that callers bring."""


@keys.command("create")
@click.argument("name")
@_customer_option
@with_books
def create_key(books: Books, name: str, customer: str | None) -> None:
    """Issue a key, and print it. It cannot be shown again."""
    click.echo(key_store.create(books.ledger, name, customer))
    if sys.stderr.isatty():
        click.echo("It is stored only as a hash, and works where METER_UPSTREAM_KEY is set.", err=True)


@keys.command("name")
@click.argument("fingerprint", metavar="FINGERPRINT|-")
@click.argument("name")
@_customer_option
@with_books
def name_key(books: Books, fingerprint: str, name: str, customer: str | None) -> None:
    """Name a key, on its past calls too.

    Give its fingerprint, or `-` and the key itself on standard input.
    """
    if fingerprint == "-":
        typed = click.prompt("Key", hide_input=True, err=True) if sys.stdin.isatty() else sys.stdin.read(2**16)
        fingerprint = key_store.name_by_secret(books.ledger, typed.removeprefix("\ufeff").encode(), name, customer)
    else:
        fingerprint = key_store.name_by_fingerprint(books.ledger, fingerprint, name, customer)
    click.echo(f"{fingerprint} is now named {plain(name)}.")


@keys.command("list")
@format_option()
@with_books
def list_keys(books: Books, format: str) -> None:
    """List issued keys, and callers' own keys that the upstream has accepted."""
    fields = key_store.KEY_FIELDS
    print_rows(format, fields[:-1] if format == "table" else fields, key_store.list_keys(books.ledger))


@keys.command("revoke")
@click.argument("name")
@with_books
def revoke_key(books: Books, name: str) -> None:
    """Stop admitting an issued key, within two seconds."""
    key_store.revoke(books.ledger, name)
    click.echo(f"{plain(name)} is revoked.")


@click.group()
def customers() -> None:
    """Set what customers pay over cost."""


@customers.command("set")
@click.argument("customer")
@click.option("--markup", required=True, metavar="PERCENT", help="Percent over cost; negative for a discount.")
@with_books
def set_customer(books: Books, customer: str, markup: str) -> None:
    """Set a customer's markup, for every month that is not closed."""
    click.echo(f"{plain(customer)} pays cost {markups.set_markup(books.ledger, customer, markup):+f}%.")


@customers.command("list")
@format_option()
@with_books
def list_customers(books: Books, format: str) -> None:
    """List customers and their markups."""
    print_rows(format, markups.CUSTOMER_FIELDS, markups.list_customers(books.ledger))


@click.group()
def budgets() -> None:
    """Limit what a key or a customer may spend."""


@budgets.command("set")
@_subject_options
@click.option("--usd", required=True, metavar="AMOUNT", help="The limit, in what the customer pays.")
@click.option("--per", required=True, type=_PER, help="A UTC day, a UTC month, or all time (prepaid credit).")
@with_books
def set_budget(books: Books, key: str | None, customer: str | None, usd: str, per: str) -> None:
    """Set or change a budget."""
    scope, name = _subject(key, customer)
    limits.set_budget(books.ledger, scope, name, per, usd)
    period = "in total" if per == "total" else f"a {per}"
    click.echo(f"The {scope} {plain(name)} may spend ${usd.strip().lstrip('$')} {period}.")


@budgets.command("list")
@format_option()
@with_books
def list_budgets(books: Books, format: str) -> None:
    """List budgets, and how much of each is used."""
    found = limits.list_budgets(books.ledger)
    if format != "table":
        print_rows(format, limits.BUDGET_FIELDS, found)
        return
    amounts = ("limit_usd", "spent_usd", "held_usd")
    rows = [
        [row["scope"], row["name"], row["per"], *(readable(row[name]) for name in amounts), f"{row['share_used']:.0%}"]
        for row in found
    ]
    print_table(["scope", "name", "per", "limit", "spent", "held", "used"], rows, numbers_from=3)


@budgets.command("remove")
@_subject_options
@click.option("--per", type=_PER, help="Only the budget for this period. By default, all of them.")
@with_books
def remove_budget(books: Books, key: str | None, customer: str | None, per: str | None) -> None:
    """Remove a budget."""
    click.echo(f"Budgets removed: {limits.remove_budget(books.ledger, *_subject(key, customer), per)}.")


def _subject(key: str | None, customer: str | None) -> tuple[str, str]:
    if bool(key) == bool(customer):
        raise click.UsageError("Give either --key or --customer.")
    return ("key", key) if key else ("customer", customer or "")
