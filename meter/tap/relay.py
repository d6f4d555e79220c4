"""Taking a call in: know the caller, read the request, journal it, and send it upstream."""

import asyncio
from collections.abc import AsyncIterator

import uuid_utils
from aiohttp import HttpVersion11, web

from meter.ledger.call import Call
from meter.ledger.journal import Journal
from meter.ledger.times import now
from meter.tap import headers, screening
from meter.tap.batch_metering import metering_for
from meter.tap.edits import HideUsageChunk, PointResultsAtMeter
from meter.tap.exchange import Exchange
from meter.tap.gate import Gate
from meter.tap.refusal import Refusal
from meter.tap.routes import MB, Kind, Route, route_for
from meter.tap.settings import TapSettings
from meter.tap.upstream import Upstream
from meter.telemetry.vitals import TapVitals
from meter.wire.inflate import Inflater, is_compressed
from meter.wire.reader import UNREADABLE
from meter.wire.request import Ask, batch_entries, prompt_bytes, read_ask


class Relay:
    def __init__(
        self, settings: TapSettings, upstream: Upstream, journal: Journal, gate: Gate, vitals: TapVitals
    ) -> None:
        self.exchanges: set[Exchange] = set()
        self.draining = False
        self._settings, self._upstream, self._journal, self._gate = settings, upstream, journal, gate
        self._vitals = vitals
        self._run_tag = {"run": settings.run_id} if settings.run_id else None
        self._tenants = settings.upstream_key is not None
        self._not_sent_up = headers.NOT_SENT_UP_FOR_TENANTS if self._tenants else headers.NOT_SENT_UP
        self._not_sent_down = headers.NOT_SENT_DOWN_FOR_TENANTS if self._tenants else headers.NOT_SENT_DOWN

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        target = request.raw_path
        if not target.startswith("/"):
            target = request.rel_url.raw_path_qs
        route = route_for(request.method, target.partition("?")[0])
        fields = headers.fields_of(request.raw_headers)
        call = Call(str(uuid_utils.uuid7()), now(), route.endpoint, tags=self._run_tag)
        try:
            self._gate.identify(call, fields)
        except Refusal as refusal:
            self._vitals.refused_for_key += 1
            return refusal.response()
        metering = metering_for(self._journal, call, route)
        exchange = Exchange(request, metering, self._not_sent_down, self._settings)
        exchange.keep_alive &= not self.draining
        self.exchanges.add(exchange)
        try:
            await self._send(request, target, fields, exchange)
            del fields  # This frame lives as long as the stream.
            return await exchange.reply()
        except _Unjournalled as refusal:
            self._vitals.refused_for_journal += 1
            call.outcome = "rejected"
            return refusal.response()
        except _Unreachable as unreachable:
            return exchange.refuse(unreachable.refusal, "error")
        except Refusal as refusal:
            return exchange.refuse(refusal, "rejected")
        except asyncio.CancelledError, ConnectionError:
            exchange.end("disconnected")
            raise
        finally:
            exchange.end("interrupted")
            self.exchanges.remove(exchange)
            if call.held and metering.sent:
                self._gate.note_settled(call)

    async def _send(self, request: web.BaseRequest, target: str, fields: headers.Fields, exchange: Exchange) -> None:
        """The prompt is freed when this returns."""
        call, route = exchange.metering.call, exchange.metering.route
        if self._journal.failure and not self._settings.relay_without_journal:
            raise _Unjournalled(self._journal.failure)
        await self._check_head(request, target, fields, call, route)
        call.held = not call.free and self._gate.has_budget(call)
        not_sent, body = self._not_sent_up, b""
        asks: list[Ask] = []
        read_whole = route.names_a_model or call.held or self._tenants or not request.body_exists
        if read_whole:
            body = await self._read_body(request, route)
            asks, edited = await self._read_request(body, fields, exchange)
            if edited:
                body, not_sent = edited, not_sent | {b"content-encoding"}
        if route.kind is Kind.BATCH:
            exchange.edit = PointResultsAtMeter(self._settings.public_url or _base_url(request))
        self._open(call)
        if call.held:
            await self._gate.hold_money(call, asks, route.kind is Kind.NEW_BATCH)

        lines = headers.passed_on(request.raw_headers, fields, not_sent, keep_own=self._run_tag is not None)
        if self._settings.upstream_key:
            lines += credential_line(self._settings.upstream_key, route)
        chunked = not read_whole and b"content-length" not in fields
        if chunked:
            lines += b"Transfer-Encoding: chunked\r\n"
        elif body or b"content-length" in fields:
            lines += b"Content-Length: %d\r\n" % (len(body) if read_whole else int(fields[b"content-length"]))
        head = self._upstream.request_head(request.method, target.encode(errors="surrogateescape"), lines)
        try:
            connection = self._upstream.idle_connection() or await self._upstream.connect()
        except Refusal as refusal:
            raise _Unreachable(refusal) from None
        if call.outcome is not None:
            connection.abandon()  # The tap was stopped meanwhile.
            return
        exchange.send(connection, head, body, more=not read_whole)
        if not read_whole:
            await exchange.send_rest(self._body_chunks(request, route), chunked)

    async def _check_head(
        self, request: web.BaseRequest, target: str, fields: headers.Fields, call: Call, route: Route
    ) -> None:
        call.customer = call.customer or headers.customer(fields)
        if tags := headers.tags(request.raw_headers, fields):
            call.tags = tags | (self._run_tag or {})
        if b"traceparent" in fields:
            call.traceparent, call.tracestate = (
                headers.text(fields, b"traceparent"),
                headers.text(fields, b"tracestate"),
            )
        if not target.startswith("/") or request.method == "CONNECT":
            raise Refusal(400, "the request must name a path; meter is not a forward proxy")
        if self._tenants:
            await self._gate.check_route(call, route, request.method)
        if int(fields.get(b"content-length", 0)) > route.body_limit:
            raise _too_large(route)
        client = request.transport
        if b"expect" in fields and request.version >= HttpVersion11 and client and not client.is_closing():
            client.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    async def _read_body(self, request: web.BaseRequest, route: Route) -> bytes:
        if request.content.is_eof() and request.content.total_bytes <= route.body_limit:
            return request.content.read_nowait()
        return b"".join([chunk async for chunk in self._body_chunks(request, route, in_all=True)])

    async def _body_chunks(self, request: web.BaseRequest, route: Route, in_all: bool = False) -> AsyncIterator[bytes]:
        """The client's time limit is for each chunk, or `in_all` for a body that meter holds in memory."""
        content, limit, size = request.content, self._settings.client_timeout, 0
        deadline = asyncio.get_running_loop().time() + limit
        while not content.at_eof():
            try:
                async with asyncio.timeout_at(deadline) if in_all else asyncio.timeout(limit):
                    chunk = await content.readany()
            except TimeoutError:
                raise Refusal(408, f"the request body did not arrive within {limit:g} seconds") from None
            except web.RequestPayloadError:
                raise Refusal(400, "the request body is not valid HTTP") from None
            if (size := size + len(chunk)) > route.body_limit:
                raise _too_large(route)
            if chunk:
                yield chunk

    async def _read_request(
        self, body: bytes, fields: headers.Fields, exchange: Exchange
    ) -> tuple[list[Ask], bytes | None]:
        """What the request asks for, and a body to send in its place, if one is needed."""
        call, route = exchange.metering.call, exchange.metering.route
        batch = route.kind is Kind.NEW_BATCH
        if not (route.names_a_model or batch):
            return [Ask()], None
        if b"content-encoding" in fields:
            body = _inflated(body, headers.coding(fields), route, must=self._tenants or call.held)
        if batch:
            asks = await asyncio.to_thread(_batch_asks, body) if call.held else []
        else:
            asks = [read_ask(body)]
            call.requested_model, call.max_tokens, call.stream = asks[0].model, asks[0].max_tokens, asks[0].stream
        if route.kind is Kind.CHAT:
            exchange.metering.prompt_bytes = prompt_bytes(body)
        if self._tenants:
            named = await asyncio.to_thread(screening.screen, body, True) if batch else screening.screen(body, False)
            if named:
                await self._gate.check_containers(call, named)
        if route.kind is Kind.CHAT and self._tenants and (edited := screening.asking_for_usage(body)):
            exchange.edit = HideUsageChunk()
            return asks, edited
        return asks, None

    def _open(self, call: Call) -> None:
        if call.outcome is None and not self._journal.try_to_open(call):
            if not self._settings.relay_without_journal:
                raise _Unjournalled(self._journal.failure)
            self._vitals.relayed_without_journal += 1
            self._journal.note(call)


