"""`meter inspect`."""

import itertools
import re
import textwrap
from pathlib import Path
from typing import BinaryIO

import click

from meter import output
from meter.cli.options import format_option, prices_option
from meter.cli.printing import plain, print_table, write
from meter.cli.reports import print_charge
from meter.inspect.account import Account, Json, as_text
from meter.inspect.saved import MAX_FILE_BYTES, explain
from meter.ledger.listing import line_json
from meter.ledger.times import day_of, now
from meter.pricing.charge import price
from meter.pricing.money import usd
from meter.pricing.table import PriceTable

MOST_USAGE_STEPS = 4

# Fewer than `plain` replaces: prose needs its tabs, wide spaces and joiners.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


@click.command()
@click.argument("file", type=click.File("rb"))
@format_option("table", "json")
@prices_option
def inspect(file: BinaryIO, format: str, prices_file: Path | None) -> None:
    """Explain a saved reply, such as the output of `curl -N` or `curl -i`.

    FILE may be - for standard input. As JSON, it gives the assembled message. The exit code is 1 if something is
    wrong with the reply.
    """
    prices = PriceTable(prices_file)
    head, account = explain(file.read(MAX_FILE_BYTES + 1))
    if format == "table":
        _print_facts(head, account)
        _print_events(account)
        _print_blocks(account)
        _print_usage(account)
        _print_cost(account, prices)
        _heading("Problems" if account.problems else "Nothing is wrong with this reply.")
    elif account.message:
        text = output.json_object(account.message).decode()
        write([_CONTROLS.sub(lambda control: f"\\u{ord(control[0]):04x}", text).encode()])
    for what, cause in account.problems.items():
        click.echo(f"- {plain(what)}\n  Likely cause: {cause}.", err=format == "json")
    if account.problems:
        click.get_current_context().exit(1)


def _heading(text: str) -> None:
    click.secho(f"\n{text}", bold=True)


def _print_facts(head: dict[str, str], account: Account) -> None:
    reader = account.reader
    facts = {
        "form": f"{account.dialect}, {'stream' if account.events else 'JSON'}",
        **head,
        **{name: getattr(reader, name) for name in ("message_id", "model", "stop_reason")},
    }
    for name, value in facts.items():
        click.echo(f"{name:<12} {plain(value)}")


def _print_events(account: Account) -> None:
    if account.events:
        _heading("Events")
    first = 1
    for label, run in itertools.groupby(account.events):
        count = len(list(run))
        numbers = f"{first}-{first + count - 1}" if count > 1 else str(first)
        click.echo(f"  {numbers:>9}  {plain(label)}" + f" x{count}" * (count > 1))
        first += count


def _print_blocks(account: Account) -> None:
    for block in account.blocks():
        _heading(plain(f"[{block.number}] {block.kind}" + f" ({block.note})" * bool(block.note)))
        click.echo(textwrap.indent(_CONTROLS.sub("\ufffd", "\n".join(block.text.splitlines())), "  "))


def _print_usage(account: Account) -> None:
    usage, steps = account.reader.usage(), account.usage_steps
    if not (usage and usage.reported):
        return
    # Some relays count in every chunk.
    steps = [*steps[:1], *steps[1:][1 - MOST_USAGE_STEPS :]]
    columns = {f"event {number}": _flat(step) for number, step in steps if number}
    columns["last seen" if usage.is_estimated else "final"] = final = _flat(usage.reported)
    _heading("Usage")
    rows = [[name, *(column.get(name) for column in columns.values())] for name in final]
    print_table(["", *columns], rows, numbers_from=1)
    if usage.is_estimated:
        click.echo(f"The final count never came. From the content, the output is about {usage.estimated_output:,}.")
    elif len(steps) > 1:
        click.echo("Counts are running totals: a later one replaces an earlier one, and is not added to it.")


def _flat(fields: Json, prefix: str = "") -> Json:
    flat: Json = {}
    for name, value in fields.items():
        if isinstance(value, list):
            value = {str(position): item for position, item in enumerate(value)}
        if isinstance(value, dict):
            flat |= _flat(value, f"{prefix}{name}.")
        elif value is not None:
            flat[prefix + name] = value if isinstance(value, int) else as_text(value)[:40]
    return flat


def _print_cost(account: Account, prices: PriceTable) -> None:
    reader, today = account.reader, day_of(now())
    usage = reader.usage()
    charge = price(prices, usage, reader.model, None, today) if usage and usage.reported else None
    if usage and charge:
        _heading(f"{'Estimated charge' if usage.is_estimated else 'Charge'}, at the rates of {today}")
        print_charge([line_json(line) for line in charge.lines], None if charge.cost is None else usd(charge.cost))
    elif reader.error_type and not reader.started:
        _heading("No charge: the call was refused before a message began.")
    else:
        _heading("The charge is unknown: the reply holds no usage that can be read.")
