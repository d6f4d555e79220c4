"""Following the journal for metrics and spans."""

import threading

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, generate_latest

from meter.ledger.books import Books
from meter.ledger.follower import Follower
from meter.telemetry.vitals import Vitals


class Telemetry:
    def __init__(self, books: Books, vitals: Vitals) -> None:
        self._follower = Follower(books.folder.journal, "telemetry")
        self._registry = CollectorRegistry()

    def run(self, stop: threading.Event) -> None:
        """Blocks until `stop` is set, and then follows the journal to its end."""
        while True:
            last_pass = stop.wait(0.5)
            while self._follower.follow(lambda calls: None):
                pass
            if last_pass:
                return

    def scrape(self) -> tuple[bytes, str]:
        """The metrics and their content type. It blocks."""
        return generate_latest(self._registry), CONTENT_TYPE_PLAIN_0_0_4