class _Unjournalled(Refusal):
    def __init__(self, cause: str | None) -> None:
        super().__init__(503, f"the call was not sent, because the journal cannot be written: {cause}", retry_after=5)


class _Unreachable(Exception):
    def __init__(self, refusal: Refusal) -> None:
        self.refusal = refusal


def credential_line(key: str, route: Route) -> bytes:
    return (b"Authorization: Bearer %b\r\n" if route.kind is Kind.CHAT else b"x-api-key: %b\r\n") % key.encode()


def _too_large(route: Route) -> Refusal:
    return Refusal(413, f"the request body is over this endpoint's limit of {route.body_limit // MB} MB")


def _inflated(body: bytes, coding: str, route: Route, must: bool) -> bytes:
    try:
        return Inflater(coding, route.body_limit, ratio=0).inflate(body) if is_compressed(coding) else body
    except UNREADABLE as error:
        if must:
            raise Refusal(400, f"the request cannot be checked: {error}") from None
        return body


def _batch_asks(body: bytes) -> list[Ask]:
    try:
        return [read_ask(entry) for entry in batch_entries(body)]
    except UNREADABLE:
        raise Refusal(400, "the request body is not a batch, so it cannot be counted against a budget") from None


def _base_url(request: web.BaseRequest) -> str:
    scheme = "https" if request.headers.get("x-forwarded-proto", "").lower().startswith("https") else "http"
    return f"{scheme}://{request.host}"
