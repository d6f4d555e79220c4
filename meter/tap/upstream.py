"""The upstream: connecting to it, directly or through a proxy, and keeping connections for reuse."""

import asyncio
import base64
import os
import socket
import ssl
import urllib.request
from typing import Any

import aiofastnet
from yarl import URL

from meter.errors import MeterError
from meter.tap.connection import Connection
from meter.tap.refusal import Refusal
from meter.tap.settings import TapSettings

# Short, because a call sent on a connection that the upstream has just closed fails, and is never sent again.
KEEP_IDLE_SECONDS = 15
# One TLS record each way. The default of 256 KB would be most of an open stream's memory.
TLS_BUFFERS = dict.fromkeys(("ssl_incoming_bio_size", "ssl_outgoing_bio_size"), 16 * 1024 + 64)


class Upstream:
    def __init__(self, settings: TapSettings) -> None:
        url = settings.upstream
        self._settings = settings
        self._host, self._port = url.raw_host or "", url.port
        self._prefix = url.raw_path.rstrip("/").encode()
        self._host_line = f"Host: {url.host_port_subcomponent}\r\n".encode()
        self._proxy = _proxy_for(url)
        self._tls: dict[str, Any] = {}
        if url.scheme == "https":
            self._tls = {"ssl": _tls_context(), "server_hostname": self._host, **TLS_BUFFERS}
        self._all: set[Connection] = set()
        self._idle: dict[Connection, None] = {}

    def request_head(self, method: str, target: bytes, header_lines: bytes) -> bytes:
        return b"%b %b%b HTTP/1.1\r\n%b%b\r\n" % (method.encode(), self._prefix, target, self._host_line, header_lines)

    def idle_connection(self) -> Connection | None:
        while self._idle:
            connection, _ = self._idle.popitem()
            if not connection.transport.is_closing():
                return connection
        return None

    async def connect(self) -> Connection:
        """Raises `Refusal`, in which case nothing was sent."""
        place = f"the upstream at {self._settings.upstream.host_port_subcomponent}" + " by its proxy" * bool(
            self._proxy
        )
        try:
            async with asyncio.timeout(self._settings.connect_timeout):
                address: dict[str, Any] = (
                    {"sock": await self._tunnel(self._proxy)}
                    if self._proxy
                    else {"host": self._host, "port": self._port, "happy_eyeballs_delay": 0.25}
                )
                transport, connection = await aiofastnet.create_connection(
                    asyncio.get_running_loop(), self._new_connection, **address, **self._tls
                )
        except TimeoutError:
            raise Refusal(504, f"timed out connecting to {place}") from None
        except (OSError, EOFError, asyncio.LimitOverrunError) as error:
            raise Refusal(502, f"cannot connect to {place}: {_cause(error)}") from None
        if transport.is_closing():
            raise Refusal(502, f"cannot connect to {place}: it closed the connection")
        self._all.add(connection)
        _keep_alive(transport.get_extra_info("socket"))
        return connection

    def time_passed(self, seconds: float) -> None:
        """One sweep in place of a timer for each call, which every chunk would have to reset."""
        limit = self._settings.idle_timeout
        for connection in list(self._all):
            connection.quiet_for += seconds
            if connection.listener is None:
                if connection.quiet_for > KEEP_IDLE_SECONDS:
                    connection.abandon()
            elif connection.quiet_for - seconds > limit and not connection.paused:
                connection.fail(Refusal(504, f"the upstream was silent for {limit:g} seconds"))

    def _new_connection(self) -> Connection:
        return Connection(self._idle.setdefault, self._forget)

    def _forget(self, connection: Connection) -> None:
        self._all.discard(connection)
        self._idle.pop(connection, None)

    async def _tunnel(self, proxy: URL) -> socket.socket:
        authority = f"{self._settings.upstream.host_subcomponent}:{self._port}"
        lines = [f"CONNECT {authority} HTTP/1.1", f"Host: {authority}"]
        if proxy.user:
            login = base64.b64encode(f"{proxy.user}:{proxy.password or ''}".encode())
            lines.append(f"Proxy-Authorization: Basic {login.decode()}")
        reader, writer = await asyncio.open_connection(proxy.raw_host, proxy.port)
        try:
            writer.write("\r\n".join([*lines, "", ""]).encode())
            status = (await reader.readuntil(b"\r\n\r\n"))[9:12].decode("latin-1")
            if status != "200":
                raise OSError(f"the proxy answered {status}")
            return socket.socket(fileno=os.dup(writer.get_extra_info("socket").fileno()))
        finally:
            writer.transport.abort()


def _proxy_for(url: URL) -> URL | None:
    proxies = urllib.request.getproxies_environment()
    if url.scheme != "https" or "https" not in proxies or urllib.request.proxy_bypass(url.host_port_subcomponent or ""):
        return None
    try:
        proxy = URL(proxies["https"] if "://" in proxies["https"] else f"http://{proxies['https']}")
    except ValueError:
        proxy = URL()
    if proxy.scheme != "http" or not proxy.host:
        raise MeterError("HTTPS_PROXY must be a URL like http://proxy.example.com:3128")
    return proxy


def _tls_context() -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=os.environ.get("SSL_CERT_FILE") or None)
    except OSError as error:
        raise MeterError(f"cannot load the certificates in SSL_CERT_FILE: {_cause(error)}") from None
    context.set_alpn_protocols(["http/1.1"])
    return context


def _keep_alive(tcp: socket.socket) -> None:
    """A reply that is not streamed can be silent for longer than a NAT gateway remembers a connection."""
    tcp.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if hasattr(socket, "TCP_KEEPIDLE"):
        tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
        tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 15)


def _cause(error: Exception) -> str:
    if isinstance(error, OSError) and error.errno and not isinstance(error, ssl.SSLError | socket.gaierror):
        return os.strerror(error.errno)
    return str(getattr(error, "strerror", None) or error) or type(error).__name__
