"""Running queries so that a slow one, or a database that hangs, holds up nothing else."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

import sqlalchemy as sa

from meter.errors import BadInput, MeterError, NotFound
from meter.ledger.books import Books
from meter.ledger.database import Ledger, Unavailable
from meter.ledger.follower import backlog
from meter.ledger.listing import Ambiguous

THREADS = 4
TIMEOUT_SECONDS = 30
LAG_TO_MENTION_SECONDS = 5
_SQLITE_STEPS_BETWEEN_CHECKS = 200_000
_STATUSES = {BadInput: 400, NotFound: 404, Ambiguous: 409}

_deadline: ContextVar[float] = ContextVar("deadline")


class TooSlow(MeterError):
    """The time ran out, in the database or in the queue for a thread."""


class Queries:
    """It has threads and connections of its own, which health checks and metrics never wait for."""

    def __init__(self, books: Books, timeout: float = TIMEOUT_SECONDS) -> None:
        self.ledger = Ledger(books.ledger.url)
        self.prices = books.prices
        self._journal, self._timeout = books.folder.journal, timeout
        self._threads = ThreadPoolExecutor(THREADS, "query")
        sa.event.listen(self.ledger.engine, "begin", self._stop_at_deadline)

    async def run[T](self, work: Callable[..., T], *arguments: object) -> T:
        deadline = time.monotonic() + self._timeout

        def in_thread() -> T:
            _deadline.set(deadline)
            return work(*arguments)

        try:
            return await asyncio.wait_for(asyncio.wrap_future(self._threads.submit(in_thread)), self._timeout)
        except (TimeoutError, Unavailable) as error:
            if isinstance(error, Unavailable) and time.monotonic() < deadline:
                raise
            raise TooSlow(
                f"the ledger gave no answer in {self._timeout:g} s; try a shorter range, or the command line, "
                "which has no time limit"
            ) from None

    def lag_notice(self) -> str | None:
        """Says so if answers lack calls that still wait in the journal. It blocks."""
        with contextlib.suppress(OSError):
            if (age := backlog(self._journal).age) > LAG_TO_MENTION_SECONDS:
                return f"the ledger is {age:,.0f} seconds behind its journal, so the latest calls are missing"
        return None

    def _stop_at_deadline(self, connection: sa.Connection) -> None:
        """Otherwise a query that nobody waits for any more would keep its thread."""
        deadline = _deadline.get()
        if self.ledger.is_sqlite:
            sqlite: Any = connection.connection.driver_connection
            sqlite.set_progress_handler(lambda: time.monotonic() > deadline, _SQLITE_STEPS_BETWEEN_CHECKS)
        else:
            milliseconds = int(max(0, deadline - time.monotonic()) * 1000) + 1
            connection.exec_driver_sql(f"SET LOCAL statement_timeout = {milliseconds}")


def status_of(error: MeterError) -> int:
    return _STATUSES.get(type(error), 503)
