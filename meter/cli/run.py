"""`meter run`."""

import contextlib
import os
import secrets
import sys
import tempfile
from pathlib import Path

import click

from meter.cli.options import prices_option, warn
from meter.cli.printing import plain
from meter.cli.reports import print_totals
from meter.errors import BadInput, MeterError
from meter.ledger.bookkeeper import catch_up
from meter.ledger.books import Books
from meter.ledger.report import report
from meter.ledger.selection import Selection
from meter.ledger.times import SECOND, now
from meter.pricing.money import readable

BASE_URL = "ANTHROPIC_BASE_URL"


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "--data-dir",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="Keep the calls in this data folder. By default, they are thrown away.",
)
@click.option("--database", metavar="URL", help="The ledger of --data-dir, if it is not SQLite in that folder.")
@prices_option
@click.argument("command", nargs=-1, required=True)
def run(data_dir: Path | None, database: str | None, prices_file: Path | None, command: tuple[str, ...]) -> None:
    """Run a command behind a tap of its own, and print what its calls cost.

    The tap relays to ANTHROPIC_BASE_URL, or else to Anthropic's API. METER_DATA_DIR, METER_DATABASE,
    METER_UPSTREAM and METER_UPSTREAM_KEY are ignored. The exit code is the command's.
    """
    from meter.server.command import run_to_end
    from meter.server.private import PrivateTap
    from meter.tap.settings import DEFAULT_UPSTREAM, TapSettings, parse_base_url

    if database and not data_dir:
        raise BadInput("database", "needs --data-dir too, where the journal is kept")
    upstream = parse_base_url(BASE_URL, os.environ.get(BASE_URL) or DEFAULT_UPSTREAM)
    context, run_id, began = click.get_current_context(), secrets.token_hex(6), now()
    folder = data_dir or Path(context.with_resource(tempfile.TemporaryDirectory(prefix="meter-run-")))
    books = Books.as_last_served(folder, database, prices_file)
    context.call_on_close(books.ledger.close)
    books.prices  # noqa: B018  A mistake in the price file must show before anything is spent.
    with books.folder.lock("server") as unserved:
        if not unserved and os.environ.get(BASE_URL):
            problem = f"a server is using it, and {BASE_URL} may lead there, which would book each call twice"
            raise BadInput("data-dir", f"{problem}; leave the option out, or name another folder")
    if books.folder.binding():
        books.folder.claim(books.database, books.ledger.prepare())
    else:
        books.folder.bind(books.database, books.ledger.prepare(), books.prices_file)
    tap = PrivateTap(books, TapSettings(upstream, run_id=run_id))

    def tend() -> None:
        tap.keep_running()
        # Budgets count only what is booked. After a failure the calls wait in the journal.
        with contextlib.suppress(MeterError, OSError):
            catch_up(books)

    try:
        tap.keep_running()
        code = run_to_end(command, _environment(tap.url), tend)
    except OSError as error:
        click.echo(f"Error: cannot run {plain(command[0])}: {error.strerror}", err=True)
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)
    finally:
        tap.end()
    # A batch's results are dated anywhere in the second in which it was made.
    selection = Selection(since=began - began % SECOND, tags={"run": run_id})
    try:
        _print_summary(books, selection, kept=data_dir is not None)
    except OSError:
        sys.stderr = None  # Or Python would fail to flush it at exit, and replace the command's code with its own.
    sys.exit(code)


def _environment(tap_url: str) -> dict[str, str]:
    environment = {**os.environ, BASE_URL: tap_url}
    if any(name.lower().endswith("_proxy") for name in environment):
        # A proxy cannot reach this machine's loopback; the tap goes through it in the command's place.
        direct = environment.get("no_proxy") or environment.get("NO_PROXY")
        if direct != "*":
            environment |= dict.fromkeys(("no_proxy", "NO_PROXY"), f"{direct},127.0.0.1" if direct else "127.0.0.1")
    return environment


def _print_summary(books: Books, selection: Selection, kept: bool) -> None:
    try:
        if warning := catch_up(books):
            warn(warning)
        found = report(books.ledger, selection, ["model"])
    except (MeterError, OSError) as error:
        warn(f"the calls cannot be summed: {error}")
        return
    if not found.rows:
        click.echo(f"meter: no calls came. Only a program that honours {BASE_URL} is metered.", err=True)
        return
    click.echo(err=True)
    print_totals(found, err=True)
    saved = found.total["cache_savings_usd"]
    if saved and saved.startswith("-"):
        click.echo(f"Caching cost {readable(saved[1:])} more than it saved.", err=True)
    elif saved:
        click.echo(f"Caching saved {readable(saved)}.", err=True)
    if kept:
        click.echo(f"These calls are in the ledger with the tag run={selection.tags['run']}.", err=True)
