"""`meter check`, `prune`, `backup`, `move` and `journal`."""

import contextlib
import functools
from pathlib import Path
from typing import Any

import click

from meter.cli.counting import counting
from meter.cli.options import Command, books_options, warn, with_books
from meter.cli.printing import plain
from meter.errors import MeterError
from meter.ledger import check as checking
from meter.ledger import prune as pruning
from meter.ledger import recovery
from meter.ledger.backup import back_up
from meter.ledger.books import Books
from meter.ledger.database import Ledger, parse_url, pruned_before
from meter.ledger.times import DAY, day_of, parse_time


def _with_existing_books(command: Command) -> Command:
    """A mistyped folder must not pass for an empty ledger that checks out and backs up."""
    opened = with_books(command)

    @functools.wraps(opened)
    def checked(**options: Any) -> Any:
        with contextlib.closing(Books.as_last_served(options["data_dir"], options["database"], None).ledger) as ledger:
            if ledger.is_absent or ledger.revision() is None:
                raise MeterError(f"there is no ledger at {ledger.address}; name one with --data-dir or --database")
        return opened(**options)

    return checked


@click.command()
@click.option("--rebuild", is_flag=True, help="Correct the totals that differ.")
@_with_existing_books
def check(books: Books, rebuild: bool) -> None:
    """Verify the stored totals against the calls.

    Exits with status 1 if any differ, unless --rebuild has corrected them.
    """
    with counting("calls checked") as advance:
        faults = list(checking.check(books.ledger, rebuild, advance))
    for fault in faults:
        period = day_of(fault.start).isoformat()[: None if fault.span == DAY else 7]
        wrong = ", ".join(f"{count:,} in {table}" for table, count in fault.wrong_rows.items())
        click.echo(f"{period}: rows that {'were corrected' if rebuild else 'differ'}: {wrong}")
    with books.ledger.reading() as connection:
        if cut := pruned_before(connection):
            warn(f"days before {day_of(cut)} were pruned, and are not checked")
    if faults and not rebuild:
        raise MeterError("the totals differ from the calls; `meter check --rebuild` corrects them")
    click.echo(f"The totals {'now ' * bool(faults)}match the calls.")


@click.command()
@click.option("--before", required=True, metavar="DAY", help="The first UTC day to keep, such as 2027-01-04, or 90d.")
@click.option("--yes", is_flag=True, help="Do not ask first.")
@click.option("--force", is_flag=True, help="Prune even calls that have no rate yet, which can then never be priced.")
@_with_existing_books
def prune(books: Books, before: str, yes: bool, force: bool) -> None:
    """Drop the detail of old calls, and keep their totals and statements."""
    moment = parse_time("before", before)
    cut = moment - moment % DAY
    count, unpriced = pruning.at_stake(books.ledger, cut)
    if unpriced and not force:
        raise MeterError(
            f"{unpriced:,} of these calls have no rate, and could never be priced or billed; "
            "add one and run `meter reprice`, or use --force"
        )
    question = f"Drop the detail of {count:,} calls before {day_of(cut)} (UTC) from {books.ledger.address} for good?"
    if not yes:
        try:
            click.confirm(question, abort=True, err=True)
        except click.Abort:
            raise MeterError("nothing was pruned; --yes prunes without asking") from None
    with counting("calls pruned") as advance:
        dropped = pruning.prune(books.ledger, cut, advance)
    with books.ledger.reading() as connection:
        cut = pruned_before(connection)  # An earlier run may have gone further.
    click.echo(f"Pruned {dropped:,} calls before {day_of(cut)}. Their totals are kept.")


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@_with_existing_books
def backup(books: Books, file: Path) -> None:
    """Copy a SQLite ledger to a new FILE, even while a server runs."""
    file = file.expanduser().absolute()
    back_up(books.ledger, file)
    click.echo(f"Copied the ledger to {file} ({file.stat().st_size:,} bytes).")


@click.command()
@click.option("--to", required=True, metavar="URL", help="A postgresql:// URL of an empty database.")
@_with_existing_books
def move(books: Books, to: str) -> None:
    """Move a SQLite ledger to PostgreSQL. Stop the server first."""
    # Imported here, as it loads PostgreSQL's driver.
    from meter.ledger import move as moving

    with contextlib.closing(Ledger(parse_url(to))) as target, counting("rows copied or compared") as advance:
        moved = moving.move(books, target, advance)
    click.echo(
        f"Moved {moved:,} calls to {target.address}, and verified every table.\n"
        f"From now on, name it with --database or METER_DATABASE. {books.ledger.address} is no longer used."
    )


@click.group()
def journal() -> None:
    """Book what a data folder still holds."""


@journal.command("take-over")
@click.option("--force", is_flag=True, help="Drain it into this ledger even if it belongs to another.")
@books_options
def take_over(data_dir: Path | None, database: str | None, prices_file: Path | None, force: bool) -> None:
    """Drain the journal of a machine that is gone.

    --data-dir is that machine's data folder, or a copy of it.
    """
    books = _books_with_journal(data_dir, database, prices_file)
    click.echo(f"Booked {recovery.take_over(books, force):,} calls in {books.ledger.address}.")
    if count := books.folder.count_set_aside():
        warn(f"{count:,} records are set aside in {books.folder.set_aside}; see `meter journal retry`")


@journal.command()
@click.option("--force", is_flag=True, help="Also book calls of pruned days, which may count them twice.")
@books_options
def retry(data_dir: Path | None, database: str | None, prices_file: Path | None, force: bool) -> None:
    """Try again to book the records that were set aside.

    Exits with status 1 if any are left.
    """
    books, booked, left = _books_with_journal(data_dir, database, prices_file), 0, 0
    for path, problem in recovery.retry(books, force):
        if problem is None:
            booked += 1
        else:
            left += 1
            click.echo(plain(f"{path.name}: {problem}"))
    click.echo(f"{booked:,} set-aside calls are now on the books.")
    if left:
        raise MeterError(f"{left:,} records are still in {books.folder.set_aside}")


def _books_with_journal(data_dir: Path | None, database: str | None, prices_file: Path | None) -> Books:
    if data_dir and not (data_dir.expanduser() / "journal").is_dir():
        raise MeterError(f"{data_dir} is not a data folder: it has no journal")
    books = Books.as_last_served(data_dir, database, prices_file)
    click.get_current_context().call_on_close(books.ledger.close)
    return books
