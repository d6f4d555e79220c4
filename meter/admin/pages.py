"""The built-in page: an overview, a list of calls, and one call."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import jinja2
from aiohttp import web
from aiohttp.typedefs import Handler

from meter import __version__, output
from meter.admin import formats
from meter.admin.chart import COLOURS, spend_chart
from meter.admin.overview import RECENT_MINUTES, overview, pico
from meter.admin.parameters import SELECTION, Parameters
from meter.admin.queries import Queries, status_of
from meter.admin.window import presets, typed
from meter.errors import BadInput, MeterError
from meter.ledger import listing, report
from meter.ledger.call import OUTCOMES
from meter.ledger.rollups import FAILED_OUTCOMES
from meter.ledger.selection import NONE
from meter.ledger.times import day_of, now, parse_zone, start_of_month
from meter.pricing.money import in_full, readable
from meter.telemetry.vitals import Vitals

CALLS_ON_A_PAGE = 50
GROUPS_ON_A_PAGE = 50

_FOLDER = Path(__file__).parent


class Pages:
    def __init__(self, queries: Queries, vitals: Vitals, tap_url: str) -> None:
        self._queries, self._ledger, self._vitals = queries, queries.ledger, vitals
        self._templates = jinja2.Environment(
            loader=jinja2.FileSystemLoader(_FOLDER / "templates"),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        self._templates.filters |= {"readable": readable, "short": output.short_count, "pico": pico, "day": day_of}
        self._templates.globals |= {
            "formats": formats,
            "in_full": in_full,
            "version": __version__,
            "tap_url": tap_url,
            "CAVEATS": report.CAVEATS,
            "COLOURS": COLOURS,
            "NONE": NONE,
            "OUTCOMES": OUTCOMES,
            "FAILED": ",".join(FAILED_OUTCOMES),
            "RECENT_MINUTES": RECENT_MINUTES,
        }

    def routes(self) -> list[web.AbstractRouteDef]:
        return [
            web.get("/", self._handler(self._overview, "by", *SELECTION)),
            web.get("/calls", self._handler(self._calls, *SELECTION, "cursor")),
            web.get("/call", self._handler(self._call, "id", "tz")),
            web.static("/static", _FOLDER / "static"),
        ]

    def _handler(self, view: Callable[[Parameters], str], *names: str) -> Handler:
        """`view` runs on a query thread, its drawing and rendering included."""

        async def handle(request: web.Request) -> web.Response:
            if "" in request.query.values():
                # A form sends its empty fields too; the address is for sharing.
                filled = [(name, value) for name, value in request.query.items() if value]
                raise web.HTTPFound(request.rel_url.with_query(filled))
            given, status = Parameters(request.query.items()), 200
            try:
                html = await self._queries.run(view, given.allow(*names))
            except MeterError as error:
                status = status_of(error)
                html = self._render("error", given, path=request.path, error=error, status=status)
            return web.Response(text=html, content_type="text/html", status=status)

        return handle

    def _overview(self, given: Parameters) -> str:
        selection, moment = given.selection(self._queries.prices), now()
        by, *others = report.parse_groupings(given.all("by")) or report.DEFAULT_BY
        if others or by in report.PERIODS:
            raise BadInput("by", "the page takes one of key, customer, model, outcome or tag:NAME")
        if not (found := overview(self._ledger, selection, by, moment)):
            return self._render("empty", given, path="/")
        zone = selection.zone
        month = {"since": typed(start_of_month(moment, zone), zone)} if found.groups.selection != selection else {}

        def bar_link(since: int, until: int) -> str:
            edges = {"since": typed(max(0, since), zone), "until": typed(until, zone)}
            if found.window.period == "hour":
                return given.link("/calls", **edges)
            return given.link("/", by=given.all("by"), **edges)

        def calls_link(group: str | None) -> str:
            kind, _, tag = by.partition(":")
            value = [*given.all("tag"), f"{tag}={group or NONE}"] if tag else group or NONE
            return given.link("/calls", **month, **{kind: value})

        return self._render(
            "overview",
            given,
            path="/",
            by=by,
            zone=zone,
            found=found,
            rows=found.groups.rows[:GROUPS_ON_A_PAGE],
            earlier={row[by]: row for row in found.before.rows} if found.before else {},
            chart=spend_chart(self._ledger, found.groups, found.window, bar_link),
            calls_link=calls_link,
            month=month,
            presets=presets(moment, zone),
            open_calls=self._vitals.total("open_calls"),
            stalled=self._vitals.total("stalled_streams"),
        )

    def _calls(self, given: Parameters) -> str:
        selection = given.selection(self._queries.prices)
        page = listing.page(self._ledger, selection, CALLS_ON_A_PAGE, given.one("cursor"))
        if not (page.rows or page.notice or given.link("")):
            return self._render("empty", given, path="/calls")
        moment, zone = now(), selection.zone
        ranges = {"All time": (None, None), **presets(moment, zone)}
        ranges["This month"] = (typed(start_of_month(moment, zone), zone), None)
        return self._render("calls", given, path="/calls", selection=selection, page=page, presets=ranges)

    def _call(self, given: Parameters) -> str:
        if not (id := given.one("id")):
            raise BadInput("id", "give meter's id, a message id or a request id")
        zone = parse_zone(given.one("tz"))
        return self._render("call", given, path="/call", zone=zone, call=listing.find(self._ledger, id))

    def _render(self, name: str, given: Parameters, **values: Any) -> str:
        lag = None if name == "error" else self._queries.lag_notice()
        return self._templates.get_template(f"{name}.html").render(given=given, lag=lag, **values)
