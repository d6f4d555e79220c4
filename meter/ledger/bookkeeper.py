"""The bookkeeper: drains a data folder's journal into its ledger."""

import logging
import threading
import time
from collections.abc import Sequence

from meter.errors import MeterError
from meter.garbage import uncollected
from meter.ledger import records
from meter.ledger.booking import book, release_stale_holds
from meter.ledger.books import Books
from meter.ledger.call import Call
from meter.ledger.database import Refused, Unavailable
from meter.ledger.folder import WrongLedger
from meter.ledger.follower import Follower, backlog, caught_up_check, sweep, writers
from meter.ledger.journal import Journal
from meter.ledger.times import now

PAUSE_SECONDS = 0.4
RETRY_SECONDS = 1
HOUSEKEEPING_SECONDS = 5
COMMAND_WAIT_SECONDS = 3

log = logging.getLogger(__name__)


class Bookkeeper:
    """Whoever makes one must hold the folder's `books` lock. With `for_server`, it serves the metrics too."""

    def __init__(self, books: Books, for_server: bool = False) -> None:
        self.booked = 0
        self._books = books
        self._for_server = for_server
        self._follower = Follower(books.folder.journal, "ledger", self._put_damage_aside)
        self._journal: Journal | None = None

    def drain(self, followers: Sequence[str]) -> None:
        more = True
        while more:
            with uncollected():
                more = self._follower.follow(self.take)
            sweep(self._books.folder.journal, followers)

    def run(self, stop: threading.Event) -> None:
        """Keep the books until `stop` is set, through any outage; then try once more."""
        books, problem, housekeeping_due = self._books, None, 0.0
        while True:
            last_pass = stop.is_set()
            if last_pass and self._journal:
                self._journal.close()
                self._journal, self._for_server = None, False
            try:
                if problem is not None or not housekeeping_due:
                    books.folder.claim(books.database, books.ledger.prepare())
                self.drain(records.FOLLOWERS)
                if time.monotonic() >= housekeeping_due:
                    release_stale_holds(books.ledger, now())
                    housekeeping_due = time.monotonic() + HOUSEKEEPING_SECONDS
                if problem is not None:
                    log.warning("the ledger has caught up")
                problem = None
            except (MeterError, OSError) as error:
                if str(error) != problem:
                    log.warning("%s; calls wait in the journal", error)
                problem = str(error)
            if self._journal:
                self._journal.tend()
            if last_pass:
                return
            stop.wait(PAUSE_SECONDS if problem is None else RETRY_SECONDS)

    def take(self, closed: list[Call], tries: int = 2) -> None:
        """Book calls, halving the list to find any that the ledger will not take."""
        prices = self._books.prices
        try:
            new = book(self._books.ledger, prices, closed)
        except Unavailable, MemoryError:
            raise
        except Exception as error:
            if len(closed) > 1:
                self.take(closed[: len(closed) // 2])
                self.take(closed[len(closed) // 2 :])
            elif tries > 1:
                # Another meter may just have booked the same batch result.
                self.take(closed, tries - 1)
            elif self._books.folder.put_aside("refused", records.to_line(records.CLOSED, closed[0])):
                log.error(
                    "call %s is set aside: %s", closed[0].id, error if isinstance(error, Refused) else repr(error)
                )
            return
        self.booked += len(new)
        for call in new if self._for_server else ():
            if call.batch_step == "result":
                self._journal = self._journal or Journal(self._books.folder.journal)
                self._journal.append(records.BOOKED, call)
        if self._journal:
            self._journal.sync()

    def _put_damage_aside(self, damage: bytes) -> None:
        if self._books.folder.put_aside("damaged", damage):
            log.error("%d damaged bytes of the journal are set aside in %s", len(damage), self._books.folder.set_aside)


def catch_up(books: Books) -> str | None:
    """For a command about to read: bring the ledger up to date. Returns a warning if it is not."""
    folder, ledger_id = books.folder, books.ledger.prepare()
    if not writers(folder.journal):
        return None
    caught_up, deadline = caught_up_check(folder.journal), time.monotonic() + COMMAND_WAIT_SECONDS
    try:
        folder.claim(books.database, ledger_id)
    except WrongLedger as error:
        with folder.lock("books") as unattended:
            stuck = not caught_up() if unattended else backlog(folder.journal).age > COMMAND_WAIT_SECONDS
        return f"some calls are not booked: {error}" if stuck else None
    while not caught_up():
        with folder.lock("books") as mine:
            if mine:
                with folder.lock("server") as unserved:
                    followers = ("ledger",) if unserved else records.FOLLOWERS
                Bookkeeper(books).drain(followers)
                return None
        if time.monotonic() > deadline:
            return "the ledger is behind its journal, so the latest calls are missing"
        time.sleep(0.02)
    return None
