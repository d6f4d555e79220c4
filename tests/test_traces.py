import os
import subprocess
import sys
import threading

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from meter.telemetry import otlp
from meter.telemetry.service import Telemetry
from meter.telemetry.vitals import Vitals
from tests.support import eventually
from tests.support.calls import closed_call
from tests.support.meter import KEY, environment
from tests.support.monitoring import Receiver, Scrape
from tests.support.upstream import MODEL, Reply, answer

TRACE, PARENT = "1f" * 16, "2e" * 8


@pytest.fixture
def collector():
    with Receiver() as receiver:
        yield receiver


@pytest.fixture
def traced(books, collector, monkeypatch):
    """Makes telemetry in this process, with traces on."""
    made = []

    def make(**variables):
        for name in [name for name in os.environ if name.startswith("OTEL_")]:
            monkeypatch.delenv(name)
        for name, value in {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url, **variables}.items():
            monkeypatch.setenv(name, value)
        made.append(Telemetry(books, Vitals(1)))
        return made[-1]

    yield make
    collector.answering.set()
    for telemetry in made:
        finish(telemetry)


def finish(telemetry):
    stopped = threading.Event()
    stopped.set()
    telemetry.run(stopped)


def exports(collector):
    requests = [ExportTraceServiceRequest.FromString(body) for *_, body in collector.posts]
    return [export for request in requests for export in request.resource_spans]


def spans(collector):
    return [span for export in exports(collector) for scope in export.scope_spans for span in scope.spans]


def plain(value):
    found = getattr(value, value.WhichOneof("value"))
    return [plain(item) for item in found.values] if value.HasField("array_value") else found


def attributes(owner):
    return {pair.key: plain(pair.value) for pair in owner.attributes}


def counted(telemetry, result):
    return Scrape(telemetry.scrape()[0]).sum("spans_total", result=result)


def test_a_call_is_a_child_of_its_callers_span(meter, upstream, collector):
    meter.run("keys", "name", "-", "web", input=KEY)
    meter.serve(upstream.url, OTEL_EXPORTER_OTLP_ENDPOINT=collector.url, OTEL_EXPORTER_OTLP_HEADERS="x-team=a")
    cached = {"cache_read_input_tokens": 2000, "cache_creation_input_tokens": 400}
    upstream.reply = Reply(answer(**cached, output_tokens_details={"thinking_tokens": 20}))
    meter.post(headers={"traceparent": f"00-{TRACE}-{PARENT}-01", "tracestate": "a=b", "x-meter-customer": "c"}).read()
    (span,) = eventually(lambda: spans(collector))
    call = meter.call()

    assert (span.name, span.kind, span.status.code) == (f"chat {MODEL}", span.SPAN_KIND_CLIENT, 0)
    assert (span.trace_id.hex(), span.parent_span_id.hex(), span.trace_state) == (TRACE, PARENT, "a=b")
    assert span.end_time_unix_nano - span.start_time_unix_nano == call["duration_ms"] * 10**6
    assert attributes(span) == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "anthropic",
        "gen_ai.request.model": MODEL,
        "gen_ai.request.max_tokens": 1024,
        "gen_ai.request.stream": True,
        "gen_ai.response.id": "msg_1",
        "gen_ai.response.model": MODEL,
        "gen_ai.response.finish_reasons": ["end_turn"],
        "gen_ai.response.time_to_first_chunk": call["ttft_ms"] / 1000,
        "gen_ai.usage.input_tokens": 3400,
        "gen_ai.usage.cache_read.input_tokens": 2000,
        "gen_ai.usage.cache_write.input_tokens": 400,
        "gen_ai.usage.output_tokens": 500,
        "gen_ai.usage.reasoning.output_tokens": 20,
        "http.response.status_code": 200,
        "url.path": "/v1/messages",
        "meter.id": call["id"],
        "meter.key": "web",
        "meter.customer": "c",
        "meter.outcome": "complete",
        "meter.usage_basis": "reported",
        "meter.cost_usd": 0.0126,
    }
    path, headers, _ = collector.posts[0]
    assert (path, headers["x-team"]) == ("/v1/traces", "a")
    assert attributes(exports(collector)[0].resource)["service.name"] == "meter"


