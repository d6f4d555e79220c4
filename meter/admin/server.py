"""The admin process."""

import asyncio
import socket
import threading

from aiohttp import web

from meter.admin import access
from meter.admin.api import Api
from meter.admin.pages import Pages
from meter.admin.queries import Queries
from meter.ledger.books import Books
from meter.telemetry.service import Telemetry
from meter.telemetry.vitals import Vitals


def serve_admin(
    books: Books, vitals: Vitals, listener: socket.socket, token: str | None, tap_url: str, stop: threading.Event
) -> None:
    telemetry = Telemetry(books, vitals)

    async def main() -> None:
        runner = web.AppRunner(application(Queries(books), telemetry, vitals, token, tap_url), access_log=None)
        await runner.setup()
        await web.SockSite(runner, listener).start()
        await asyncio.to_thread(telemetry.run, stop)

    asyncio.new_event_loop().run_until_complete(main())


def application(
    queries: Queries, telemetry: Telemetry, vitals: Vitals, token: str | None, tap_url: str
) -> web.Application:
    async def healthz(request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readyz(request: web.Request) -> web.Response:
        reason = vitals.why_not_ready()
        return web.Response(status=503 if reason else 200, text=f"{reason or 'ready'}\n")

    async def metrics(request: web.Request) -> web.Response:
        body, content_type = await asyncio.to_thread(telemetry.scrape)
        return web.Response(body=body, headers={"Content-Type": content_type})

    app = web.Application(middlewares=[access.guard(token)])
    app.on_response_prepare.append(access.add_headers)
    app.add_routes([web.get("/healthz", healthz), web.get("/readyz", readyz), web.get("/metrics", metrics)])
    app.add_routes(Pages(queries, vitals, tap_url).routes())
    app.add_subapp("/api", Api(queries).application())
    return app
