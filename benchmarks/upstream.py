"""A cheap, paced stand-in for the API, over TLS.

    python upstream.py PORT CERTIFICATE [RECORDINGS]

The request's last text steers it: "events=200 gap_ms=20 size=15 gzip" streams 200 deltas of 15 bytes, each
in its own write, 20 ms apart, compressed. With "events=0" it replays the saved streams in RECORDINGS in turn.
"""

import asyncio
import functools
import itertools
import json
import re
import ssl
import sys
import zlib
from pathlib import Path

import uvloop

MODEL = "claude-sonnet-4-6"
HEAD = b"HTTP/1.1 200 OK\r\nrequest-id: req_rig\r\ncontent-type: %b\r\n%b\r\n\r\n"
_STEER = re.compile(rb"events=(\d+) gap_ms=(\d+) size=(\d+)( gzip)?")
_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)
_STREAM = re.compile(rb'"stream": ?true')
_serial = itertools.count()


def sse(event):
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event, separators=(',', ':'))}\n\n".encode()


def words(size):
    return (" and so it goes" * (size // 15 + 1))[:size]


def message(output_tokens, **fields):
    cache = {"cache_creation_input_tokens": 0, "cache_read_input_tokens": 0}
    usage = {"input_tokens": 1000, **cache, "output_tokens": output_tokens, "service_tier": "standard"}
    identity = {"id": f"msg_{next(_serial):024d}", "type": "message", "role": "assistant", "model": MODEL}
    return {**identity, "content": [], "stop_reason": None, "stop_sequence": None, "usage": usage} | fields


@functools.cache
def _after_message_start(events, size):
    ending = {"stop_reason": "end_turn", "stop_sequence": None}
    return (
        sse({"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}}),
        sse({"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": words(size)}}),
        sse({"type": "content_block_stop", "index": 0})
        + sse({"type": "message_delta", "delta": ending, "usage": {"output_tokens": events}})
        + sse({"type": "message_stop"}),
    )


def native_stream(events, size):
    block_start, delta, ending = _after_message_start(events, size)
    return [sse({"type": "message_start", "message": message(1)}) + block_start, *[delta] * events, ending]


@functools.cache
def chat_stream(events, size):
    def chunk(delta, finish_reason=None, **fields):
        choices = [{"index": 0, "delta": delta, "finish_reason": finish_reason}]
        return sse({"id": "chatcmpl-1", "object": "chat.completion.chunk", "model": MODEL, "choices": choices} | fields)

    ending = chunk({}, "stop", usage={"prompt_tokens": 1000, "completion_tokens": events}) + b"data: [DONE]\n\n"
    return [chunk({"role": "assistant"}), *[chunk({"content": words(size)})] * events, ending]


def saved_streams(folder):
    bodies = (path.read_bytes() for path in sorted(Path(folder).iterdir()) if path.is_file())
    return [re.split(rb"(?<=\n\n)(?=.)", body) for body in bodies if body.startswith(b"event: message_start")]


class Upstream(asyncio.Protocol):
    def __init__(self, recordings):
        self._recordings = recordings
        self._request, self._size = bytearray(), None

    def connection_made(self, transport):
        self._transport = transport

    def data_received(self, data):
        request = self._request
        request += data
        if self._size is None:
            if (end := request.find(b"\r\n\r\n")) < 0:
                return
            length = _LENGTH.search(request, 0, end)
            self._size = end + 4 + int(length[1]) if length else -1
        if request.endswith(b"0\r\n\r\n") if self._size < 0 else len(request) >= self._size:
            self._request, self._size = bytearray(), None
            self._reply(request)

    def _reply(self, request):
        steer = _STEER.search(request[-2048:]) or _STEER.search(request)
        events, gap_ms, size = map(int, steer.groups()[:3])
        if not (_STREAM.search(request[-2048:]) or _STREAM.search(request[:4096])):
            text = [{"type": "text", "text": words(size * events)}]
            body = json.dumps(message(events, content=text, stop_reason="end_turn")).encode()
            self._transport.write(HEAD % (b"application/json", b"content-length: %d" % len(body)) + body)
            return
        stream = chat_stream if request.startswith(b"POST /v1/chat/") else native_stream
        first, *rest = stream(events, size) if events else next(self._recordings)
        self._gzip = steer[4] and zlib.compressobj(1, wbits=31)
        framing = b"transfer-encoding: chunked" + b"\r\ncontent-encoding: gzip" * bool(steer[4])
        self._transport.write(HEAD % (b"text/event-stream; charset=utf-8", framing) + self._chunk(first))
        self._send(rest[::-1] if gap_ms else [b"".join(rest)], gap_ms / 1000)

    def _send(self, left, gap):
        if self._transport.is_closing():
            return
        if len(left) == 1:
            self._transport.write(self._chunk(left[0], zlib.Z_FINISH) + b"0\r\n\r\n")
        else:
            self._transport.write(self._chunk(left.pop()))
            asyncio.get_running_loop().call_later(gap, self._send, left, gap)

    def _chunk(self, data, flush=zlib.Z_SYNC_FLUSH):
        if self._gzip:
            data = self._gzip.compress(data) + self._gzip.flush(flush)
        return b"%x\r\n%b\r\n" % (len(data), data)


async def serve(port, certificate, folder=None):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate)
    protocol = functools.partial(Upstream, folder and itertools.cycle(saved_streams(folder)))
    server = await asyncio.get_running_loop().create_server(protocol, "127.0.0.1", int(port), ssl=tls, backlog=16384)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(serve(*sys.argv[1:]))
