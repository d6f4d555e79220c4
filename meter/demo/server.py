"""The real server in front of the simulator, which lives in a process of its own with the traffic."""

import asyncio
import socket
from collections.abc import Callable
from multiprocessing import Pipe
from random import Random
from typing import Any

from yarl import URL

from meter.demo.simulator import Simulator
from meter.demo.traffic import send_for_ever
from meter.ledger.books import Books
from meter.ledger.times import now
from meter.server import supervisor
from meter.server.children import Child, Orders
from meter.tap.settings import TapSettings


def serve(books: Books, announce: Callable[[str, str], None], **listening: Any) -> None:
    listener = socket.create_server(("127.0.0.1", 0))
    upstream = URL.build(scheme="http", host="127.0.0.1", port=listener.getsockname()[1])
    url_in, url_out = Pipe(duplex=False)

    async def simulate(orders: Orders) -> None:
        # Another seed each time, or a second run would repeat the first one's message ids.
        simulator = Simulator(seed=now())
        async with simulator.serving(listener), asyncio.TaskGroup() as group:
            traffic = None
            while not orders.stop.is_set():
                if url_in.poll():
                    traffic = group.create_task(send_for_ever(url_in.recv(), simulator, Random()))
                await asyncio.sleep(0.1)
            if traffic:
                traffic.cancel()

    def begin(tap_url: str, admin_url: str) -> None:
        url_out.send(tap_url)
        announce(tap_url, admin_url)

    # Forked before the server is, so that it holds none of the server's ports, pipes or locks.
    child = Child("simulator", lambda orders: asyncio.run(simulate(orders)))
    child.start([])
    listener.close()
    try:
        # Nobody need wait for invented calls to finish.
        tap = TapSettings(upstream, drain_timeout=0)
        supervisor.serve(books, supervisor.ServerSettings(tap, workers=1, **listening), begin)
    finally:
        child.end()
