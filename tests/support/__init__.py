"""Real parts for tests to run against."""

import os
import shutil
import socket
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent.parent


def eventually(check, seconds=15):
    """Waits for `check` to give something true, and returns it."""
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, f"still false after {seconds} s: {result!r}"
        time.sleep(0.05)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def program(name):
    """The path of a program that the test needs; skips the test without it."""
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def outside_data(name):
    """A file or folder under METER_TEST_DATA; skips the test without it."""
    folder = os.environ.get("METER_TEST_DATA")
    if not folder or not Path(folder, name).exists():
        pytest.skip(f"METER_TEST_DATA does not name a folder with {name}")
    return Path(folder, name)
