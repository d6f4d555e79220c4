"""Metering for Message Batches, whose usage shows only in their results."""

import uuid
from collections.abc import Iterable

from msgspec.structs import replace

from meter.ledger import records
from meter.ledger.call import Call
from meter.ledger.journal import Journal
from meter.tap import headers
from meter.tap.metering import Metering
from meter.tap.routes import Kind, Route
from meter.wire.batch import ResultsReader, read_batch
from meter.wire.reader import Reader

MAX_BATCH_OBJECT_BYTES = 2**20

_RESULT_IDS = uuid.UUID("6d657465-7200-4000-8000-626174636865")


class BatchMetering(Metering):
    """Notes the id of a new batch, or each result of a finished one."""

    _results: ResultsReader | None = None
    _batch_object: bytes | None = None
    _all_noted = True

    def on_head(self, status: int, fields: headers.Fields) -> None:
        super().on_head(status, fields)
        if self.route.kind is Kind.NEW_BATCH:
            self._batch_object = b"" if status < 300 and not self.call.unreadable else None
        elif status in (200, 206):
            self.call.batch_id, self.call.batch_step = self.route.batch_id, "fetched"
            self._results = None if self.call.unreadable else ResultsReader()
            self._all_noted = status == 200

    def on_body(self, data: bytes) -> None:
        if self._results is None and self._batch_object is None:
            super().on_body(data)
            return
        try:
            plain = self._inflater.inflate(data) if self._inflater else data
            if self._results:
                self._note_results(self._results.feed(plain))
            elif self._batch_object is not None:
                self._batch_object = (self._batch_object + plain)[:MAX_BATCH_OBJECT_BYTES]
        except Exception as error:
            self._results = self._batch_object = None
            self._give_up(error)

    def on_end(self) -> None:
        call = self.call
        if self._results:
            self._note_results(self._results.finish())
            call.unreadable = self._results.bad_lines > 0
            if self._all_noted and not call.unreadable:
                call.batch_step = "collected"
        elif self._batch_object and (batch := read_batch(self._batch_object)):
            call.batch_id, call.batch_step, call.free = batch.id, "created", True
        super().on_end()

    def _note_results(self, results: Iterable[tuple[str, Reader]]) -> None:
        download = self.call
        for custom_id, reader in results:
            usage = reader.usage()
            result = Call(
                # The same in every download, which is how the ledger knows a result again.
                str(uuid.uuid5(_RESULT_IDS, f"{download.batch_id}/{custom_id}")),
                download.started_at,
                download.endpoint,
                download.key,
                customer=download.customer,
                tags=download.tags,
                status=200,
                outcome="complete",
                message_id=reader.message_id,
                model=reader.model,
                stop_reason=reader.stop_reason,
                usage=usage and replace(usage, batch=True),
                container_id=reader.container_id,
                batch_id=download.batch_id,
                batch_step="result",
            )
            self._journal.append(records.RESULT, result)
            self._all_noted &= self._journal.failure is None


def metering_for(journal: Journal, call: Call, route: Route) -> Metering:
    call.generates = route.generates
    call.free = not (route.generates or route.kind is Kind.OTHER or route.kind is Kind.NEW_BATCH)
    of_batch = not route.generates and route.kind in (Kind.NEW_BATCH, Kind.BATCH_RESULTS)
    return (BatchMetering if of_batch else Metering)(journal, call, route)
