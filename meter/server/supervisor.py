"""Starting a server, keeping it whole, and stopping it in the right order."""

import contextlib
import gc
import ipaddress
import logging
import math
import os
import resource
import signal
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from aiohttp.http import HttpProcessingError
from yarl import URL

from meter.admin.server import serve_admin
from meter.errors import BadInput, MeterError
from meter.ledger.bookkeeper import Bookkeeper
from meter.ledger.books import Books
from meter.ledger.database import Unavailable
from meter.ledger.follower import backlog
from meter.server.children import HURRY_SECONDS, STOP_SIGNALS, Child, Orders
from meter.tap.settings import TapSettings
from meter.tap.upstream import Upstream
from meter.tap.worker import Worker
from meter.telemetry.vitals import Vitals

BACKLOG = 8192
FIRST_CONTACT_SECONDS = 8

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ServerSettings:
    tap: TapSettings
    host: str
    port: int
    admin_host: str
    admin_port: int
    admin_token: str | None = field(repr=False)
    workers: int


def serve(books: Books, settings: ServerSettings, announce: Callable[[str, str], None]) -> None:
    """Returns after a signal, once all is drained. `announce` gets the URLs of the tap and the admin port."""
    prepare_process()
    upstream = Upstream(settings.tap)
    books.prices  # noqa: B018  A mistake in the price file must stop start-up.
    # The children of a server that was just killed may need a moment to end.
    with books.folder.lock("server", wait=2) as mine:
        if not mine:
            raise MeterError(f"another meter is already serving from {books.folder.path}")
        supervisor = _Supervisor(books, settings, upstream)
        books.folder.bind(books.database, _first_contact(books), books.prices_file)
        supervisor.run(announce)


def prepare_process() -> None:
    """Logs that quote no request, private files, and as many descriptors as may be had."""
    logging.basicConfig(format="%(asctime)s meter[%(process)d]: %(message)s", datefmt="%Y-%m-%dT%H:%M:%S%z")
    logging.getLogger("aiohttp.server").addFilter(_quotes_no_request)
    os.umask(0o077)
    with contextlib.suppress(ValueError, OSError):
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most if most > 0 else 2**16, most))


