"""A tap for one command: on a free loopback port, with no admin port, and gone when its maker is."""

import os
import socket

from meter.ledger.books import Books
from meter.server.children import Child, Orders
from meter.server.supervisor import prepare_process
from meter.tap.settings import TapSettings
from meter.tap.upstream import Upstream
from meter.tap.worker import Worker
from meter.telemetry.vitals import TapVitals


class PrivateTap:
    def __init__(self, books: Books, settings: TapSettings) -> None:
        self._books, self._settings, self._upstream = books, settings, Upstream(settings)
        # Calls queue on it until the tap is up, so nobody waits for that.
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN)
        self._child = Child("tap", self._run)
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"

    def keep_running(self) -> None:
        self._child.exit_code()
        if self._child.may_start:
            self._books.ledger.close()  # No connection may cross a fork.
            self._child.start([])

    def end(self) -> None:
        self._listener.close()
        self._child.end()

    def _run(self, orders: Orders) -> None:
        os.setsid()  # Out of reach of the terminal's Ctrl-\ and Ctrl-Z.
        prepare_process()
        worker = Worker(self._settings, self._upstream, self._books, TapVitals(), orders.stop, orders.hurry)
        worker.run(self._listener, collects_batches=False)
