"""A closed call as a span, in OpenTelemetry's GenAI conventions."""

from typing import Any, NamedTuple

from opentelemetry.context import Context
from opentelemetry.trace import SpanKind, StatusCode, Tracer
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from meter.ledger.call import Basis, Call
from meter.pricing.charge import Charge
from meter.pricing.money import PICO_PER_USD

_PROPAGATOR = TraceContextTextMapPropagator()


class Settled(NamedTuple):
    call: Call
    charge: Charge | None
    basis: Basis
    key: str
    """The key's name, else its fingerprint."""


def record(tracer: Tracer, settled: Settled) -> None:
    call = settled.call
    headers = {"traceparent": call.traceparent or "", "tracestate": call.tracestate or ""}
    attributes = {name: value for name, value in _attributes(settled).items() if value not in (None, "")}
    span = tracer.start_span(
        f"chat {call.requested_model or ''}".strip() if call.generates else call.endpoint,
        _PROPAGATOR.extract(headers, Context()),
        SpanKind.CLIENT,
        attributes,
        start_time=call.started_at * 1000,
    )
    if "error.type" in attributes:
        span.set_status(StatusCode.ERROR)
    span.end(call.started_at * 1000 + (call.duration_ms or 0) * 10**6)


def _attributes(settled: Settled) -> dict[str, Any]:
    call, charge, basis, key = settled
    found: dict[str, Any] = {
        "meter.id": call.id,
        "meter.key": key,
        "meter.customer": call.customer,
        "meter.outcome": call.outcome,
        "meter.usage_basis": basis,
        "meter.cost_usd": None if charge is None or charge.cost is None else charge.cost / PICO_PER_USD,
        "url.path": call.endpoint,
        "http.response.status_code": call.status,
        "error.type": None if call.outcome in ("complete", "disconnected") else call.error_type or call.outcome,
    }
    if not call.generates:
        return found
    found |= {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "anthropic",
        "gen_ai.request.model": call.requested_model,
        "gen_ai.request.max_tokens": _count(call.max_tokens),
        "gen_ai.request.stream": call.stream,
        "gen_ai.response.id": call.message_id,
        "gen_ai.response.model": call.model,
        "gen_ai.response.finish_reasons": call.stop_reason and [call.stop_reason],
        "gen_ai.response.time_to_first_chunk": None if call.ttft_ms is None else call.ttft_ms / 1000,
    }
    if charge and call.usage:
        uncached, read, written_5m, written_1h, output, _ = charge.quantities
        details = (call.usage.reported or {}).get("output_tokens_details")
        thinking = details.get("thinking_tokens") if isinstance(details, dict) else None
        found |= {
            # Unlike the API's count, the convention's includes the cached tokens.
            "gen_ai.usage.input_tokens": uncached + read + written_5m + written_1h,
            "gen_ai.usage.cache_read.input_tokens": read,
            "gen_ai.usage.cache_write.input_tokens": written_5m + written_1h,
            "gen_ai.usage.output_tokens": output,
            "gen_ai.usage.reasoning.output_tokens": _count(thinking),
        }
    return found


def _count(value: object) -> int | None:
    """A number past 64 bits cannot be encoded."""
    return value if type(value) is int and 0 <= value < 2**63 else None
