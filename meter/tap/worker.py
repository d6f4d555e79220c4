"""One tap process, from its first call to the end of its drain."""

import asyncio
import gc
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from time import monotonic

import aiofastnet
import uvloop
from aiohttp import web

from meter.billing.directory import Directory
from meter.ledger.books import Books
from meter.ledger.journal import Journal
from meter.tap.acceptor import Acceptor
from meter.tap.collector import Collector
from meter.tap.exchange import Exchange
from meter.tap.gate import Gate
from meter.tap.relay import Relay
from meter.tap.settings import TapSettings
from meter.tap.upstream import Upstream
from meter.telemetry.vitals import STALL_SECONDS, TapVitals

CHORE_SECONDS = 0.5
MAX_HEADER_BYTES = 2**16
# Fewer collections than Python's default, as each is slow when thousands of streams are open.
OBJECTS_BETWEEN_COLLECTIONS = 10_000
# Longer than load balancers keep an idle connection, so that they are the ones to close it.
CLIENT_KEEP_ALIVE_SECONDS = 650


class Worker:
    """`stop` begins the drain, and `hurry` ends the open calls at once."""

    def __init__(
        self,
        settings: TapSettings,
        upstream: Upstream,
        books: Books,
        vitals: TapVitals,
        stop: threading.Event,
        hurry: threading.Event,
    ) -> None:
        self._settings, self._upstream, self._vitals, self._stop, self._hurry = settings, upstream, vitals, stop, hurry
        self._journal = Journal(books.folder.journal)
        directory = Directory(books)
        directory.start(hurry)
        self._gate = Gate(books, directory, issued_only=settings.upstream_key is not None)
        self._relay = Relay(settings, upstream, self._journal, self._gate, vitals)

    def run(self, listener: socket.socket, collects_batches: bool) -> None:
        gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
        # Not closed: that would wait for threads that a hanging database may hold, and the process is ending.
        loop = aiofastnet.loop_factory(uvloop.new_event_loop)()
        loop.run_until_complete(self._serve(listener, collects_batches))
        self._journal.close()

    async def _serve(self, listener: socket.socket, collects_batches: bool) -> None:
        protocol = web.Server(
            self._relay.handle,
            handler_cancellation=True,
            access_log=None,
            auto_decompress=False,
            max_line_size=MAX_HEADER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
            keepalive_timeout=CLIENT_KEEP_ALIVE_SECONDS,
        )
        acceptor = Acceptor(listener, protocol)
        # A chore that fails ends the process, and the supervisor starts another.
        async with asyncio.TaskGroup() as group:
            chores = [group.create_task(self._keep_time()), group.create_task(self._keep_journal())]
            if collects_batches and (key := self._settings.upstream_key):
                collector = Collector(self._upstream, key, self._journal, self._gate)
                chores.append(group.create_task(collector.run(self._settings.collect_interval)))
            while not self._stop.is_set():
                await asyncio.sleep(0.1)
            await self._drain(acceptor)
            for chore in chores:
                chore.cancel()

    async def _drain(self, acceptor: Acceptor) -> None:
        relay = self._relay
        relay.draining = True
        for exchange in relay.exchanges:
            exchange.keep_alive = exchange.keep_alive and exchange.metering.call.status is not None
        port_closes = monotonic() + self._settings.drain_delay
        while monotonic() < port_closes and not self._hurry.is_set():
            await asyncio.sleep(0.02)
        acceptor.close()
        deadline = monotonic() + self._settings.drain_timeout
        while True:
            # A connection that was just accepted gets a moment to send its request.
            await asyncio.sleep(0.05)
            if not relay.exchanges or monotonic() > deadline or self._hurry.is_set():
                break
        for exchange in list(relay.exchanges):
            exchange.interrupt()

    async def _keep_time(self) -> None:
        vitals, exchanges = self._vitals, self._relay.exchanges
        while True:
            vitals.heartbeat, vitals.open_calls = monotonic(), len(exchanges)
            vitals.open_streams, vitals.stalled_streams = _count_streams(exchanges)
            await asyncio.sleep(CHORE_SECONDS)
            self._upstream.time_passed(CHORE_SECONDS)

    async def _keep_journal(self) -> None:
        journal, vitals = self._journal, self._vitals
        dropped_before = vitals.records_dropped
        with ThreadPoolExecutor(1, "journal") as thread:
            while True:
                journal.tend()
                vitals.journal_failing = journal.failure is not None
                vitals.records_dropped = dropped_before + journal.dropped
                if journal.needs_sync:
                    await asyncio.get_running_loop().run_in_executor(thread, journal.sync)
                await asyncio.sleep(CHORE_SECONDS)


def _count_streams(exchanges: set[Exchange]) -> tuple[int, int]:
    """All that are open, and those of them that are stalled."""
    streams = [exchange.metering for exchange in exchanges if exchange.metering.call.stream]
    due = monotonic() - STALL_SECONDS
    return len(streams), sum([stream.call.generates and stream.is_waiting_since(due) for stream in streams])
