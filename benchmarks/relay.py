"""Measure meter beside its peers: the proxy on one core, and the clients and a TLS upstream on another.

nginx, which meters nothing, is the floor. CPU and memory are summed over all of a proxy's processes, and meter's
count goes on until every call is in SQL. Everything talks to loopback only.
"""

import argparse
import asyncio
import contextlib
import os
import resource
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil
import trustme
import uvloop

from benchmarks import proxies, surroundings
from benchmarks.load import WORKLOADS, send_all
from tests.support import ROOT, eventually, free_port

PROXY_CORE, RIG_CORE = sorted(os.sched_getaffinity(0))[:2]
USUAL = ("chat", "chat-gzip", "agent", "short")
# The workloads that each proxy runs, where it does not run them all.
ONLY = {
    "portkey": (*USUAL, "single"),
    "litellm": ("chat", "agent", "short"),
    "meter+keys": ("chat", "agent", "short"),
    "meter+budget": ("chat", "short"),
    "meter+traces": ("chat", "short"),
    "meter+disturbed": ("chat",),
}
COLUMNS = {
    "cpu": "CPU µs a call",
    "over_nginx": "x nginx",
    "over_meter": "x meter",
    "rate": "calls/s",
    "p50": "first byte p50 ms",
    "p99": "p99 ms",
    "memory": "KB an open call",
    "failed": "failed",
}


def used(pid):
    """CPU seconds and resident bytes of a process and its children."""
    cpu, memory, top = 0, 0, psutil.Process(pid)
    for process in (top, *top.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            cpu += sum(process.cpu_times()[:2])
            memory += process.memory_info().rss
    return cpu, memory


async def send_and_watch(work, proxy, pid):
    sending, peak = asyncio.create_task(send_all(work, proxy.port, proxy.headers)), 0
    while not sending.done():
        await asyncio.wait([sending], timeout=0.5)
        peak = max(peak, used(pid)[1])
    return sending.result(), peak


def settle(proxy, calls):
    """Deferred work, such as batched writes, counts too."""
    if proxy.ledger:
        eventually(lambda: time.sleep(0.3) or proxy.rows() >= calls, 120)
    time.sleep(1.2)


def measure(work, proxy, pid, disturbed):
    work = replace(work, calls=max(work.at_once, int(work.calls * proxy.share)))
    warm_up = replace(WORKLOADS["short"], calls=50_000) if disturbed else replace(WORKLOADS["single"], calls=30)
    uvloop.run(send_all(warm_up, proxy.port, proxy.headers))
    settle(proxy, warm_up.calls)
    (cpu_before, memory_before), began = used(pid), time.perf_counter()
    with surroundings.disturbance(proxy) if disturbed else contextlib.nullcontext():
        waits, peak = uvloop.run(send_and_watch(work, proxy, pid))
        seconds = time.perf_counter() - began
    settle(proxy, warm_up.calls + len(waits))
    if not waits:
        raise SystemExit(f"no call through {proxy.command[0]} succeeded")
    waits.sort()
    return {
        "cpu": (used(pid)[0] - cpu_before) / len(waits) * 1e6,
        "rate": len(waits) / seconds,
        "p50": waits[len(waits) // 2] * 1e3,
        "p99": waits[len(waits) * 99 // 100] * 1e3,
        "memory": (peak - memory_before) / 1024 / work.at_once,
        "failed": work.calls - len(waits),
    }


def one_run(workload, makers, upstream, env):
    figures = {}
    for name, make in makers.items():
        if workload in ONLY.get(name, WORKLOADS):
            with tempfile.TemporaryDirectory() as folder:
                proxy = make(Path(folder), upstream)
                with proxies.running(proxy.command, proxy.port, PROXY_CORE, env | proxy.env) as pid:
                    figures[name] = measure(WORKLOADS[workload], proxy, pid, name == "meter+disturbed")
            print(workload, name, {key: round(value, 2) for key, value in figures[name].items()}, file=sys.stderr)
    for each in figures.values():
        each |= {f"over_{other}": each["cpu"] / figures[other]["cpu"] for other in ("nginx", "meter")}
    return figures


def print_medians(results):
    print("| Workload | Proxy |", " | ".join(COLUMNS.values()), "|\n|" + " --- |" * (2 + len(COLUMNS)))
    for (workload, name), runs in results.items():
        figures = ((max if key == "failed" else statistics.median)(run[key] for run in runs) for key in COLUMNS)
        cells = (f"{figure:,.0f}" if figure >= 100 else f"{figure:.3g}" for figure in figures)
        print(f"| {workload} | {name} |", " | ".join(cells), "|")


def parse(argv):
    parser = argparse.ArgumentParser("make bench", description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"by default, all: {', '.join(WORKLOADS)}")
    parser.add_argument("--runs", type=int, default=3, help="how many to take the median of")
    parser.add_argument("--features", action="store_true", help="also with keys, a budget, traces and a disturbance")
    parser.add_argument("--portkey", metavar="DIR", help="the folder whose node_modules holds Portkey's gateway")
    parser.add_argument("--litellm", metavar="PROGRAM", help="the litellm executable")
    parser.add_argument("--recordings", metavar="DIR", help="saved streams, one a file, for the workload of that name")
    args = parser.parse_args(argv)
    possible = [name for name in WORKLOADS if name != "recordings" or args.recordings]
    if unknown := set(args.workloads) - set(possible):
        parser.error(f"{unknown.pop()} is none of {', '.join(possible)}; recordings needs --recordings")
    args.workloads = args.workloads or possible
    return args


def makers_for(args, otlp_url):
    makers = {"nginx": proxies.nginx, "meter": proxies.meter}
    if args.features:
        makers["meter+keys"] = partial(proxies.meter, issued_key=True)
        makers["meter+budget"] = partial(proxies.meter, issued_key=True, budget=True)
        makers["meter+traces"] = partial(proxies.meter, otlp_url=otlp_url)
        makers["meter+disturbed"] = proxies.meter
    if args.portkey:
        makers["portkey"] = partial(proxies.portkey, installed_in=args.portkey)
    if args.litellm:
        makers["litellm"] = partial(proxies.litellm, program=args.litellm)
    return makers


def main(argv):
    args, results = parse(argv), defaultdict(list)
    os.sched_setaffinity(0, {RIG_CORE})
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with tempfile.TemporaryDirectory() as folder, surroundings.span_collector() as otlp_url:
        authority, port = trustme.CA(), free_port()
        authority.cert_pem.write_to_path(f"{folder}/ca.pem")
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(f"{folder}/api.pem")
        trust = dict.fromkeys(("SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS"), f"{folder}/ca.pem")
        env = {"PATH": os.environ["PATH"], "HOME": folder, **trust}
        upstream = [sys.executable, f"{ROOT}/benchmarks/upstream.py", str(port), f"{folder}/api.pem"]
        with proxies.running([*upstream, *filter(None, [args.recordings])], port, RIG_CORE, env):
            for workload in args.workloads * args.runs:
                for name, figures in one_run(workload, makers_for(args, otlp_url), f"127.0.0.1:{port}", env).items():
                    results[workload, name].append(figures)
    print_medians(results)
