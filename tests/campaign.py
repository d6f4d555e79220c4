"""Mix faults under load, and check the ledger against the simulated upstream's own record.

    python -m tests.campaign --calls 200000 --faults 200 [--postgres --meters 3] [--outage 180] [--seed 1]

The seed fixes the order of faults and the shape of each call; the timing is the machine's.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import logging
import random
import socket
import sys
import tempfile
import time
import zlib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import uvloop
from aiohttp import web

from meter.demo.simulator import Simulator, steer
from meter.ledger import listing
from meter.ledger.books import Books
from meter.ledger.follower import caught_up_check
from meter.ledger.selection import Selection
from tests.support import eventually, faults, free_port
from tests.support.meter import Meter, ask
from tests.support.postgres import Postgres

CALLERS = 48
IDLE_TIMEOUT = 4
MODELS = ("claude-sonnet-4-6", "claude-haiku-4-5", "claude-opus-5-5")
# How each call goes, and how often.
SHAPES = {
    "json": 4000,
    "stream": 4000,
    "slow stream": 700,
    "vanish": 200,
    "trickle": 20,
    "never read": 20,
    "overload": 200,
    "overload_in_stream": 200,
    "cut": 200,
    "garbage": 50,
    "stall": 4,
    "bomb": 2,
}


@dataclass(frozen=True)
class Plan:
    calls: int
    faults: int
    seed: int = 1
    postgres: bool = False
    meters: int = 1
    outage: int = 0
    """Seconds for which the database is out of use, under load, before the other faults and their calls."""
    sabotage: str = ""
    """Python for each meter to run as it starts, to show that the campaign can fail."""


class HostileSimulator(Simulator):
    _packer = zlib.compressobj(wbits=31)
    _first, _next = (packer.compress(bytes(2**20)) + packer.flush(zlib.Z_FULL_FLUSH) for packer in [_packer] * 2)

    async def _answer(self, request, seen, random):
        if (shape := request.headers["x-shape"]) == "garbage":
            return web.Response(body=random.randbytes(500), content_type="text/event-stream")
        if shape == "bomb":
            return web.Response(body=self._first + self._next * 2000, headers={"content-encoding": "gzip"})
        return await super()._answer(request, seen, random)


class Load:
    """The callers and the upstream, and what each of them knows."""

    def __init__(self, plan, ports):
        self.upstream_port, self.upstream_is_up = free_port(), True
        self.usage_seen, self.whole, self.sent, self.finished = {}, set(), 0, False
        self._plan, self._ports = plan, ports

    async def run(self):
        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(connector=connector, auto_decompress=False) as session:
            upstream = asyncio.create_task(self._be_upstream())
            await asyncio.gather(*(self._call_on(session) for _ in range(CALLERS)))
            await asyncio.sleep(1)
            upstream.cancel()
            await asyncio.wait([upstream])

    async def _be_upstream(self):
        def note(seen):
            usage = seen.usage or {}
            prompt = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
            counts = (sum(usage.get(name, 0) for name in prompt), usage.get("output_tokens"))
            self.usage_seen[int(seen.headers["x-number"])] = (seen.message_id, *counts)

        simulator = HostileSimulator(self._plan.seed, note)
        while True:
            async with simulator.serving(socket.create_server(("127.0.0.1", self.upstream_port))):
                while self.upstream_is_up:
                    await asyncio.sleep(0.05)
            while not self.upstream_is_up:
                await asyncio.sleep(0.05)

    async def _call_on(self, session):
        while not self.finished:
            number, self.sent = self.sent, self.sent + 1
            try:
                async with asyncio.timeout(60):
                    served = await self._call(session, number, random.Random(f"{self._plan.seed}/{number}"))
            except aiohttp.ClientError, OSError:
                served = False
            if not served:
                await asyncio.sleep(0.2)

    async def _call(self, session, number, chance):
        [shape] = chance.choices(list(SHAPES), list(SHAPES.values()))
        stream = shape not in ("json", "overload", "trickle")
        body = ask(chance.choice(MODELS), stream, system="x" * chance.randrange(2000))
        headers = steer(
            output_tokens=chance.randint(1, 12),
            fault=shape if shape in ("overload", "overload_in_stream", "cut") else None,
            wait_seconds=IDLE_TIMEOUT + 2 if shape == "stall" else 0,
            write_seconds=0.3 if shape in ("slow stream", "vanish") else 0,
        )
        headers |= {"x-api-key": f"key-{chance.randrange(20)}", "x-meter-customer": f"c{chance.randrange(3)}"}
        headers |= {"x-meter-tags": f"n={number}", "x-number": str(number), "x-shape": shape}
        url = f"http://127.0.0.1:{chance.choice(self._ports)}/v1/messages"
        async with session.post(url, data=_trickled(body) if shape == "trickle" else body, headers=headers) as response:
            if shape in ("vanish", "never read"):
                await asyncio.sleep(1 if shape == "never read" else chance.random() / 4)
                response.close()
                return True
            received = bytearray()
            # A client has its answer with the last event, even if the connection then breaks.
            async for chunk in response.content.iter_any():
                received += chunk
                if received.endswith(b'{"type":"message_stop"}\n\n'):
                    self.whole.add(number)
            if response.status == 200 and not stream:
                self.whole.add(number)
            return response.status not in (502, 503)


async def _trickled(body):
    for piece in (body[:5], body[5:10], body[10:]):
        yield piece
        await asyncio.sleep(0.1)


class Campaign:
    def __init__(self, plan, work, stack):
        self.plan, self.done, self._logs = plan, Counter(), ""
        self._chance = random.Random(plan.seed)
        self._disk = stack.enter_context(contextlib.closing(faults.Disk(work / "disk")))
        self._clock = faults.Clock(work, plan.sabotage)
        self._postgres = self._direct = database = None
        if plan.postgres:
            self._postgres = Postgres()
            stack.callback(self._postgres.remove)
            self._dropper = stack.enter_context(contextlib.closing(faults.CommitDropper(self._postgres)))
            self._direct = self._postgres.new_database()
            database = self._dropper.url(self._direct)
        self._ports = {Meter(self._disk.path / f"data{number}", database): free_port() for number in range(plan.meters)}
        self.meters = list(self._ports)
        self.load = Load(plan, list(self._ports.values()))
        for meter in self.meters:
            stack.callback(meter.kill)
            self._start(meter)

    def _start(self, meter):
        self._logs += meter.log if meter.process else ""
        options = (f"--port={self._ports[meter]}", "--workers=2", f"--idle-timeout={IDLE_TIMEOUT}")
        meter.serve(f"http://127.0.0.1:{self.load.upstream_port}", *options, **self._clock.env)

    def kinds_of_fault(self):
        """Those that this machine can do. Each takes a meter, and gives a context in which the fault lasts."""
        kinds = {
            "kill -9 of a tap": lambda meter: self._killing(meter, "tap"),
            "kill -9 of the bookkeeper": lambda meter: self._killing(meter, "books"),
            "kill -9 of the admin process": lambda meter: self._killing(meter, "admin"),
            "kill -9 of the parent": lambda meter: self._restarting(meter, meter.process.kill),
            "kill -9 of everything": lambda meter: self._restarting(meter, meter.kill),
            "SIGTERM": lambda meter: self._restarting(meter, meter.stop),
            "database locked": faults.database_locked,
            "record refused": lambda meter: faults.database_refusing(meter, '%777"%'),
            "upstream refuses": lambda meter: _setting(self.load, "upstream_is_up", False),
            "out of descriptors": lambda meter: faults.out_of_descriptors(self._serving_tap(meter)),
        }
        if self._disk.mounted:
            kinds["disk full"] = lambda meter: self._disk.full()
            kinds["disk full, then kill -9 of a tap"] = lambda meter: self._both(self._disk.full(), meter)
        if self._clock.LIBRARY:
            kinds["clock stepped back"] = lambda meter: contextlib.nullcontext(
                self._clock.set_back(60 * self.done.total())
            )
        if self._postgres:
            kinds["database stopped"] = lambda meter: faults.database_stopped(self._postgres)
            kinds["database hanging"] = lambda meter: faults.database_frozen(self._postgres)
            kinds["commit unanswered"] = lambda meter: _setting(self._dropper, "dropping", True)
            kinds["database down at start"] = self._starting_without_database
        return kinds

    def do_faults(self):
        """Spread over the first four fifths of the calls. Returns what the meters use before and after the rest."""
        kinds, load = self.kinds_of_fault(), self.load
        deck = itertools.chain.from_iterable(self._chance.sample(list(kinds), len(kinds)) for _ in itertools.count())
        try:
            with kinds["database stopped" if self._postgres else "database locked"](self.meters[0]):
                time.sleep(self.plan.outage)
            first, between = len(load.usage_seen), 0.8 * self.plan.calls / self.plan.faults
            for number, name in zip(range(1, self.plan.faults + 1), deck, strict=False):
                self._wait_for_calls(max(len(load.usage_seen) + 20, first + between * number))
                with kinds[name](self._chance.choice(self.meters)):
                    time.sleep(self._chance.uniform(0.1, 1))
                self.done[name] += 1
            for meter in self.meters:
                eventually(caught_up_check(meter.data_dir / "journal"), 120)
            self._wait_for_calls(len(load.usage_seen) + self.plan.calls / 10)
            before = self._resources()
            self._wait_for_calls(len(load.usage_seen) + self.plan.calls / 10)
            return before, self._resources()
        finally:
            load.finished = True

    def audit(self):
        problems, load = Counter(), self.load
        for meter in self.meters:
            meter.stop()
            meter.run("journal", "take-over")
            meter.run("journal", "retry", check=False)
        books, rows = Books(self.meters[0].data_dir, self._direct), Counter()
        for page in listing.pages(books.ledger, Selection()):
            for row in page.rows:
                rows[number := int(json.loads(row.tags)["n"])] += 1
                if number in load.whole:
                    prompt = (
                        row.input_tokens,
                        row.cache_read_tokens,
                        row.cache_write_5m_tokens,
                        row.cache_write_1h_tokens,
                    )
                    booked = (row.message_id, sum(filter(None, prompt)), row.output_tokens)
                    problems["inexact"] += booked != load.usage_seen[number] or row.usage_basis != "reported"
        books.ledger.close()
        logs = self._logs + "".join(meter.log for meter in self.meters)
        if "Traceback" in logs:
            problems["tracebacks"] = logs.count("Traceback")
            print(logs, file=sys.stderr)
        problems["lost"] = len(load.usage_seen.keys() - rows.keys())
        problems["doubled"] = sum(count > 1 for count in rows.values())
        problems["rollups differ"] = self.meters[0].run("check", check=False).returncode
        return rows.total(), dict(+problems)

    def _wait_for_calls(self, count):
        while (seen := len(self.load.usage_seen)) < count:
            eventually(lambda: len(self.load.usage_seen) > seen, 60)

    def _resources(self):
        every = [process for meter in self.meters for process in faults.processes(meter)]
        journal = (path for meter in self.meters for path in meter.data_dir.glob("journal/*/*"))
        return {
            "memory_mb": sum(process.memory_full_info().pss for process in every) // 2**20,
            "descriptors": sum(process.num_fds() for process in every),
            "journal_mb": sum(map(_size, journal)) // 2**20,
        }

    def _serving_tap(self, meter):
        """Not one that is still starting, which cannot do so without descriptors."""

        def has_clients(tap):
            return any(link.raddr and link.laddr.port == self._ports[meter] for link in tap.net_connections())

        return self._chance.choice(eventually(lambda: list(filter(has_clients, faults.processes(meter, "tap")))))

    @contextlib.contextmanager
    def _killing(self, meter, role):
        yield
        victim = self._chance.choice(eventually(lambda: faults.processes(meter, role)))
        victim.kill()
        eventually(lambda: faults.is_gone(victim))

    @contextlib.contextmanager
    def _both(self, fault, meter):
        with fault, self._killing(meter, "tap"):
            yield

    @contextlib.contextmanager
    def _restarting(self, meter, end):
        yield
        children = faults.processes(meter)
        end()
        eventually(lambda: all(map(faults.is_gone, children)))
        meter.process.wait()
        self._start(meter)

    @contextlib.contextmanager
    def _starting_without_database(self, meter):
        with faults.database_stopped(self._postgres), self._restarting(meter, meter.kill):
            yield


@contextlib.contextmanager
def _setting(target, name, value):
    setattr(target, name, value)
    yield
    setattr(target, name, not value)


def _size(path):
    with contextlib.suppress(FileNotFoundError):
        return path.stat().st_size
    return 0


def run(plan):
    """The result's `problems` is empty if all is well."""
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as work, contextlib.ExitStack() as stack:
        campaign = Campaign(plan, Path(work), stack)

        async def both():
            return await asyncio.gather(asyncio.to_thread(campaign.do_faults), campaign.load.run())

        (before, after), _ = uvloop.run(both())
        rows, problems = campaign.audit()
    return {
        "calls_seen_upstream": len(campaign.load.usage_seen),
        "whole_replies": len(campaign.load.whole),
        "rows": rows,
        "faults": dict(campaign.done),
        "before_the_last_tenth": before,
        "at_the_end": after,
        "seconds": round(time.monotonic() - began),
        "problems": problems,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for option, default in (("calls", 200_000), ("faults", 200), ("seed", 1), ("meters", 1), ("outage", 0)):
        parser.add_argument(f"--{option}", type=int, default=default)
    parser.add_argument("--postgres", action="store_true")
    # The simulated upstream complains whenever it is stopped with calls open.
    logging.getLogger("aiohttp.server").setLevel(logging.CRITICAL)
    result = run(Plan(**vars(parser.parse_args())))
    print(json.dumps(result, indent=2))
    raise SystemExit(bool(result["problems"]))
