"""The query API: `meter report`, `meter requests` and `meter show` over HTTP."""

import contextlib
import itertools
import logging
import socket
import struct
from collections.abc import Iterable, Iterator, Sequence

from aiohttp import web
from aiohttp.typedefs import Handler

from meter import output
from meter.admin.parameters import SELECTION, Parameters
from meter.admin.queries import Queries, status_of
from meter.errors import BadInput, MeterError
from meter.ledger import listing, report
from meter.ledger.times import rfc3339

MAX_LIMIT = 10_000
NOTICE = "X-Meter-Notice"

_CONTENT_TYPES = {"json": "application/json", "csv": "text/csv; charset=utf-8"}
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)

log = logging.getLogger(__name__)


class Api:
    def __init__(self, queries: Queries) -> None:
        self._queries = queries

    def application(self) -> web.Application:
        app = web.Application(middlewares=[_errors_as_json])
        app.router.add_get("/report", self._report)
        app.router.add_get("/requests", self._requests)
        app.router.add_get("/requests/{id}", self._show)
        return app

    async def _report(self, request: web.Request) -> web.StreamResponse:
        given = Parameters(request.query.items()).allow("by", *SELECTION, "format")
        format, selection = given.choice("format", *_CONTENT_TYPES), given.selection(self._queries.prices)
        by = report.parse_groupings(given.all("by") or report.DEFAULT_BY)
        found = await self._queries.run(report.report, self._queries.ledger, selection, by)
        return await self._send(request, _response(format, "report"), _encoded(format, found.fields, found.rows))

    async def _requests(self, request: web.Request) -> web.StreamResponse:
        given = Parameters(request.query.items()).allow(*SELECTION, "limit", "cursor", "format")
        format, selection = given.choice("format", *_CONTENT_TYPES), given.selection(self._queries.prices)
        limit, ledger = given.number("limit", listing.default_limit(format), MAX_LIMIT), self._queries.ledger
        first = await self._queries.run(
            listing.page, ledger, selection, limit or listing.PAGE_ROWS, given.one("cursor")
        )
        response = _response(format, "calls")
        pages: Iterable[listing.Page] = [first]
        if first.notice:
            response.headers.add(NOTICE, first.notice)
        if first.next_cursor and limit:
            # Left as typed, a start such as `7d` would move from page to page.
            since = rfc3339(max(0, selection.since)) if selection.since else None
            following = given.link(request.path, since=since, limit=limit, format=format, cursor=first.next_cursor)
            response.headers["Link"] = f'<{following}>; rel="next"'
        elif first.next_cursor:
            pages = itertools.chain(pages, listing.pages(ledger, selection, cursor=first.next_cursor))
        calls = (call for page in pages for call in page.calls)
        return await self._send(request, response, _encoded(format, listing.CALL_FIELDS, calls))

    async def _show(self, request: web.Request) -> web.StreamResponse:
        given = Parameters(request.query.items()).allow("format", "earlier")
        format = given.choice("format", *_CONTENT_TYPES)
        if format == "json" and given.one("earlier"):
            raise BadInput("earlier", "goes with format=csv; the JSON holds every earlier charge")
        call = await self._queries.run(listing.find, self._queries.ledger, request.match_info["id"])
        charges = [call, *call["earlier_charges"]]
        lines = charges[given.number("earlier", 0, len(charges) - 1)]["lines"]
        chunks = iter([output.json_object(call)]) if format == "json" else output.csv_table(listing.LINE_FIELDS, lines)
        return await self._send(request, _response(format, "charge"), chunks)

    async def _send(
        self, request: web.Request, response: web.StreamResponse, chunks: Iterator[bytes]
    ) -> web.StreamResponse:
        """Between chunks it holds no thread and no transaction, so a slow reader costs nothing."""
        if lag := await self._queries.run(self._queries.lag_notice):
            response.headers.add(NOTICE, lag)
        with contextlib.suppress(ConnectionError):
            await response.prepare(request)
            try:
                while request.method != "HEAD" and (chunk := await self._queries.run(next, chunks, None)):
                    await response.write(chunk)
            except MeterError as error:
                log.warning("a download was broken off: %s", error)
                _break_off(request)
        return response


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except MeterError as error:
        named = {"parameter": error.name} if isinstance(error, BadInput) else {}
        return web.json_response({"error": str(error), **named}, status=status_of(error))
    except web.HTTPNotFound:
        return web.json_response({"error": "the API has /api/report, /api/requests and /api/requests/ID"}, status=404)


def _response(format: str, name: str) -> web.StreamResponse:
    download = {"Content-Disposition": f'attachment; filename="meter-{name}.csv"'} if format == "csv" else {}
    return web.StreamResponse(headers={"Content-Type": _CONTENT_TYPES[format], **download})


def _encoded(format: str, fields: Sequence[str], rows: Iterable[output.Record]) -> Iterator[bytes]:
    return output.json_array(rows) if format == "json" else output.csv_table(fields, rows)


def _break_off(request: web.Request) -> None:
    """With a reset, since over HTTP/1.0 (as some proxies speak it) a plain close looks like the file's end."""
    if transport := request.transport:
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        transport.abort()
