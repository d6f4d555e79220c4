"""`meter reconcile`."""

from typing import TYPE_CHECKING, Any

import click

from meter.billing.keys import hint
from meter.cli.options import format_option, secret, upstream_option, warn, with_books
from meter.cli.printing import print_rows, print_table
from meter.errors import MeterError
from meter.ledger.books import Books
from meter.ledger.selection import NONE, Selection
from meter.ledger.times import day_of
from meter.pricing.money import readable

if TYPE_CHECKING:
    from meter.billing.reconcile import Reconciliation

GAP_STATUS = 3


@click.command()
@click.option("--since", metavar="DAY", help="The first UTC day. By default, the first of the month.")
@click.option("--until", metavar="DAY", help="Up to this UTC day, which is left out. By default, to the end of today.")
@click.option(
    "--tolerance",
    default="0.01",
    show_default=True,
    metavar="USD|N%",
    help="The gap allowed in each row, and in the total.",
)
@upstream_option
@format_option()
@with_books
def reconcile(books: Books, since: str | None, until: str | None, tolerance: str, upstream: str, format: str) -> None:
    """Compare the ledger with Anthropic's own reports, by day, model and key.

    It needs an admin key in ANTHROPIC_ADMIN_KEY. With issued keys, set METER_UPSTREAM_KEY too, so that they are
    compared with that key. The exit status is 3 if a gap is past the tolerance.
    """
    # Imported here, so that listing the commands does not load an HTTP client.
    from meter.billing import reconcile as judging
    from meter.billing.reconcile_api import AdminApi
    from meter.billing.reconcile_sides import UNMATCHED, Sides
    from meter.tap.settings import parse_base_url

    allowed = judging.Tolerance.parse(tolerance)
    start, end = judging.whole_days(Selection.parse(books.prices, since=since, until=until))
    if not (admin_key := secret("ANTHROPIC_ADMIN_KEY")):
        raise MeterError("set ANTHROPIC_ADMIN_KEY to an admin key of your organization, from the Claude Console")
    api = AdminApi(str(parse_base_url("upstream", upstream)), admin_key)
    upstream_hint = hint((secret("METER_UPSTREAM_KEY") or "").encode())
    found = judging.reconcile(Sides(books, api, upstream_hint, start, end), allowed)

    if format == "table":
        click.echo(f"The ledger and Anthropic, from {day_of(start)} until {day_of(end)} (UTC)\n")
        _print_gaps(found, judging.CAUSES)
    else:
        print_rows(format, judging.FIELDS, found.rows)
    if any(row["key"] == UNMATCHED for row in found.rows):
        warn(f"keys with no known hint are compared as one, {UNMATCHED}; for issued keys, set METER_UPSTREAM_KEY")
    click.echo(_verdict(found), err=format != "table")
    if not found.agrees:
        click.get_current_context().exit(GAP_STATUS)


def _print_gaps(found: Reconciliation, meanings: dict[str, str]) -> None:
    """Only the rows past the tolerance; the total is of all rows."""

    def amounts(row: dict[str, Any]) -> list[str]:
        return [readable(row[name]) for name in ("ledger_usd", "anthropic_usd", "gap_usd")]

    gaps = [row for row in found.rows if row["status"] != "ok"]
    rows = [
        [row["day"], (row["model"] or NONE).removeprefix("claude-"), row["key"] or NONE, row["cause"], *amounts(row)]
        for row in gaps
    ]
    total = ["all rows", "", "", "", *amounts(found.total)]
    print_table(["day", "model", "key", "likely cause", "ledger", "Anthropic", "gap"], rows, total, numbers_from=4)
    click.echo()
    for cause in dict.fromkeys(row["cause"] for row in gaps):
        click.echo(f"{cause}: {meanings[cause]}.")


def _verdict(found: Reconciliation) -> str:
    gaps, timing = (sum(row["status"] == status for row in found.rows) for status in ("gap", "timing"))
    verdict = f"Rows past the tolerance: {gaps:,} of {len(found.rows):,}" + f", and {timing:,} by timing" * bool(timing)
    return verdict + (". Their sum is past it; --format csv lists them." if not (gaps or found.agrees) else ".")
