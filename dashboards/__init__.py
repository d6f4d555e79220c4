"""The generator of the Grafana dashboards beside it. `make dashboards` writes them."""

import json
import warnings

from grafana_foundation_sdk.cog.encoder import JSONEncoder

# The SDK prefers its newer format, but the classic one is what every Grafana imports.
with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
    from dashboards import health, latency, ledger, spend, traffic


def files() -> dict[str, str]:
    """Each dashboard's JSON, by file name."""
    boards = (module.build() for module in (traffic, latency, spend, health, ledger))
    return {
        f"{board.uid.removeprefix('meter-')}.json": json.dumps(board, cls=JSONEncoder, indent=1, sort_keys=True) + "\n"
        for board in boards
    }
