"""The few kinds of panel that the dashboards use, and their layout."""

import re
from collections.abc import Sequence
from typing import Any

from grafana_foundation_sdk.builders import bargauge, common, dashboard, stat, table, timeseries
from grafana_foundation_sdk.models import common as options
from grafana_foundation_sdk.models import dashboard as model

Panel = stat.Panel | timeseries.Panel | bargauge.Panel | table.Panel
Target = Any
"""A builder of a query, for either data source."""

COUNT, DOLLARS, SECONDS, SHARE = "short", "currencyUSD", "s", "percentunit"
GRID_WIDTH = 24
NOTHING = "-"


def figure(
    title: str, about: str, unit: str, target: Target, warn: float | None = None, alarm: float | None = None
) -> Panel:
    """One number, which turns orange from `warn` and red from `alarm`."""
    panel = stat.Panel().height(4).graph_mode(options.BigValueGraphMode.NONE).reduce_options(_last_value())
    steps = _steps("text" if warn is None and alarm is None else "green", orange=warn, red=alarm)
    return _filled(panel.thresholds(steps), title, about, unit, [target])


def lines(title: str, about: str, unit: str, *targets: Target) -> Panel:
    return _filled(_chart().min(0), title, about, unit, targets)


def stack(title: str, about: str, unit: str, *targets: Target) -> Panel:
    panel = _chart().draw_style(options.GraphDrawStyle.BARS).fill_opacity(80)
    panel.stacking(common.StackingConfig().mode(options.StackingMode.NORMAL))
    return _filled(panel, title, about, unit, targets)


def ranking(title: str, about: str, unit: str, target: Target, warn: float | None = None) -> Panel:
    """A bar for each series. With `warn`, the bars are shares of 1."""
    panel = bargauge.Panel().height(8).min(0).orientation(options.VizOrientation.HORIZONTAL)
    panel.display_mode(options.BarGaugeDisplayMode.BASIC).reduce_options(_last_value())
    # Grafana would otherwise leave out the name of a lone bar.
    panel.display_name(re.sub(r"{{(\w+)}}", r"${__field.labels.\1}", target.build().legend_format))
    panel.thresholds(_steps("blue", orange=warn))
    return _filled(panel.max(1) if warn else panel, title, about, unit, [target])


def listing(title: str, about: str, target: Target) -> Panel:
    """Columns whose names end in `USD` are dollars."""
    panel = table.Panel().height(10).filterable(True)
    panel.override_by_regexp("/USD$/", [model.DynamicConfigValue("unit", DOLLARS)])
    panel.override_by_field_type("string", [model.DynamicConfigValue("unit", "string")])
    return _filled(panel, title, about, "locale", [target])


def board(
    name: str, title: str, about: str, source: str, variables: Sequence[Any], rows: Sequence[Sequence[Panel]]
) -> dashboard.Dashboard:
    """Each row's panels share its width evenly."""
    built = dashboard.Dashboard(f"meter: {title}").uid(f"meter-{name}").description(about).tags(["meter"]).readonly()
    built.tooltip(model.DashboardCursorSync.CROSSHAIR)
    # The SDK's own placement would hide the links in a menu.
    built.link(
        dashboard.DashboardLink("meter").type(model.DashboardLinkType.DASHBOARDS).tags(["meter"]).placement(None)
    )
    built.variables([dashboard.DatasourceVariable("datasource").label("Data source").type(source), *variables])
    sized = [panel.span(GRID_WIDTH // len(row)) for row in rows for panel in row]
    for number, panel in enumerate(sized, 1):
        built.with_panel(panel.id(number).datasource(chosen(source)))
    return built


def chosen(source: str) -> options.DataSourceRef:
    return options.DataSourceRef(source, "${datasource}")


def _filled(panel: Panel, title: str, about: str, unit: str, targets: Sequence[Target]) -> Panel:
    named = [target.ref_id(chr(ord("A") + number)) for number, target in enumerate(targets)]
    return panel.title(title).description(about).unit(unit).no_value(NOTHING).targets(named)


def _chart() -> timeseries.Panel:
    legend = common.VizLegendOptions().show_legend(True).display_mode(options.LegendDisplayMode.LIST)
    tooltip = common.VizTooltipOptions().mode(options.TooltipDisplayMode.MULTI).sort(options.SortOrder.DESCENDING)
    return timeseries.Panel().height(8).legend(legend.placement(options.LegendPlacement.BOTTOM)).tooltip(tooltip)


def _last_value() -> common.ReduceDataOptions:
    return common.ReduceDataOptions().calcs(["lastNotNull"])


def _steps(base: str, **starts: float | None) -> dashboard.ThresholdsConfig:
    steps = [model.Threshold(start, color) for color, start in starts.items() if start is not None]
    return dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps([model.Threshold(None, base), *steps])
