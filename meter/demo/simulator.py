"""A simulated Messages API, for `meter demo` and for tests.

    seen = []
    simulator = Simulator(seed=1, on_call=seen.append)
    with simulator.running() as url:                  # On loopback, in a thread.
        client = anthropic.Anthropic(base_url=url, api_key="any")
        client.messages.create(..., extra_headers=steer(output_tokens=200))   # One call.
        simulator.storm = Storm(share=0.5, fault="overload_in_stream")        # Every call, until set to None.

It takes any key and any model whose name starts with `claude-`. The same seed and the same calls, in the same
order, give the same replies.
"""

import asyncio
import contextlib
import itertools
import socket
import threading
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from random import Random
from typing import Annotated, Any, Literal

import msgspec
from aiohttp import web

from meter.demo.replies import Json, Prompt, PromptCache, Question, compose, events_of, new_id
from meter.pricing.table import PriceTable
from meter.wire.reader import error_type_for

Fault = Literal["overload", "overload_in_stream", "rate_limit", "server_error", "cut"]
"""`overload_in_stream` and `cut` strike halfway through a stream. Without one, they are a 529 and no reply."""

LIMITS_PER_MINUTE = {"requests": 4_000, "input-tokens": 2_000_000, "output-tokens": 400_000}
_STATUSES = {"overload": 529, "overload_in_stream": 529, "rate_limit": 429, "server_error": 500}
_Seconds = Annotated[float, msgspec.Meta(ge=0)]


