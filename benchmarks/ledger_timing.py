"""Timing functions and commands for the ledger's benchmark."""

import os
import statistics
import subprocess
import time
from typing import NamedTuple

import psutil

from tests.support.meter import COMMAND


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_bytes: int


def timed(work):
    """Returns the seconds that it took, and its result."""
    began = time.perf_counter()
    result = work()
    return time.perf_counter() - began, result


def medians(rounds, *works):
    """The works take turns, so that a busy moment slows them alike. A first round warms up and does not count."""
    times = [[timed(work)[0] for work in works] for _ in range(rounds + 1)]
    return [statistics.median(column) for column in zip(*times[1:], strict=True)]


def cost_of(meter, *arguments):
    """Memory is sampled, as the kernel's own peak for a child starts from its parent's."""
    began, peak = time.perf_counter(), 0
    with psutil.Popen([COMMAND, *arguments], env=meter.env(), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as job:
        while not (ended := os.wait4(job.pid, os.WNOHANG))[0]:
            peak = max(peak, job.memory_info().rss)
            time.sleep(0.01)
        _, status, usage = ended
        assert status == 0, job.stderr.read()
    return Cost(time.perf_counter() - began, usage.ru_utime + usage.ru_stime, peak)


def duration(seconds):
    if seconds >= 1:
        return f"{seconds:.1f} s"
    return f"{seconds * 1000:.{0 if seconds >= 0.01 else 1 if seconds >= 0.002 else 2}f} ms"