class _Supervisor:
    def __init__(self, books: Books, settings: ServerSettings, upstream: Upstream) -> None:
        self._books, self._settings, self._upstream = books, settings, upstream
        self._port = _listen("port", settings.host, settings.port)
        self._admin_port = _listen("admin-port", settings.admin_host, settings.admin_port, bool(settings.admin_token))
        self._url = _url(self._port)
        ours, theirs = URL(self._url), settings.tap.upstream
        if theirs.port == ours.port and theirs.host in (ours.host, "localhost"):
            raise BadInput("upstream", "is the tap's own address, so each call would go round for ever")
        if hasattr(socket, "TCP_USER_TIMEOUT"):
            # Accepted sockets inherit it, and the kernel then drops a client that has stopped reading.
            self._port.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(settings.tap.client_timeout * 1000))
        self._vitals = Vitals(settings.workers, needs_journal=not settings.tap.relay_without_journal)
        self._taps = [Child("tap", partial(self._run_tap, number)) for number in range(settings.workers)]
        self._helpers = [Child("admin", self._run_admin), Child("books", self._run_bookkeeper)]
        self._signals = 0

    def run(self, announce: Callable[[str, str], None]) -> None:
        for number in STOP_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:
                signal.signal(number, self._on_signal)
        # Objects that the collector never touches stay shared between the forks.
        gc.freeze()
        self._keep_running([*self._taps, *self._helpers])
        announce(self._url, _url(self._admin_port))
        while not self._signals:
            time.sleep(0.1)
            self._keep_running([*self._taps, *self._helpers])
        self._drain()
        admin, bookkeeper = self._helpers
        admin.end()
        self._finish_booking(bookkeeper)

    def _on_signal(self, *_: object) -> None:
        self._signals += 1
        self._vitals.server.draining = True

    def _keep_running(self, children: list[Child]) -> None:
        for child in children:
            if (code := child.exit_code()) is not None:
                log.error(
                    "the %s process ended with %s; starting another",
                    child.name,
                    f"signal {-code}" if code < 0 else code,
                )
                self._vitals.server.restarts += 1
            if child.may_start:
                child.start([*self._taps, *self._helpers])

    def _drain(self) -> None:
        self._port.close()
        for tap in self._taps:
            tap.stop()
        if open_calls := self._vitals.total("open_calls"):
            log.warning("waiting for open calls (%d); signal again to end them now", open_calls)
        deadline = time.monotonic() + self._settings.tap.drain_delay + self._settings.tap.drain_timeout + 2
        while self._signals < 2 and time.monotonic() < deadline:
            if not [tap for tap in self._taps if tap.is_running()]:
                break
            self._keep_running(self._helpers)
            time.sleep(0.02)
        for tap in self._taps:
            tap.hurry()
        for tap in self._taps:
            tap.end()

    def _finish_booking(self, bookkeeper: Child) -> None:
        """Wait for as long as the ledger is gaining on the journal."""
        journal, least, deadline = self._books.folder.journal, math.inf, math.inf
        bookkeeper.stop()
        with contextlib.suppress(OSError):
            while self._signals < 2 and time.monotonic() < deadline and bookkeeper.is_running():
                if (size := backlog(journal).size) < least:
                    least, deadline = size, time.monotonic() + HURRY_SECONDS
                time.sleep(0.02)
        bookkeeper.end()
        with contextlib.suppress(OSError):
            if backlog(journal).size:
                log.warning("some calls are not booked; keep %s for the next start or command", self._books.folder.path)

    def _run_tap(self, number: int, orders: Orders) -> None:
        self._admin_port.close()
        vitals = self._vitals.taps[number]
        worker = Worker(self._settings.tap, self._upstream, self._books, vitals, orders.stop, orders.hurry)
        worker.run(self._port, collects_batches=number == 0)

    def _run_admin(self, orders: Orders) -> None:
        self._port.close()
        os.nice(19)
        serve_admin(self._books, self._vitals, self._admin_port, self._settings.admin_token, self._url, orders.stop)

    def _run_bookkeeper(self, orders: Orders) -> None:
        self._port.close()
        self._admin_port.close()
        os.nice(5)
        while not orders.stop.is_set():
            # A command may be draining the journal.
            with self._books.folder.lock("books", wait=1) as mine:
                if mine:
                    Bookkeeper(self._books, for_server=True).run(orders.stop)


def _listen(option: str, host: str, port: int, may_be_public: bool = True) -> socket.socket:
    try:
        found = socket.getaddrinfo(host or "0.0.0.0", port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0])
        if not may_be_public and not ipaddress.ip_address(address[0]).is_loopback:
            raise BadInput("admin-host", f"{host} is not a loopback address, so it needs METER_ADMIN_TOKEN to be set")
        return socket.create_server(address, family=family, backlog=BACKLOG, dualstack_ipv6=address[0] == "::")
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None) or 0
        cause = os.strerror(number) if number > 0 else "no such address"
        raise BadInput(option, f"cannot listen on {host}:{port}: {cause}") from None


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = "127.0.0.1" if ipaddress.ip_address(host).is_unspecified else host
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _first_contact(books: Books) -> str | None:
    """The ledger's id, or None if it is down: calls must flow all the same, and the bookkeeper will say why."""

    def give_up(*_: object) -> None:
        raise Unavailable("no answer")

    if books.ledger.is_sqlite and not os.path.isdir(folder := os.path.dirname(books.ledger.address)):
        raise BadInput("database", f"there is no folder {folder}")
    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(FIRST_CONTACT_SECONDS)
    try:
        return books.ledger.prepare()
    except Unavailable:
        return None
    finally:
        signal.alarm(0)
        books.ledger.close()  # No connection may cross a fork.


def _quotes_no_request(record: logging.LogRecord) -> bool:
    """aiohttp reports a malformed request by quoting it, keys included."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))
