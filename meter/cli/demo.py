"""`meter demo`."""

import os
import shlex
import shutil
import sys
from pathlib import Path
from typing import Any

import click
import platformdirs

from meter.cli.options import secret
from meter.cli.serve import serve

_LISTENING = [option for option in serve.params if option.name in ("host", "port", "admin_host", "admin_port")]


@click.command(params=_LISTENING)
@click.option(
    "--data-dir",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="A folder for the demo alone. By default, meter-demo beside the usual data folder.",
)
@click.option("--database", metavar="URL", help="A database for the demo alone. By default, SQLite in its folder.")
def demo(data_dir: Path | None, database: str | None, **listening: Any) -> None:
    """Try meter on invented calls, with no key and no network.

    It refuses a folder or database that holds anything else, and ignores METER_DATA_DIR, METER_DATABASE,
    METER_PRICES, METER_UPSTREAM and METER_UPSTREAM_KEY. METER_ADMIN_TOKEN puts the admin port behind a token.
    """
    from meter.demo import history, ownership, server
    from meter.ledger.times import now

    token = secret("METER_ADMIN_TOKEN")
    with ownership.claimed(data_dir or platformdirs.user_data_path("meter-demo", appauthor=False), database) as books:
        history.fill(books, now())
    # After `make demo`, the command is only in the project's virtual environment.
    program = "meter" if shutil.which("meter") else str(Path(sys.executable).with_name("meter"))
    report = [program, "report", "--data-dir", str(books.folder.path), "--since", "7d", "--by", "key,model"]
    if database or os.environ.get("METER_DATABASE"):
        # Named in full, so that the variable cannot lead to the real ledger. The address has no password.
        report += ["--database", "sqlite:///" * books.ledger.is_sqlite + books.ledger.address]

    def announce(tap_url: str, admin_url: str) -> None:
        click.echo(
            "meter demo: a week of invented history, and live calls to a simulated API. Ctrl-C ends it.\n"
            f"  page    {admin_url}\n"
            f"  tap     {tap_url}\n"
            f"  ledger  {books.ledger.address}\n"
            f"Open the page, or try this in another terminal:\n\n  {shlex.join(report)}\n"
        )

    server.serve(books, announce, admin_token=token, **listening)
