"""The admin port in this process, for tests that need no tap."""

import asyncio
import contextlib
import socket
import threading

from aiohttp import web

from meter.admin.queries import Queries
from meter.admin.server import application
from meter.telemetry.service import Telemetry
from meter.telemetry.vitals import Vitals

TAP_URL = "http://127.0.0.1:9"


@contextlib.contextmanager
def serving(meter, books, token=None, **options):
    """Until the block ends, `meter.admin` reaches it. Gives its `Queries`."""
    queries, vitals, loop = Queries(books, **options), Vitals(1), asyncio.new_event_loop()
    runner = web.AppRunner(application(queries, Telemetry(books, vitals), vitals, token, TAP_URL), shutdown_timeout=1)
    listener = socket.create_server(("127.0.0.1", 0))
    meter.admin_url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()

    def wait_for(step):
        asyncio.run_coroutine_threadsafe(step, loop).result()

    try:
        wait_for(runner.setup())
        wait_for(web.SockSite(runner, listener).start())
        yield queries
    finally:
        wait_for(runner.cleanup())
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
        queries.ledger.close()
