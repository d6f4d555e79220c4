"""Metrics of how calls ended and how long they took."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import product

from prometheus_client.core import Metric

from meter.ledger.call import OUTCOMES, Basis, Call
from meter.ledger.rollups import FAILED_OUTCOMES
from meter.pricing.charge import KINDS, Charge
from meter.telemetry.families import ModelHistogram, Series, family, single
from meter.telemetry.labels import MAX_NEW_WORDS, NONE, OTHER, Capped
from meter.wire.reader import error_type_for

RESULTS = ("answered", "overloaded", "rate_limited", "failed", "invalid", "abandoned")
PHASES = ("http", "stream")
ERROR_TYPES = {*map(error_type_for, range(400, 600)), "truncated", OTHER}
STOP_REASONS = (
    *("end_turn", "max_tokens", "stop_sequence", "tool_use", "pause_turn", "refusal", "compaction"),
    *("model_context_window_exceeded", "schema_enforcement_failed", "server_timeout", OTHER),
)
SECONDS = (0.05, 0.1, 0.25, 0.5, 0.75, 1, 1.5, 2, 3, 5, 7.5, 10, 15, 20, 30, 60, 120, 300, 600, 1200, 1800, 3600)
TOKENS_A_SECOND = (5, 10, 20, 30, 40, 50, 60, 80, 100, 125, 150, 200, 300, 500, 1000)

_OUTPUT = KINDS.index("output")
_RESULT_OF_ERROR: dict[str | None, str] = {"overloaded_error": "overloaded", "rate_limit_error": "rate_limited"}


class Traffic:
    def __init__(self, priced_models: list[str]) -> None:
        models = [*priced_models, OTHER, NONE]
        self._requests = _zeros(models, OUTCOMES)
        self._generations = _zeros(models, RESULTS)
        self._key_generations = _zeros([OTHER], RESULTS)
        self._errors = _zeros(models, ["overloaded_error"], PHASES)
        self._stops = _zeros(STOP_REASONS)
        self._estimated, self._unpriced, self._unknown = (_zeros(models) for _ in range(3))
        self._reader_failures = 0
        self._error_types, self._stop_reasons = Capped(MAX_NEW_WORDS, ERROR_TYPES), Capped(MAX_NEW_WORDS, STOP_REASONS)
        self._first_token = ModelHistogram(
            "meter_time_to_first_token_seconds", "From a stream's request to its first content of any kind.", SECONDS
        )
        self._first_text = ModelHistogram(
            "meter_time_to_first_text_seconds", "From a stream's request to its first answer text.", SECONDS
        )
        self._duration = ModelHistogram(
            "meter_request_duration_seconds", "From the request to the end of a complete answer.", SECONDS
        )
        self._speed = ModelHistogram(
            "meter_output_tokens_per_second", "A complete stream's speed after its first token.", TOKENS_A_SECOND
        )
        self._histograms = (self._first_token, self._first_text, self._duration, self._speed)
        self._in_use: set[str] = set()
        self._start_model(OTHER)

    def count(
        self, call: Call, charge: Charge | None, basis: Basis, key: str, model: str, asked_model: str, issued: bool
    ) -> None:
        if model not in self._in_use:
            self._start_model(model)
        outcome = call.outcome or "interrupted"
        self._requests[model, outcome] += 1
        if outcome in FAILED_OUTCOMES:
            phase = "stream" if call.stream and call.status == 200 else "http"
            self._errors[model, self._error_types.label(call.error_type or "truncated"), phase] += 1
        if call.stop_reason:
            self._stops[self._stop_reasons.label(call.stop_reason),] += 1
        if charge is None:
            self._unknown[model,] += 1
        elif charge.cost is None:
            self._unpriced[model,] += 1
        if basis == "estimated":
            self._estimated[model,] += 1
        self._reader_failures += call.unreadable
        if call.generates and outcome != "rejected":
            result = "answered" if outcome == "complete" else _result_of_unfinished(call, issued)
            self._generations[asked_model, result] += 1
            if (key, result) not in self._key_generations:
                self._key_generations.update(_zeros([key], RESULTS))
            self._key_generations[key, result] += 1
            self._time(call, charge, model)

    def collect(self) -> Iterator[Metric]:
        asked = "Calls sent upstream to ask a model for an answer"
        for name, description, labels, values in (
            ("requests", "Calls that have ended, one for each row of the ledger.", "model outcome", self._requests),
            ("generations", f"{asked}, by the model asked for.", "model result", self._generations),
            ("key_generations", f"{asked}, by key.", "key result", self._key_generations),
            ("upstream_errors", "Calls that the upstream refused or failed.", "model error_type phase", self._errors),
            ("stop_reasons", "Why answers ended.", "stop_reason", self._stops),
            ("estimated_requests", "Calls whose final count never came.", "model", self._estimated),
            ("unpriced_requests", "Calls with usage that the price table has no rate for.", "model", self._unpriced),
            ("unknown_usage_requests", "Calls that may have cost money, with no usage read.", "model", self._unknown),
        ):
            yield family(f"meter_{name}_total", description, labels, values)
        # With no label, so that Prometheus sees it rise at a new model's first call.
        uncosted = sum(self._unpriced.values()) + sum(self._unknown.values())
        yield single("meter_requests_without_cost_total", "Calls that are unpriced or of unknown usage.", uncosted)
        yield single("meter_reader_failures_total", "Replies relayed but not understood.", self._reader_failures)
        yield from (histogram.family() for histogram in self._histograms)

    def _start_model(self, model: str) -> None:
        """Prometheus cannot see a rise from nothing, so the rarer series begin with a model's first call."""
        self._in_use.add(model)
        self._requests = _zeros([model], OUTCOMES) | self._requests
        self._generations = _zeros([model], RESULTS) | self._generations
        self._errors = _zeros([model], ERROR_TYPES, PHASES) | self._errors
        for counts in (self._estimated, self._unpriced, self._unknown):
            counts.setdefault((model,), 0)
        for histogram in self._histograms if model != NONE else ():
            histogram.start(model)

    def _time(self, call: Call, charge: Charge | None, model: str) -> None:
        if call.ttft_ms is not None:
            self._first_token.observe(model, call.ttft_ms / 1000)
        if call.first_text_ms is not None:
            self._first_text.observe(model, call.first_text_ms / 1000)
        if call.outcome == "complete" and call.duration_ms is not None:
            self._duration.observe(model, call.duration_ms / 1000)
            if charge and call.ttft_ms is not None and call.duration_ms > call.ttft_ms:
                output = charge.quantities[_OUTPUT]
                self._speed.observe(model, output * 1000 / (call.duration_ms - call.ttft_ms))


def _result_of_unfinished(call: Call, issued: bool) -> str:
    if call.outcome not in FAILED_OUTCOMES:
        return "abandoned"
    if issued and call.status in (401, 402):
        return "failed"  # The key that the API refused is meter's own.
    return _RESULT_OF_ERROR.get(call.error_type) or ("invalid" if 400 <= (call.status or 0) < 500 else "failed")


def _zeros(*values: Iterable[str]) -> dict[Series, int]:
    """Every combination at 0."""
    return defaultdict(int, dict.fromkeys(product(*values), 0))
