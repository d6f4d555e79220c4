"""Plain tallies, which cost a call far less than the client library's locked ones, and become metrics at a scrape."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import accumulate

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

Series = tuple[str, ...]


def family(name: str, description: str, labels: str, values: Mapping[Series, float]) -> Metric:
    """A counter if its name ends in `_total`, else a gauge. `labels` is names with spaces between."""
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    metric = kind(name, description, labels=labels.split())
    for series, value in sorted(values.items()):
        metric.add_metric(series, value)
    return metric


def single(name: str, description: str, value: float) -> Metric:
    return family(name, description, "", {(): value})


class ModelHistogram:
    def __init__(self, name: str, description: str, bounds: Sequence[float]) -> None:
        self._name, self._description, self._bounds = name, description, [float(bound) for bound in bounds]
        self._counts: dict[str, list[int]] = defaultdict(lambda: [0] * (len(bounds) + 1))
        self._sums: dict[str, float] = defaultdict(float)

    def start(self, model: str) -> None:
        self._counts[model]

    def observe(self, model: str, value: float) -> None:
        self._counts[model][bisect_left(self._bounds, value)] += 1
        self._sums[model] += value

    def family(self) -> Metric:
        metric = HistogramMetricFamily(self._name, self._description, labels=["model"])
        bounds = [*map(str, self._bounds), "+Inf"]
        for model, counts in sorted(self._counts.items()):
            metric.add_metric([model], list(zip(bounds, accumulate(counts), strict=True)), self._sums[model])
        return metric
