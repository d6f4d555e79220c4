"""Live calls through the tap, and a storm now and then."""

import asyncio
import contextlib
from random import Random

import aiohttp

from meter.demo.replies import Json, filler
from meter.demo.simulator import Simulator, Storm, steer
from meter.demo.workloads import BUSIEST_MODEL, CHAT, WORKLOADS, Draw, Workload
from meter.output import tags_text

CALLS_PER_SECOND = 0.5
FIRST_STORM_SECONDS = 90
STORM_SECONDS = 6 * 60
CALM_SECONDS = 24 * 60
STORM_SHARE = 0.6
RETRIES = 2
"""As the official SDKs do."""


def storm_at(seconds: float) -> Storm | None:
    """Storms take turns to come as 529s and as errors inside streams."""
    number, into = divmod(seconds - FIRST_STORM_SECONDS, STORM_SECONDS + CALM_SECONDS)
    if into >= STORM_SECONDS:
        return None
    return Storm(STORM_SHARE, "overload_in_stream" if number % 2 else "overload", BUSIEST_MODEL)


async def send_for_ever(tap_url: str, simulator: Simulator, random: Random) -> None:
    clock = asyncio.get_running_loop().time
    began = clock()
    async with aiohttp.ClientSession(tap_url) as session, asyncio.TaskGroup() as group:
        # One of each first, so that no panel starts empty.
        due = list(WORKLOADS)
        while True:
            simulator.storm = storm_at(clock() - began)
            # Users whose chat fails ask again.
            for load in due + [CHAT] * bool(simulator.storm):
                group.create_task(_call(session, load, load.draw(random)))
            await asyncio.sleep(random.expovariate(CALLS_PER_SECOND))
            due = random.choices(WORKLOADS, [load.per_hour for load in WORKLOADS])


async def _call(session: aiohttp.ClientSession, load: Workload, draw: Draw) -> None:
    headers = {
        "x-api-key": load.secret,
        "x-meter-customer": draw.customer,
        "x-meter-tags": tags_text(draw.tags),
        **steer(output_tokens=draw.output_tokens, wait_seconds=draw.wait_seconds, write_seconds=draw.write_seconds),
    }
    patience = draw.wait_seconds + draw.write_seconds / 2 if draw.leaves_early else None
    with contextlib.suppress(aiohttp.ClientError, TimeoutError):
        async with asyncio.timeout(patience):
            for _ in range(1 + RETRIES):
                async with session.post("/v1/messages", json=_request(load, draw), headers=headers) as reply:
                    await reply.read()
                if reply.status != 529:
                    return
                await asyncio.sleep(1)


def _request(load: Workload, draw: Draw) -> Json:
    request: Json = {
        "model": load.model,
        "max_tokens": draw.max_tokens,
        "stream": load.streams,
        "messages": [{"role": "user", "content": filler(load.model, draw.prompt_tokens)}],
    }
    if load.cached_tokens:
        rules = f"{load.feature} for {draw.customer}: {filler(load.model, load.cached_tokens)}"
        control = {"type": "ephemeral", "ttl": load.cache_ttl}
        request["system"] = [{"type": "text", "text": rules, "cache_control": control}]
    if load.thinks:
        request["thinking"] = {"type": "adaptive"}
    if load.uses_tools:
        request["tools"] = [{"name": "search_code", "input_schema": {"type": "object"}}]
    return request
