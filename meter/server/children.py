"""Forked processes that are replaced when they die, and that end when their parent does.

Orders go down a pipe, never by signal: a terminal or a service manager signals the whole group, and
only the parent knows the order in which things must stop. A closed pipe also means a dead parent.
"""

import contextlib
import logging
import os
import signal
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

HURRY_SECONDS = 5
RESTART_PAUSE_SECONDS = 1
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

log = logging.getLogger(__name__)


@dataclass
class Orders:
    stop: threading.Event = field(default_factory=threading.Event)
    hurry: threading.Event = field(default_factory=threading.Event)
    """Once it is set, the process has `HURRY_SECONDS` left."""


class Child:
    def __init__(self, name: str, job: Callable[[Orders], None]) -> None:
        self.name = name
        self.pid: int | None = None
        self._job = job
        self._pipe: int | None = None
        self._started = -float("inf")

    @property
    def may_start(self) -> bool:
        return self.pid is None and time.monotonic() - self._started > RESTART_PAUSE_SECONDS

    def start(self, siblings: list[Child]) -> None:
        self._started = time.monotonic()
        orders_in, self._pipe = os.pipe()
        try:
            self.pid = os.fork()
            if self.pid == 0:
                self._live(orders_in, siblings)
        except OSError as error:
            log.error("cannot start the %s process: %s", self.name, error.strerror)
            self.hurry()
        finally:
            os.close(orders_in)

    def stop(self) -> None:
        if self._pipe is not None:
            with contextlib.suppress(BrokenPipeError):
                os.write(self._pipe, b".")

    def hurry(self) -> None:
        if self._pipe is not None:
            os.close(self._pipe)
            self._pipe = None

    def end(self) -> None:
        self.hurry()
        deadline = time.monotonic() + HURRY_SECONDS + 1
        while (pid := self.pid) and self.is_running():
            if time.monotonic() > deadline:
                os.kill(pid, signal.SIGKILL)
            time.sleep(0.01)

    def is_running(self) -> bool:
        """For stopping: it discards the exit code."""
        return self.exit_code() is None and self.pid is not None

    def exit_code(self) -> int | None:
        """Given once, when the process has ended."""
        if self.pid is None or not (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            return None
        self.pid = None
        self.hurry()
        return os.waitstatus_to_exitcode(ended[1])

    def _live(self, orders_in: int, siblings: list[Child]) -> None:
        try:
            for number in STOP_SIGNALS:
                signal.signal(number, signal.SIG_IGN)
            for child in (self, *siblings):
                child.hurry()  # Closes only this process's copy of the pipe.
            with contextlib.suppress(OSError):
                Path("/proc/self/comm").write_text(f"meter:{self.name}")  # For `ps` and `top`, on Linux.
            orders = Orders()
            threading.Thread(target=_listen, args=(orders_in, orders), name="orders", daemon=True).start()
            self._job(orders)
        except BaseException:
            log.exception("the %s process failed", self.name)
            os._exit(1)
        os._exit(0)


def _listen(pipe: int, orders: Orders) -> None:
    while os.read(pipe, 1):
        orders.stop.set()
    orders.hurry.set()
    orders.stop.set()
    time.sleep(HURRY_SECONDS)
    os._exit(0)
