"""An upstream on a real socket that sends exactly the bytes that a test scripts."""

import contextlib
import json
import socket
import socketserver
import threading
import time
import zlib
from dataclasses import dataclass, field

MODEL = "claude-sonnet-4-6"
SSE = "text/event-stream; charset=utf-8"
CUT = object()
"""In a script: close the connection here."""


def event(type, **fields):
    data = json.dumps({"type": type, **fields}, separators=(",", ":"), ensure_ascii=False)
    return f"event: {type}\ndata: {data}\n\n".encode()


def message(model=MODEL, id="msg_1", content=(), stop_reason=None, **usage):
    usage = {"input_tokens": 1000, "output_tokens": 1, **usage}
    fields = {"id": id, "type": "message", "role": "assistant", "model": model, "content": list(content)}
    return {**fields, "stop_reason": stop_reason, "stop_sequence": None, "usage": usage}


def start(model=MODEL, **fields):
    return event("message_start", message=message(model, **fields))


def block(type="text", index=0, **fields):
    empty = {type: ""} if type in ("text", "thinking") else {}
    return event("content_block_start", index=index, content_block={"type": type, **empty, **fields})


def delta(text, kind="text", index=0):
    name = "partial_json" if kind == "input_json" else kind
    return event("content_block_delta", index=index, delta={"type": f"{kind}_delta", name: text})


def totals(stop_reason="end_turn", **usage):
    ending = {"stop_reason": stop_reason, "stop_sequence": None}
    return event("message_delta", delta=ending, usage={"output_tokens": 500, **usage})


def error(type="overloaded_error"):
    return event("error", error={"type": type, "message": "Overloaded"})


PING = event("ping")
STOP = event("message_stop")
ENDING = event("content_block_stop", index=0) + totals() + STOP


def answer(model=MODEL, **usage):
    """The events of a whole stream: by default 1,000 tokens in and 500 out, which cost $0.0105."""
    return [start(model, **usage), block(), delta("Hello"), ENDING]


@dataclass
class Reply:
    """`script` holds bytes (a chunk each), seconds to wait, events to wait for, and `CUT`."""

    script: list
    status: int = 200
    content_type: str | None = SSE
    headers: list = field(default_factory=list)
    gzip: bool = False
    framing: str = "chunked"
    """Or `length`, `close`, or `raw` for a script that is the whole reply."""

    @classmethod
    def json(cls, value, status=200, **options):
        body = value if isinstance(value, bytes) else json.dumps(value).encode()
        return cls([body], status, **{"content_type": "application/json", "framing": "length", **options})

    @classmethod
    def error(cls, status, type, **options):
        return cls.json({"type": "error", "error": {"type": type, "message": "no"}}, status, **options)


@dataclass
class Request:
    method: str
    target: str
    headers: list
    body: bytes
    sent: bytearray = field(default_factory=bytearray)
    """The reply's body so far, as it went on the wire."""
    hung_up: threading.Event = field(default_factory=threading.Event)

    def header(self, name):
        return next((value for found, value in self.headers if found.lower() == name), None)


class Upstream(socketserver.ThreadingTCPServer):
    """Set `reply` to a `Reply`, or to a function of the request that gives one."""

    daemon_threads = True
    allow_reuse_address = True
    request_queue_size = 1024

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self.port = self.server_address[1]
        self.url = f"http{'s' * bool(tls)}://localhost:{self.port}"
        self.requests = []
        self.connections = 0
        self.reply = Reply(answer())
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()


class _Handler(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self):
        self.server.connections += 1
        with contextlib.suppress(OSError, ValueError):
            while line := self.rfile.readline():
                request = self.read_request(line)
                self.server.requests.append(request)
                reply = self.server.reply
                try:
                    if not self.play(request, reply(request) if callable(reply) else reply):
                        return
                except OSError:
                    request.hung_up.set()
                    return

    def read_request(self, line):
        method, target, _ = line.decode("latin-1").split(" ")
        lines = iter(lambda: self.rfile.readline().decode("latin-1").rstrip("\r\n"), "")
        request = Request(method, target, [tuple(line.split(": ", 1)) for line in lines], b"")
        request.body = self.rfile.read(int(request.header("content-length") or 0))
        if request.header("transfer-encoding"):
            chunks = iter(lambda: self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2], b"")
            request.body = b"".join(chunks)
        return request

    def play(self, request, reply):
        script = list(reply.script)
        if reply.gzip:
            packer = zlib.compressobj(wbits=31)
            script = [
                packer.compress(step) + packer.flush(zlib.Z_SYNC_FLUSH) if isinstance(step, bytes) else step
                for step in script
            ] + [packer.flush()]
        headers = [("Content-Type", reply.content_type)] * bool(reply.content_type) + list(reply.headers)
        headers += [("Content-Encoding", "gzip")] * reply.gzip
        if reply.framing == "chunked":
            headers.append(("Transfer-Encoding", "chunked"))
        elif reply.framing == "length":
            headers.append(("Content-Length", sum(len(step) for step in script if isinstance(step, bytes))))
        if reply.framing != "raw":
            lines = "".join(f"{name}: {value}\r\n" for name, value in headers)
            self.wfile.write(f"HTTP/1.1 {reply.status} Fine\r\n{lines}\r\n".encode("latin-1"))
        for step in script if request.method != "HEAD" else ():
            if step is CUT:
                return False
            if isinstance(step, bytes):
                request.sent += step
                self.wfile.write(b"%x\r\n%b\r\n" % (len(step), step) if reply.framing == "chunked" else step)
            elif isinstance(step, threading.Event):
                self.wait_for(step)
            else:
                time.sleep(step)
        if reply.framing == "chunked" and request.method != "HEAD":
            self.wfile.write(b"0\r\n\r\n")
        return reply.framing in ("chunked", "length")

    def wait_for(self, signal):
        while not signal.wait(0.02):
            with contextlib.suppress(BlockingIOError):
                if not socket.socket.recv(self.connection, 1, socket.MSG_PEEK | socket.MSG_DONTWAIT):
                    raise ConnectionError
