"""Fetching the results of tenants' batches, since a batch that nobody downloads still costs money."""

import asyncio
import contextlib
import logging

import uuid_utils

from meter.billing.ownership import uncollected_batches
from meter.ledger.booking import BATCH_LIFETIME
from meter.ledger.call import Call
from meter.ledger.journal import Journal
from meter.ledger.times import now
from meter.tap import headers
from meter.tap.batch_metering import MAX_BATCH_OBJECT_BYTES, metering_for
from meter.tap.gate import Gate
from meter.tap.metering import Metering
from meter.tap.refusal import Refusal
from meter.tap.relay import credential_line
from meter.tap.routes import route_for
from meter.tap.upstream import Upstream
from meter.wire.batch import read_batch

FETCH_SECONDS = 1800

log = logging.getLogger(__name__)


class _Download:
    """A reply that goes to a metering, or else is kept."""

    def __init__(self, metering: Metering | None) -> None:
        self.body = b""
        self.done = asyncio.Event()
        self._metering = metering

    def on_head(self, status: int, reason: bytes, lines: headers.Headers, fields: headers.Fields) -> None:
        if self._metering:
            self._metering.on_head(status, fields)

    def on_body(self, data: bytes, last: bool) -> None:
        if self._metering:
            self._metering.on_body(data)
        else:
            self.body = (self.body + data)[:MAX_BATCH_OBJECT_BYTES]
        if last:
            if self._metering:
                self._metering.on_end()
            self.done.set()

    def on_failure(self, failure: Refusal) -> None:
        self.done.set()


class Collector:
    """Several meters may collect the same batch; the ledger still charges each result once."""

    def __init__(self, upstream: Upstream, upstream_key: str, journal: Journal, gate: Gate) -> None:
        self._upstream, self._key, self._journal, self._gate = upstream, upstream_key, journal, gate
        self._fetched: set[str | None] = set()

    async def run(self, interval: float) -> None:
        while True:
            await asyncio.sleep(interval)
            with contextlib.suppress(Refusal):
                outstanding = await self._gate.ask_ledger(uncollected_batches, now() - BATCH_LIFETIME)
                self._fetched &= {made.batch_id for made in outstanding}
                for made in outstanding:
                    if made.batch_id not in self._fetched and not self._journal.failure:
                        await self._collect(made)

    async def _collect(self, made: Call) -> None:
        path = f"/v1/messages/batches/{made.batch_id}"
        batch = read_batch(await self._get(path, None))
        if batch is None or batch.processing_status != "ended":
            return
        route = route_for("GET", f"{path}/results")
        call = Call(str(uuid_utils.uuid7()), now(), route.endpoint, made.key, None, made.customer, made.tags)
        metering = metering_for(self._journal, call, route)
        try:
            await self._get(route.endpoint, metering)
        finally:
            metering.cut_short("truncated")
        if call.batch_step == "collected" or call.unreadable:
            self._fetched.add(made.batch_id)
        if call.batch_step != "collected":
            log.warning("the results of %s could not all be collected", made.batch_id)

    async def _get(self, path: str, metering: Metering | None) -> bytes:
        lines = b"anthropic-version: 2023-06-01\r\n" + credential_line(self._key, route_for("GET", path))
        connection = self._upstream.idle_connection() or await self._upstream.connect()
        download = _Download(metering)
        connection.send(
            download, self._upstream.request_head("GET", path.encode(), lines), b"", head_only=False, more=False
        )
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(download.done.wait(), FETCH_SECONDS)
        finally:
            if not download.done.is_set():
                connection.abandon()
        return download.body
