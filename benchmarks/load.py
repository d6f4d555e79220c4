"""The shapes of traffic, and clients that send them."""

import asyncio
import gzip
import io
import json
import time
from dataclasses import dataclass

from benchmarks.upstream import MODEL

# Source code and prose, whose quotes, line ends and accents make JSON slower to scan than a run of one letter.
MIXED_TEXT = 'def greet(name):\n\t"""Say "héllo" — politely."""\n\treturn f"Hello, {name}!"  # the file is C:\\a.py\n'


@dataclass(frozen=True)
class Workload:
    calls: int
    at_once: int
    events: int
    gap_ms: int
    prompt_bytes: int
    stream: bool = True
    gzip: bool = False
    event_bytes: int = 15
    text: str = "x"
    path: str = "/v1/messages"
    longest_ramp: int = 10
    """Seconds over which the clients join."""


WORKLOADS = {
    "chat": Workload(600, 200, 100, 20, 2_000),
    "chat-gzip": Workload(600, 200, 100, 20, 2_000, gzip=True),
    "agent": Workload(600, 50, 30, 10, 400_000),
    "short": Workload(10_000, 32, 20, 0, 500, stream=False),
    "single": Workload(1_000, 1, 5, 0, 500),
    "crowd": Workload(5_000, 5_000, 10, 2_000, 100_000),
    # Slow enough for any proxy to keep up, so that its memory is that of 5,000 streams open at both ends.
    "slow-crowd": Workload(5_000, 5_000, 25, 2_000, 100_000, longest_ramp=40),
    "recordings": Workload(1_000, 100, 0, 10, 50_000, text=MIXED_TEXT),
    "openai": Workload(600, 200, 100, 20, 2_000, path="/v1/chat/completions"),
    "big-events": Workload(200, 20, 20, 10, 2_000, event_bytes=50_000),
    "big-prompt": Workload(20, 1, 5, 0, 30_000_000, text=MIXED_TEXT),
}


def request_bytes(work, port, headers):
    size = min(work.prompt_bytes // 2, 2_000)
    turn = work.text * (size // len(json.dumps(work.text)[1:-1]))
    messages = [{"role": role, "content": turn} for role in ("user", "assistant")] * (work.prompt_bytes // (2 * size))
    steer = f"events={work.events} gap_ms={work.gap_ms} size={work.event_bytes}{' gzip' * work.gzip}"
    messages.append({"role": "user", "content": steer})
    body = json.dumps({"model": MODEL, "max_tokens": 1024, "messages": messages, "stream": work.stream}).encode()
    lines = [
        f"POST {work.path} HTTP/1.1",
        f"host: 127.0.0.1:{port}",
        "content-type: application/json",
        "anthropic-version: 2023-06-01",
        f"content-length: {len(body)}",
        f"accept-encoding: {'gzip' if work.gzip else 'identity'}",
        *headers,
    ]
    return "\r\n".join(lines).encode() + b"\r\n\r\n" + body


class Client(asyncio.Protocol):
    """One kept-alive connection."""

    _reply = None

    def ask(self, transport, request):
        """Resolves to the time of the reply's first body byte, or to None unless the reply was whole."""
        self._received, self._first, self._size = bytearray(), None, None
        self._reply = asyncio.get_running_loop().create_future()
        transport.write(request)
        return self._reply

    def data_received(self, data):
        received = self._received
        received += data
        if not self._first:
            head, _, body = received.partition(b"\r\n\r\n")
            if not body:
                return
            self._first = time.perf_counter()
            _, found, rest = head.lower().partition(b"content-length:")
            self._size = len(head) + 4 + int(rest.split(b"\r\n")[0]) if found else None
        if len(received) >= self._size if self._size else received.endswith(b"\r\n0\r\n\r\n"):
            whole = received.startswith(b"HTTP/1.1 200") and b"usage" in self._body()
            self._reply.set_result(self._first if whole else None)

    def connection_lost(self, error):
        if self._reply and not self._reply.done():
            self._reply.set_result(None)

    def _body(self):
        head, _, rest = self._received.partition(b"\r\n\r\n")
        if b"content-encoding: gzip" not in head.lower():
            return rest
        if self._size:
            return gzip.decompress(rest)
        chunks, packed = io.BytesIO(rest), bytearray()
        while size := int(chunks.readline(), 16):
            packed += chunks.read(size + 2)[:-2]
        return gzip.decompress(packed)


async def send_all(work, port, headers):
    """The seconds to the first byte of each reply that arrived whole."""
    loop, request = asyncio.get_running_loop(), request_bytes(work, port, headers)
    tickets, waits = iter(range(work.calls)), []
    ramp = min(work.events * work.gap_ms / 1000, work.longest_ramp)

    async def user(number):
        await asyncio.sleep(ramp * number / work.at_once)
        transport = None
        for _ in tickets:
            if transport is None or transport.is_closing():
                transport, client = await loop.create_connection(Client, "127.0.0.1", port)
            sent = time.perf_counter()
            if first := await client.ask(transport, request):
                waits.append(first - sent)
        if transport:
            transport.close()

    await asyncio.gather(*map(user, range(work.at_once)))
    return waits