def test_calls_metrics_and_stopping_go_on_while_the_collector_hangs(meter, upstream, collector):
    collector.answering.clear()
    meter.serve(upstream.url, OTEL_EXPORTER_OTLP_ENDPOINT=collector.url, OTEL_EXPORTER_OTLP_TIMEOUT=600)
    meter.post().read()
    eventually(lambda: collector.posts)
    assert {meter.post().read() for _ in range(20)} == {b"".join(answer())}
    assert Scrape(meter.admin("/metrics").read()).sum("requests_total") == 21
    meter.stop()
    assert len(collector.posts) == 1


def test_errors_odd_parents_and_unknown_costs(traced, collector):
    telemetry = traced(OTEL_SERVICE_NAME="gateway")
    telemetry.take(
        [
            closed_call(outcome="error", error_type="overloaded_error", traceparent="nonsense", max_tokens=10**30),
            closed_call(traceparent=f"00-{TRACE}-{PARENT}-00"),
            closed_call(outcome="interrupted", usage=None, duration_ms=None),
            closed_call(generates=False, usage=None, free=True),
        ]
    )
    eventually(lambda: counted(telemetry, "exported") == 3)
    overloaded, interrupted, other = spans(collector)
    assert (overloaded.parent_span_id, overloaded.status.code) == (b"", overloaded.status.STATUS_CODE_ERROR)
    assert attributes(overloaded)["error.type"] == "overloaded_error"
    assert not {"meter.cost_usd", "gen_ai.usage.output_tokens"} & attributes(interrupted).keys()
    assert other.name == "/v1/messages"
    assert not [name for name in attributes(other) if name.startswith("gen_ai")]
    assert attributes(exports(collector)[0].resource)["service.name"] == "gateway"


def test_a_burst_is_exported_whole(traced, collector):
    telemetry, calls = traced(), [closed_call() for _ in range(5000)]
    telemetry.take(calls)
    eventually(lambda: counted(telemetry, "exported") == 5000, 120)
    assert [attributes(span)["meter.id"] for span in spans(collector)] == [call.id for call in calls]


def test_spans_that_are_lost_are_counted(traced, collector, monkeypatch):
    monkeypatch.setattr(otlp, "MAX_WAITING_CALLS", 10)
    collector.answering.clear()
    collector.status = 400
    telemetry = traced()
    telemetry.take([closed_call()])
    eventually(lambda: collector.posts)
    telemetry.take([closed_call() for _ in range(25)])
    collector.answering.set()
    eventually(lambda: counted(telemetry, "failed") == 11)
    assert (counted(telemetry, "dropped"), counted(telemetry, "exported")) == (15, 0)


@pytest.mark.parametrize(
    ("variables", "said"),
    [
        ({"OTEL_SDK_DISABLED": "True"}, ""),
        ({"OTEL_TRACES_EXPORTER": "none"}, ""),
        ({"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}, "traces are off: meter sends OTLP as http/protobuf, not grpc"),
        ({"OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT": "many"}, "traces are off: an OTEL_* variable is wrong"),
    ],
)
def test_settings_that_turn_traces_off(traced, caplog, variables, said):
    assert counted(traced(**variables), "exported") is None
    assert [message[: len(said)] for message in caplog.messages] == [said] * bool(said)


def test_without_the_extra_meter_says_so_and_goes_on(traced, caplog, monkeypatch):
    monkeypatch.delitem(sys.modules, "meter.telemetry.otlp")
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.trace", None)
    assert counted(traced(), "exported") is None
    assert "otel extra" in caplog.text


def test_nothing_of_opentelemetry_is_loaded_while_traces_are_off(tmp_path):
    script = """
import pathlib, sys
from meter.telemetry.service import Books, Telemetry, Vitals
Telemetry(Books(pathlib.Path(sys.argv[1])), Vitals(1)).scrape()
print([name for name in sys.modules if name.startswith("opentelemetry")])
"""
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path], env=environment()) == b"[]\n"
