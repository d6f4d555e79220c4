"""Metrics by key and model: tokens, money and rate limits."""

from collections.abc import Iterator
from operator import add

from prometheus_client.core import Metric

from meter.ledger.call import Call
from meter.ledger.times import SECOND, now
from meter.pricing.charge import KINDS, Charge
from meter.pricing.money import PICO_PER_USD
from meter.telemetry.families import Series, family
from meter.telemetry.labels import MAX_KEY_MODEL_PAIRS, OTHER
from meter.wire.usage import Tokens

RATE_LIMIT_LIFETIME = 300 * SECOND

_SUMS = (*KINDS, "cost", "saved", "lost")
_NOTHING = (0,) * len(_SUMS)


class Spend:
    def __init__(self) -> None:
        self._sums: dict[Series, tuple[int, ...]] = {(OTHER, OTHER): _NOTHING}
        self._rate_limits: dict[Series, tuple[int, dict[str, int]]] = {}

    def count(self, call: Call, charge: Charge | None, key: str, model: str) -> None:
        pair = (key, model)
        if charge and charge.lines:
            if pair not in self._sums and len(self._sums) > MAX_KEY_MODEL_PAIRS:
                pair = (OTHER, model)
            # A counter cannot fall, so what caching saved and what it lost are counted apart.
            saved = charge.saved
            more = (*charge.quantities, charge.cost or 0, saved if saved > 0 else 0, -saved if saved < 0 else 0)
            self._sums[pair] = tuple(map(add, self._sums.get(pair, _NOTHING), more, strict=False))
        if call.rate_limits and call.generates and pair in self._sums:
            # Headers come at a call's start, so a long call's are older than those of one that ended before it.
            latest = self._rate_limits.get(pair)
            if latest is None or call.started_at >= latest[0]:
                self._rate_limits[pair] = (call.started_at, call.rate_limits)

    def collect(self) -> Iterator[Metric]:
        sums = {pair: dict(zip(_SUMS, values, strict=True)) for pair, values in self._sums.items()}
        tokens = {(*pair, kind): values[kind] for pair, values in sums.items() for kind in Tokens._fields}
        yield family("meter_tokens_total", "Tokens used. The kinds do not overlap.", "key model kind", tokens)
        for name, description, field, unit in (
            ("web_searches", "Web searches made for calls.", "web_search", 1),
            ("cost_usd", "Dollars that priced calls cost, before any markup.", "cost", PICO_PER_USD),
            ("cache_savings_usd", "Dollars saved, on the calls that caching made cheaper.", "saved", PICO_PER_USD),
            ("cache_losses_usd", "Dollars lost, on the calls that cache writes made dearer.", "lost", PICO_PER_USD),
        ):
            amounts = {pair: values[field] / unit for pair, values in sums.items()}
            yield family(f"meter_{name}_total", description, "key model", amounts)
        yield from self._rate_limit_families()

    def _rate_limit_families(self) -> Iterator[Metric]:
        oldest = now() - RATE_LIMIT_LIFETIME
        self._rate_limits = {pair: seen for pair, seen in self._rate_limits.items() if seen[0] > oldest}
        for name, description, suffix in (
            ("meter_rate_limit", "A rate limit, as the latest reply gave it.", "-limit"),
            ("meter_rate_limit_remaining", "What the latest reply said was left of a rate limit.", "-remaining"),
        ):
            values = {
                (*pair, header.removesuffix(suffix).replace("-", "_")): value
                for pair, (_, headers) in self._rate_limits.items()
                for header, value in headers.items()
                if header.endswith(suffix)
            }
            yield family(name, description, "key model resource", values)