class Steering(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    fault: Fault | None = None
    output_tokens: Annotated[int, msgspec.Meta(ge=1)] | None = None
    wait_seconds: _Seconds = 0
    """Before the reply begins."""
    write_seconds: _Seconds = 0
    """Spread over the reply's events."""


def steer(**fields: Any) -> dict[str, str]:
    """The header that steers one call; it takes the fields of `Steering`."""
    return {"x-simulate": msgspec.json.encode(Steering(**fields)).decode()}


@dataclass(frozen=True)
class Storm:
    share: float = 1.0
    fault: Fault = "overload"
    model: str | None = None
    """By any of its names. None for all models."""


@dataclass
class Seen:
    """The truth about one call, told once: just before its HTTP reply ends, or when the client is found gone."""

    path: str
    headers: Mapping[str, str]
    request_id: str
    status: int | None = None
    model: str | None = None
    message_id: str | None = None
    usage: Json | None = None
    """The final usage of the whole message, even if not all of it was sent. None if no message was begun."""
    ending: Literal["complete", "error", "cut", "client_left"] = "client_left"


class _Refused(Exception):
    def __init__(self, status: int, message: str) -> None:
        self.status = status
        self.body = {"type": "error", "error": {"type": error_type_for(status), "message": message}}


class Simulator:
    def __init__(self, seed: int = 0, on_call: Callable[[Seen], object] = lambda seen: None) -> None:
        self.storm: Storm | None = None
        self._seed, self._on_call = seed, on_call
        self._numbers = itertools.count()
        self._prices, self._cache = PriceTable(), PromptCache()
        self._minute, self._used = 0, Counter[str]()

    @contextlib.asynccontextmanager
    async def serving(self, listener: socket.socket) -> AsyncIterator[None]:
        app = web.Application(client_max_size=32 * 2**20)
        app.router.add_route("*", "/{path:.*}", self._handle)
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
        await runner.setup()
        try:
            await web.SockSite(runner, listener, backlog=1024).start()
            yield
        finally:
            await runner.cleanup()

    @contextlib.contextmanager
    def running(self, port: int = 0) -> Iterator[str]:
        """Serve on loopback from a thread, and give the base URL."""
        stop = threading.Event()

        async def serve() -> None:
            async with self.serving(listener):
                await asyncio.to_thread(stop.wait)

        with socket.create_server(("127.0.0.1", port)) as listener:
            thread = threading.Thread(target=asyncio.run, args=(serve(),), name="simulator")
            thread.start()
            try:
                yield f"http://127.0.0.1:{listener.getsockname()[1]}"
            finally:
                stop.set()
                thread.join()

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        random = Random(f"{self._seed}/{next(self._numbers)}")
        seen = Seen(request.path, request.headers, new_id("req", random))
        try:
            return await self._answer(request, seen, random)
        except _Refused as refusal:
            seen.ending = "error"
            reply = self._json(seen, refusal.body | {"request_id": seen.request_id}, refusal.status)
            reply.headers.update({"retry-after": "1"} if refusal.status == 429 else {})
            return reply
        except ConnectionError:
            return web.Response()
        finally:
            self._on_call(seen)

    async def _answer(self, request: web.Request, seen: Seen, random: Random) -> web.StreamResponse:
        if request.method != "POST" or request.path not in ("/v1/messages", "/v1/messages/count_tokens"):
            raise _Refused(404, "the simulator has only messages and count_tokens")
        if not (request.headers.get("x-api-key") or request.headers.get("authorization")):
            raise _Refused(401, "a key is required; any will do")
        kind = Question if request.path == "/v1/messages" else Prompt
        try:
            question = msgspec.json.decode(await request.read(), type=kind)
            steering = msgspec.json.decode(request.headers.get("x-simulate", "{}"), type=Steering)
        except (ValueError, RecursionError) as error:
            raise _Refused(400, str(error)) from None
        if not question.model.startswith("claude-"):
            raise _Refused(404, f"model: {question.model}")
        seen.model = question.model = self._dated(question.model)
        if not isinstance(question, Question):
            seen.ending = "complete"
            return self._json(seen, {"input_tokens": question.tokens()})

        fault = steering.fault or self._storm_fault(question.model, random)
        await asyncio.sleep(steering.wait_seconds)
        if fault in _STATUSES and not (question.stream and fault == "overload_in_stream"):
            raise _Refused(_STATUSES[fault], f"simulated {fault}")
        tokens = steering.output_tokens or round(random.lognormvariate(4.8, 0.6))
        message = compose(question, self._cache.count(question, time.monotonic()), tokens, random)
        seen.message_id, seen.usage = message["id"], message["usage"]
        if question.stream:
            return await self._stream(request, seen, message, fault, steering.write_seconds)
        await asyncio.sleep(steering.write_seconds)
        if fault == "cut":
            return _cut(request, seen)
        seen.ending = "complete"
        return self._json(seen, message)

    async def _stream(
        self, request: web.Request, seen: Seen, message: Json, fault: Fault | None, seconds: float
    ) -> web.StreamResponse:
        events = list(events_of(message))
        pause = seconds / len(events)
        if fault:
            events[len(events) // 2 :] = [_Refused(529, "Overloaded").body]
        *chunks, last = (b"event: %b\ndata: %b\n\n" % (e["type"].encode(), msgspec.json.encode(e)) for e in events)
        seen.status = 200
        reply = web.StreamResponse(headers={"content-type": "text/event-stream; charset=utf-8", **self._headers(seen)})
        await reply.prepare(request)
        for chunk in chunks:
            await reply.write(chunk)
            await asyncio.sleep(pause)
        if fault == "cut":
            return _cut(request, seen)
        seen.ending = "error" if fault else "complete"
        await reply.write(last)
        return reply

    def _dated(self, model: str) -> str:
        return self._prices.name_of(model) or model

    def _storm_fault(self, model: str, random: Random) -> Fault | None:
        storm = self.storm
        if storm and self._dated(storm.model or model) == model and random.random() < storm.share:
            return storm.fault
        return None

    def _json(self, seen: Seen, body: Mapping[str, Any], status: int = 200) -> web.Response:
        seen.status = status
        return web.json_response(body, status=status, headers=self._headers(seen))

    def _headers(self, seen: Seen) -> dict[str, str]:
        """The limits are only reported, never enforced."""
        if (minute := int(time.time() // 60)) != self._minute:
            self._minute, self._used = minute, Counter()
        usage = seen.usage or {}
        self._used["requests"] += 1
        self._used["input-tokens"] += usage.get("input_tokens", 0) + usage.get("cache_creation_input_tokens", 0)
        self._used["output-tokens"] += usage.get("output_tokens", 0)
        reset = datetime.fromtimestamp((minute + 1) * 60, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        return {"request-id": seen.request_id} | {
            f"anthropic-ratelimit-{name}-{figure}": str(value)
            for name, limit in LIMITS_PER_MINUTE.items()
            for figure, value in (("limit", limit), ("remaining", max(0, limit - self._used[name])), ("reset", reset))
        }


def _cut(request: web.Request, seen: Seen) -> web.Response:
    seen.ending = "cut"
    if request.transport:
        request.transport.close()
    return web.Response()
