"""The share used of each budget, read in the background so that no scrape waits on SQL."""

import logging
import threading
import time
from collections.abc import Iterator

from prometheus_client.core import Metric

from meter.billing.budgets import list_budgets
from meter.billing.directory import Directory
from meter.ledger.database import Ledger, Unavailable
from meter.telemetry.families import Series, family

PAUSE_SECONDS = 2
REST_PER_WORK = 100
"""Many budgets are read less often, to spare the database."""
LONGEST_PAUSE_SECONDS = 60

log = logging.getLogger(__name__)


class BudgetShares:
    """Through an outage the last figures stand, so that an alert on them does not clear."""

    def __init__(self, ledger: Ledger, directory: Directory) -> None:
        self._ledger, self._directory = ledger, directory
        self._shares: dict[Series, float] = {}

    def run(self, stop: threading.Event) -> None:
        pause = 0.0
        while not stop.wait(pause):
            began = time.monotonic()
            try:
                self._refresh()
                pause = min(PAUSE_SECONDS + (time.monotonic() - began) * REST_PER_WORK, LONGEST_PAUSE_SECONDS)
            except Unavailable:
                pause = PAUSE_SECONDS  # The bookkeeper reports it.
            except Exception:
                log.exception("cannot read the budgets")
                pause = LONGEST_PAUSE_SECONDS

    def collect(self) -> Iterator[Metric]:
        yield family("meter_budget_used_ratio", "The share of a budget that is spent.", "scope name per", self._shares)

    def _refresh(self) -> None:
        known = self._directory.known
        budgets = list_budgets(self._ledger) if known.budgeted_keys or known.budgeted_customers else []
        self._shares = {(budget["scope"], budget["name"], budget["per"]): budget["share_used"] for budget in budgets}
