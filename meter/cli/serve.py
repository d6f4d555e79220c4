"""`meter serve`."""

from pathlib import Path
from typing import Any

import click

from meter import __version__
from meter.cli.options import books_options, secret, setting, upstream_option
from meter.ledger.books import Books
from meter.tap.settings import TapSettings, parse_base_url

_PORT = click.IntRange(0, 65535)
_SECONDS: dict[str, Any] = {"type": click.FloatRange(0, 10**6), "metavar": "SECONDS"}
_SOME_SECONDS: dict[str, Any] = {"type": click.FloatRange(0.05, 10**6), "metavar": "SECONDS"}


@click.command()
@setting("--host", default="127.0.0.1", help="The address that the tap listens on.")
@setting("--port", type=_PORT, default=8787, metavar="PORT", help="The tap's port; 0 picks a free one.")
@setting("--admin-host", default="127.0.0.1", help="The admin port's address. Beyond loopback it needs a token.")
@setting("--admin-port", type=_PORT, default=8788, metavar="PORT", help="For the page, the API, metrics and health.")
@upstream_option
@books_options
@setting("--workers", type=click.IntRange(1, 256), default=1, metavar="N", help="How many taps share the port.")
@setting(
    "--on-disconnect",
    type=click.Choice(["cancel", "drain"], case_sensitive=False),
    show_default="cancel; drain with issued keys",
    help="When a client leaves: cancel its call, or read on to get the exact count.",
)
@setting(
    "--on-journal-failure",
    type=click.Choice(["refuse", "relay"], case_sensitive=False),
    default="refuse",
    help="When the journal cannot be written: answer 503, or relay and risk the records.",
)
@setting(
    "--drain-timeout",
    default=TapSettings.drain_timeout,
    **_SECONDS,
    help="How long open calls get to finish after SIGTERM.",
)
@setting(
    "--drain-delay",
    default=TapSettings.drain_delay,
    **_SECONDS,
    help="How long the port stays open after SIGTERM, for a balancer.",
)
@setting(
    "--connect-timeout",
    default=TapSettings.connect_timeout,
    **_SOME_SECONDS,
    help="How long connecting to the upstream may take.",
)
@setting(
    "--idle-timeout",
    default=TapSettings.idle_timeout,
    **_SOME_SECONDS,
    help="How long the upstream may be silent during a call.",
)
@setting(
    "--client-timeout",
    default=TapSettings.client_timeout,
    **_SOME_SECONDS,
    help="How long a client may take to send, or not read.",
)
@setting(
    "--collect-interval",
    default=TapSettings.collect_interval,
    **_SOME_SECONDS,
    help="How often issued keys' batches are checked.",
)
@setting("--public-url", metavar="URL", help="The tap's URL for clients. By default, from each request's Host.")
def serve(data_dir: Path | None, database: str | None, prices_file: Path | None, **options: Any) -> None:
    """Relay calls to the API, and meter them.

    Two secrets are read only from the environment. With METER_UPSTREAM_KEY, only keys from `meter keys create`
    are admitted, and this one is sent in their place. METER_ADMIN_TOKEN puts the admin port behind a token.
    """
    # Imported here, so that listing the commands does not load a web server.
    from meter.server import supervisor

    upstream_key, public_url = secret("METER_UPSTREAM_KEY"), options.pop("public_url")
    tap = TapSettings(
        upstream=parse_base_url("upstream", options.pop("upstream")),
        upstream_key=upstream_key,
        public_url=public_url and str(parse_base_url("public-url", public_url)).rstrip("/"),
        drain_on_disconnect=(options.pop("on_disconnect") or ("drain" if upstream_key else "cancel")) == "drain",
        relay_without_journal=options.pop("on_journal_failure") == "relay",
        **{name: options.pop(name) for name in list(options) if name.endswith(("_timeout", "_delay", "_interval"))},
    )
    settings = supervisor.ServerSettings(tap, admin_token=secret("METER_ADMIN_TOKEN"), **options)
    books = Books(data_dir, database, prices_file)

    def announce(tap_url: str, admin_url: str) -> None:
        click.echo(
            f"meter {__version__} relays {tap_url} to {tap.upstream}\n"
            f"  page    {admin_url}\n"
            f"  ledger  {books.ledger.address}\n"
            f"  keys    {'only those from `meter keys create`' if upstream_key else 'callers bring their own'}\n"
            f"Point a client at it:\n\n  export ANTHROPIC_BASE_URL={tap.public_url or tap_url}\n"
        )

    supervisor.serve(books, settings, announce)
