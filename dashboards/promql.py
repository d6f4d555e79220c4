"""Queries and variables for the dashboards that read Prometheus."""

from collections.abc import Sequence

from grafana_foundation_sdk.builders.prometheus import Dataquery
from grafana_foundation_sdk.models import dashboard as model

from dashboards.panels import Panel, board, chosen, dashboard

SOURCE = "prometheus"
MODEL, KEY = 'model=~"$model"', 'key=~"$key"'


def series(metric: str, *matchers: str) -> str:
    everywhere = ('job=~"$job"', 'instance=~"$instance"')
    return f"meter_{metric}{{{', '.join((*everywhere, *matchers))}}}"


def rate(metric: str, *matchers: str, by: str = "") -> str:
    return f"{_sum(by)}(rate({series(metric, *matchers)}[$__rate_interval]))"


def total(metric: str, *matchers: str, by: str = "", over: str = "$__range") -> str:
    """increase() misses a new series' first sample, which can hold a whole batch, so that series counts in full."""
    counter = series(metric, *matchers)
    rise, watched = f"increase({counter}[{over}])", f"{series('start_time_seconds')} offset {over}"
    new = f"({counter} unless {counter} offset {over}) and on (job, instance) {watched}"
    return f"{_sum(by)}(({new}) unless {counter} < {rise} or {rise})"


def share(part: str, whole: str) -> str:
    """Empty, and not NaN, where the whole is 0."""
    return f"{part} / ({whole} > 0)"


def over_time(expression: str, legend: str) -> Dataquery:
    return Dataquery().expr(expression).legend_format(legend).range()


def at_end(expression: str, legend: str = "__auto") -> Dataquery:
    return Dataquery().expr(expression).legend_format(legend).instant()


def top(expression: str, legend: str) -> Dataquery:
    return at_end(f"sort_desc(topk(10, {expression}))", legend)


def live_board(name: str, title: str, about: str, rows: Sequence[Sequence[Panel]], **filters: str) -> model.Dashboard:
    """`filters` gives, for each label to filter by, a metric that has it."""
    sources = {"job": "meter_build_info", "instance": 'meter_build_info{job=~"$job"}'}
    sources |= {label: series(metric) for label, metric in filters.items()}
    variables = [
        dashboard.QueryVariable(label)
        .label(label.capitalize())
        .datasource(chosen(SOURCE))
        .query(f"label_values({source}, {label})")
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(model.VariableSort.ALPHABETICAL_ASC)
        .multi(True)
        .include_all(True)
        .all_value(".+")
        .current(model.VariableOption(True, "All", "$__all"))
        for label, source in sources.items()
    ]
    return board(name, title, about, SOURCE, variables, rows).time("now-3h", "now").refresh("30s").build()


def _sum(by: str) -> str:
    return f"sum by ({by}) " if by else "sum"
