"""The dashboards' files, and the views that they read. tests/test_stack.py runs every panel's query."""

import itertools
import json
import re
from datetime import UTC, datetime
from decimal import Decimal

import jsonschema
import pytest
import sqlalchemy as sa

import dashboards
from meter.ledger.report import report
from meter.ledger.selection import Selection
from tests.support import ROOT, outside_data
from tests.support.calls import closed_call, put
from tests.support.monitoring import boards, targets

each_board = pytest.mark.parametrize("board", boards().values(), ids=boards())
VIEWS = ("usage_by_hour", "usage_by_day", "charges_by_day", "call_details")
# The one place where a counter may stand bare: the allowance that `promql.total` makes before an increase.
NEW_SERIES = re.compile(
    r"\(\((meter_\w+\{[^}]*\}) unless \1 offset (\S+)\) and on \(job, instance\) "
    r'meter_start_time_seconds\{job=~"\$job", instance=~"\$instance"\} offset \2\) '
    r"unless \1 < (increase\(\1\[\2\]\)) or \3"
)


def test_the_committed_files_are_fresh():
    committed = {path.name: path.read_text() for path in (ROOT / "dashboards").glob("*.json")}
    assert committed == dashboards.files(), "run `make dashboards`"


@each_board
def test_it_fits_grafanas_schema(board):
    schema = json.loads((outside_data("grafana") / "dashboard.schema.json").read_text())
    # The schema wants objects here, where Grafana takes any value.
    schema["definitions"]["MatcherConfig"]["properties"]["options"] = {}
    schema["definitions"]["DynamicConfigValue"]["properties"]["value"] = {}
    jsonschema.Draft7Validator(schema).validate(board)


@each_board
def test_it_imports_into_any_grafana(board):
    source, *filters = board["templating"]["list"]
    chosen = {"type": source["query"], "uid": "${datasource}"}
    assert (source["name"], source["type"], board["editable"]) == ("datasource", "datasource", False)
    assert 8 <= len(board["uid"]) <= 40
    for variable in filters:
        assert (variable["datasource"], variable["refresh"], variable["multi"]) == (chosen, 2, True)
    assert set(re.findall(r"\$\{?([a-z]\w*)", json.dumps(board))) == {v["name"] for v in (source, *filters)}
    for panel in board["panels"]:
        assert panel["title"] and panel["description"] and panel["fieldConfig"]["defaults"]["unit"]
        assert panel["datasource"] == chosen
        assert len({target["refId"] for target in panel["targets"]}) == len(panel["targets"]) > 0
    assert len({panel["id"] for panel in board["panels"]}) == len(board["panels"])


@each_board
def test_its_panels_tile_the_page_under_a_row_of_figures(board):
    places = [panel["gridPos"] for panel in board["panels"]]
    cells = [
        cell
        for at in places
        for cell in itertools.product(range(at["y"], at["y"] + at["h"]), range(at["x"], at["x"] + at["w"]))
    ]
    assert sorted(cells) == list(itertools.product(range(max(cells)[0] + 1), range(24)))
    assert {panel["type"] for panel in board["panels"] if panel["gridPos"]["y"] == 0} == {"stat"}


def test_queries_filter_by_job_and_instance_and_take_rates_of_counters():
    for title, target in targets("expr"):
        selectors = re.findall(r"(\w+\()?(meter_\w+)(\{.*?\})?(\[.*?\])?", NEW_SERIES.sub(r" \3", target["expr"]))
        assert selectors, title
        for function, name, matchers, window in selectors:
            assert matchers.startswith('{job=~"$job", instance=~"$instance"'), title
            assert (function in ("rate(", "increase(")) == name.endswith(("_total", "_bucket")), title
            assert function != "rate(" or window == "[$__rate_interval]", title


def test_the_views_agree_with_the_report(books, database):
    huge = {"input_tokens": 10**12 - 1, "cache_read_input_tokens": 7, "server_tool_use": {"web_search_requests": 3}}
    put(books, *(closed_call(f"2026-03-0{n}T10:20", "claude-haiku-4-5", huge, customer="acme") for n in (1, 1, 2, 3)))
    expected = Decimal(report(books.ledger, Selection.parse(books.prices, since="2026-03-01")).total["cost_usd"])
    with books.ledger.reading() as connection:
        for view in VIEWS:
            cost = connection.scalar(sa.text(f"SELECT sum(cost_usd) FROM {view} WHERE customer = 'acme'"))
            assert cost == (expected if database else pytest.approx(float(expected))), view
        first = connection.execute(sa.text("SELECT min(hour), min(start_us) FROM usage_by_hour")).one()
        rates = dict(connection.execute(sa.text("SELECT DISTINCT kind, rate_usd FROM charges_by_day")).all())
    hour = datetime(2026, 3, 1, 10, tzinfo=UTC)
    assert first == (hour if database else "2026-03-01 10:00:00.000", hour.timestamp() * 10**6)
    assert (float(rates["output"]), float(rates["web_search"])) == pytest.approx((5, 0.01))


def test_the_views_show_what_is_not_known_as_null(books, database):
    put(books, closed_call(model="claude-next"), closed_call(usage=None, key=""))
    with books.ledger.reading() as connection:
        for view in set(VIEWS) - {"charges_by_day"}:
            rows = connection.execute(sa.text(f"SELECT key, customer, input_tokens, cost_usd FROM {view}"))
            assert set(rows) == {("a" * 16, None, 1000, None), (None, None, None, None)}


def test_every_column_of_the_views_is_documented(books):
    documented = set(re.findall(r"`(\w+)`", (ROOT / "docs/monitoring.md").read_text()))
    with books.ledger.reading() as connection:
        assert set(sa.inspect(connection).get_view_names()) == set(VIEWS)
        for view in VIEWS:
            assert {view, *connection.execute(sa.text(f"SELECT * FROM {view}")).keys()} <= documented
