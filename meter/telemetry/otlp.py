"""Sending spans to a collector. This module needs the `otel` extra."""

import queue
import threading
from collections.abc import Iterator

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, SERVICE_VERSION, Resource
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import SpanExportResult
from prometheus_client.core import Metric

from meter import __version__
from meter.ledger.call import Basis, Call
from meter.pricing.charge import Charge
from meter.telemetry import spans
from meter.telemetry.families import Series, family
from meter.telemetry.spans import Settled

MAX_WAITING_CALLS = 50_000
SPANS_PER_EXPORT = 512
LAST_EXPORT_SECONDS = 3


class SpanSender(SpanProcessor):
    """Calls wait as they are, and become spans only as fast as the collector takes them.

    The SDK's batching processor would drop most of a burst, and tell no metric.
    """

    def __init__(self) -> None:
        self._exporter = OTLPSpanExporter()
        provider = TracerProvider(resource=_resource(), shutdown_on_exit=False)
        provider.add_span_processor(self)
        self._tracer = provider.get_tracer("meter", __version__)
        self._waiting: queue.SimpleQueue[Settled | None] = queue.SimpleQueue()
        self._ended: list[ReadableSpan] = []
        self._counts: dict[Series, int] = {("exported",): 0, ("failed",): 0, ("dropped",): 0}
        self._thread = threading.Thread(target=self._run, name="spans", daemon=True)
        self._thread.start()

    def add(self, call: Call, charge: Charge | None, basis: Basis, key: str) -> None:
        if self._waiting.qsize() < MAX_WAITING_CALLS:
            self._waiting.put(Settled(call, charge, basis, key))
        else:
            self._counts["dropped",] += 1

    def finish(self) -> None:
        self._waiting.put(None)
        self._thread.join(LAST_EXPORT_SECONDS)

    def on_end(self, span: ReadableSpan) -> None:
        self._ended.append(span)

    def collect(self) -> Iterator[Metric]:
        yield family("meter_spans_total", "Spans, by what became of them.", "result", self._counts)

    def _run(self) -> None:
        while settled := self._waiting.get():
            spans.record(self._tracer, settled)
            if len(self._ended) >= SPANS_PER_EXPORT or self._waiting.empty():
                self._export()
        self._export()

    def _export(self) -> None:
        ended, self._ended = self._ended, []
        if ended:
            sent = self._exporter.export(ended) is SpanExportResult.SUCCESS
            self._counts["exported" if sent else "failed",] += len(ended)


def _resource() -> Resource:
    resource = Resource.create({SERVICE_VERSION: __version__})
    unnamed = str(resource.attributes[SERVICE_NAME]).startswith("unknown_service")
    return resource.merge(Resource({SERVICE_NAME: "meter"})) if unnamed else resource
