"""Spend over time, as stacked bars."""

import bisect
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import pygal
from markupsafe import Markup
from pygal.style import Style

from meter.admin import formats
from meter.admin.overview import pico
from meter.admin.window import Window
from meter.ledger.database import Ledger
from meter.ledger.report import CAVEATS, Report, report
from meter.ledger.selection import NONE, ROW_DIMENSIONS
from meter.ledger.times import parse_time, to_datetime
from meter.pricing.money import PICO_PER_USD, readable, usd

COLOURS = 7
"""How many of the dearest groups are drawn apart. The style sheet has one more colour, for the rest."""

_AXIS_LABELS = {"hour": "{0:%a %H:%M}", "day": "{0:%a} {0.day} {0:%b}", "month": "{0:%b %Y}"}
_SIZES = {"wide": (1120, 280, 12), "narrow": (360, 230, 4)}


@dataclass(frozen=True)
class Chart:
    legend: list[str]
    drawings: dict[str, Markup]
    """One SVG for each width of screen, since scaling one would scale its text."""


def spend_chart(ledger: Ledger, groups: Report, window: Window, link: Callable[[int, int], str]) -> Chart | None:
    """`link` gives the address for a bar's range of time. None if there is no cost to draw."""
    if not pico(groups.total):
        return None
    by, edges = groups.by[0], window.edges()
    names = [row[by] for row in groups.rows[:COLOURS]]
    stacks = _stacks(ledger, groups, window, names)
    legend = [name or NONE for name in names] + [f"{len(groups.rows) - COLOURS:,} more"] * (len(stacks) > COLOURS)
    series: list[list[dict[str, Any]]] = [[] for _ in stacks]
    for bar, segments in enumerate(zip(*stacks, strict=True)):
        when, whole = formats.span(edges[bar], edges[bar + 1], window.zone), _amount(sum(segments, Counter()))
        target = {"href": link(edges[bar], edges[bar + 1]), "aria-label": f"{when}: {whole}"}
        for values, name, segment in zip(series, legend, segments, strict=True):
            values.append({"value": segment["cost"] / PICO_PER_USD})
            if segment["cost"]:
                values[-1] |= {"tooltip": f"{when}\n{name}: {_amount(segment)}\nAll: {whole}", "xlink": target}
                # The keyboard and screen readers stop once at each bar.
                target = {"href": target["href"], "tabindex": "-1", "aria-hidden": "true"}
    return Chart(legend, {size: _draw(series, window, *details) for size, details in _SIZES.items()})


def _stacks(ledger: Ledger, groups: Report, window: Window, names: list[str | None]) -> list[list[Counter[str]]]:
    """For each name, and then for the rest if there is any, the cost and the caveats in each bar."""
    by, period, edges, selection = groups.by[0], window.period, window.edges(), groups.selection
    has_rest = len(groups.rows) > len(names)
    stacks: list[list[Counter[str]]] = [[Counter() for _ in edges[1:]] for _ in range(len(names) + has_rest)]

    def count(stack: int, row: dict[str, Any], sign: int = 1) -> None:
        bar = bisect.bisect_right(edges, parse_time(period, row[period], window.zone), 1, len(edges) - 1) - 1
        stacks[stack][bar].update({"cost": sign * pico(row), **{name: sign * row[name] for name in CAVEATS}})

    # Thousands of customers times a hundred days is too much to fetch, so the rest is found by subtraction.
    subtracts = has_rest and by in ROW_DIMENSIONS
    named = replace(selection, filters={**selection.filters, by: [name or "" for name in names]})
    for row in report(ledger, named if subtracts else selection, [period, by]).rows:
        if row[by] in names or has_rest:
            count(names.index(row[by]) if row[by] in names else -1, row)
        if subtracts:
            count(-1, row, -1)
    for row in report(ledger, selection, [period]).rows if subtracts else ():
        count(-1, row)
    return stacks


def _amount(segment: Counter[str]) -> str:
    caveats = formats.caveats(segment)
    return readable(usd(segment["cost"])) + f"* ({caveats})" * bool(caveats)


def _draw(series: list[list[dict[str, Any]]], window: Window, width: int, height: int, labels: int) -> Markup:
    starts = window.edges()[:-1]
    step = -(-len(starts) // labels)
    chart = pygal.StackedBar(
        width=width,
        height=height,
        margin=4,
        margin_top=10,
        margin_right=16,
        style=Style(label_font_size=12),
        x_labels=[
            "" if bar % step else _AXIS_LABELS[window.period].format(to_datetime(start, window.zone))
            for bar, start in enumerate(starts)
        ],
        truncate_label=-1,
        min_scale=3,
        max_scale=6,
        value_formatter=formats.axis_dollars,
        show_legend=False,
        no_prefix=True,
        css=[],
        js=[],
        disable_xml_declaration=True,
    )
    for values in series:
        chart.add("", values)
    return Markup(chart.add_xml_filter(_bare).render())


def _bare(svg: Any) -> Any:
    """Without pygal's script, styles and data for them, which the page's policy forbids."""
    for parent in list(svg.iter()):
        for child in list(parent):
            is_for_script = child.tag in ("defs", "desc") or "overlay" in child.get("class", "")
            if is_for_script or (child.tag == "title" and parent.tag != "a"):
                parent.remove(child)
    del svg.attrib["id"]
    return svg
