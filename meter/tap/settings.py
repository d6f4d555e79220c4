"""What a tap is told at start-up."""

from dataclasses import dataclass, field

from yarl import URL

from meter.errors import BadInput

DEFAULT_UPSTREAM = "https://api.anthropic.com"


@dataclass(frozen=True)
class TapSettings:
    upstream: URL
    upstream_key: str | None = field(default=None, repr=False)
    """When set, only issued keys are admitted."""
    public_url: str | None = None
    drain_on_disconnect: bool = False
    relay_without_journal: bool = False
    connect_timeout: float = 10
    idle_timeout: float = 3700
    client_timeout: float = 300
    drain_timeout: float = 600
    drain_delay: float = 0
    collect_interval: float = 60
    run_id: str | None = None
    """Set by `meter run`: calls get it as the tag `run`, and meter's own headers pass on, as they did without it."""


def parse_base_url(name: str, text: str) -> URL:
    """The text is not quoted back, as it may hold a password."""
    try:
        url = URL(text.strip())
    except ValueError:
        url = URL()
    if url.scheme not in ("http", "https") or not url.host or " " in url.host:
        raise BadInput(name, "must be a URL like https://api.anthropic.com")
    if url.user or url.password or url.query_string or url.fragment:
        raise BadInput(name, "takes a host, a port and a path prefix, but no login or query")
    return url
