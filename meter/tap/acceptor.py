"""Accepting clients. aiofastnet's own server spins when descriptors run out, and takes all that wait at once."""

import asyncio
import logging
import socket
from collections.abc import Callable

import aiofastnet

AT_ONCE = 32
"""Leaves a share of a burst to the other taps."""
RETRY_SECONDS = 0.5

log = logging.getLogger(__name__)


class Acceptor:
    def __init__(self, listener: socket.socket, new_protocol: Callable[[], asyncio.Protocol]) -> None:
        self._listener, self._new_protocol = listener, new_protocol
        self._loop = asyncio.get_running_loop()
        self._joining: set[asyncio.Task[None]] = set()
        listener.setblocking(False)
        self._listen()

    def close(self) -> None:
        self._accept()
        self._loop.remove_reader(self._listener.fileno())
        self._listener.close()

    def _listen(self) -> None:
        if self._listener.fileno() >= 0:
            self._loop.add_reader(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        for _ in range(AT_ONCE):
            try:
                client, _ = self._listener.accept()
            except BlockingIOError, ConnectionError:
                return
            except OSError as error:
                log.error("new clients must wait: %s", error.strerror)
                self._loop.remove_reader(self._listener.fileno())
                self._loop.call_later(RETRY_SECONDS, self._listen)
                return
            task = self._loop.create_task(self._join(client))
            self._joining.add(task)
            task.add_done_callback(self._joining.remove)

    async def _join(self, client: socket.socket) -> None:
        try:
            await aiofastnet.connect_accepted_socket(self._loop, self._new_protocol, client)
        except OSError:
            client.close()
