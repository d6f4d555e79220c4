"""Following the journal for metrics and spans."""

import logging
import os
import threading
from typing import TYPE_CHECKING

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, generate_latest

from meter.billing.directory import Directory
from meter.ledger.books import Books
from meter.ledger.call import Call, settle
from meter.ledger.follower import Follower
from meter.telemetry.budget_shares import BudgetShares
from meter.telemetry.health import Health
from meter.telemetry.labels import Labels
from meter.telemetry.spend import Spend
from meter.telemetry.traffic import Traffic
from meter.telemetry.vitals import Vitals

if TYPE_CHECKING:
    from meter.telemetry.otlp import SpanSender

PAUSE_SECONDS = 1

log = logging.getLogger(__name__)


class Telemetry:
    def __init__(self, books: Books, vitals: Vitals) -> None:
        self._prices = books.prices
        self._follower = Follower(books.folder.journal, "telemetry")
        self._directory = Directory(books)
        self._labels, self._traffic, self._spend = Labels(books.prices), Traffic(books.prices.models), Spend()
        self._budgets = BudgetShares(books.ledger, self._directory)
        self._spans = _span_sender()
        self._registry = CollectorRegistry()
        for collector in (self._traffic, self._spend, self._budgets, Health(books.folder, vitals), self._spans):
            if collector:
                self._registry.register(collector)
        self._lock = threading.Lock()
        self._last_batch: list[Call] = []
        self._counted_past_cursor: set[str] = set()
        self._problem: str | None = None

    def run(self, stop: threading.Event) -> None:
        """Blocks until `stop` is set, and then follows the journal to its end."""
        self._directory.start(stop)
        threading.Thread(target=self._budgets.run, args=(stop,), name="budgets", daemon=True).start()
        last_pass = False
        while not last_pass:
            last_pass = stop.wait(PAUSE_SECONDS)
            with self._lock:
                self._catch_up()
        if self._spans:
            self._spans.finish()

    def scrape(self) -> tuple[bytes, str]:
        """The metrics and their content type. It blocks."""
        with self._lock:
            self._catch_up()
            return generate_latest(self._registry), CONTENT_TYPE_PLAIN_0_0_4

    def _catch_up(self) -> None:
        try:
            while self._follower.follow(self.take):
                pass
            self._counted_past_cursor.clear()
            self._problem = None
        except OSError as error:
            # If it was the cursor that could not be saved, these calls will come again.
            self._counted_past_cursor.update(call.id for call in self._last_batch)
            if str(error) != self._problem:
                log.warning("the metrics cannot follow the journal: %s", error)
            self._problem = str(error)
        self._last_batch = []

    def take(self, closed: list[Call]) -> None:
        self._last_batch = closed
        for call in closed:
            try:
                if call.id not in self._counted_past_cursor:
                    self._count(call)
            except Exception as error:
                # Raising would hold the cursor here for ever.
                log.error("the metrics leave out call %s: %r", call.id, error)

    def _count(self, call: Call) -> None:
        charge, basis = settle(call, self._prices)
        name = known.name if (known := self._directory.known.keys.get(call.key)) else None
        # Not any 200: a path that needs no key would vouch for every key.
        accepted = call.status == 200 and (call.generates or call.usage is not None)
        key = self._labels.key(call.key, name, accepted)
        model, asked_model = self._labels.models(call, accepted)
        self._traffic.count(call, charge, basis, key, model, asked_model, issued=bool(known and known.secret_hash))
        self._spend.count(call, charge, key, model)
        if self._spans and call.batch_step != "result":
            self._spans.add(call, charge, basis, name or call.key)


def _span_sender() -> SpanSender | None:
    """None unless the standard variables ask for traces. Until then, nothing of OpenTelemetry is loaded."""

    def setting(name: str) -> str:
        """The variable for traces, or the one for all signals."""
        variables = (f"OTEL_EXPORTER_OTLP_TRACES_{name}", f"OTEL_EXPORTER_OTLP_{name}")
        return os.environ.get(variables[0]) or os.environ.get(variables[1], "")

    exporters = os.environ.get("OTEL_TRACES_EXPORTER", "").lower() or ("otlp" if setting("ENDPOINT") else "")
    if "otlp" not in exporters or os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true":
        return None
    if setting("PROTOCOL") not in ("", "http/protobuf"):
        log.error("traces are off: meter sends OTLP as http/protobuf, not %s", setting("PROTOCOL"))
        return None
    try:
        from meter.telemetry.otlp import SpanSender

        return SpanSender()
    except ImportError:
        log.error("traces are off: they need the otel extra, as in `pip install '.[otel]'`")
    except (ValueError, OSError) as error:
        log.error("traces are off: an OTEL_* variable is wrong: %s", error)
    return None
