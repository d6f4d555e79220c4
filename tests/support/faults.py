"""Faults, done to real processes, disks and databases. Each lasts as long as its `with` block."""

import contextlib
import os
import select
import shutil
import socket
import socketserver
import sqlite3
import subprocess
import threading
from pathlib import Path

import psutil
import psycopg

from tests.support import eventually


def processes(meter, role=""):
    """`role` is `tap`, `books` or `admin`."""
    found = []
    for child in psutil.Process(meter.process.pid).children():
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [child] * (child.name().startswith(f"meter:{role}") and child.status() != psutil.STATUS_ZOMBIE)
    return found


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Disk:
    """A file system of its own, which needs root."""

    def __init__(self, path):
        self.path = Path(path)
        self.path.mkdir()
        self.mounted = os.geteuid() == 0 and self._mount("-t", "tmpfs", "-o", "size=4g", "tmpfs")

    @contextlib.contextmanager
    def full(self):
        eventually(lambda: self._mount("-o", f"remount,size={shutil.disk_usage(self.path).used}"))
        try:
            yield
        finally:
            self._mount("-o", "remount,size=4g")

    def close(self):
        if self.mounted:
            subprocess.run(["umount", "--lazy", self.path], check=True)

    def _mount(self, *arguments):
        return subprocess.run(["mount", *arguments, self.path], capture_output=True).returncode == 0


class Clock:
    """A wall clock for the processes that are started with `env`."""

    LIBRARY = next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"), None)

    def __init__(self, folder, start_up_code=""):
        self._path = path = folder / "clock"
        self.set_back(0)
        # libfaketime 0.9.10 breaks the system call behind time.sleep.
        sleep = "import select, time\ntime.sleep = lambda seconds: select.select([], [], [], seconds)\n"
        (folder / "sitecustomize.py").write_text(sleep + start_up_code)
        self.env = {
            "PYTHONPATH": folder,
            "LD_PRELOAD": self.LIBRARY or "",
            "FAKETIME_TIMESTAMP_FILE": path,
            "FAKETIME_CACHE_DURATION": 1,
            "FAKETIME_DONT_FAKE_MONOTONIC": 1,
            "FAKETIME_FORCE_MONOTONIC_FIX": 0,
            "NO_FAKE_STAT": 1,
        }

    def set_back(self, seconds):
        draft = self._path.with_suffix(".draft")
        draft.write_text(f"-{seconds}\n")
        draft.rename(self._path)


def connect(meter):
    """To its ledger, as another program would."""
    if meter.database:
        return psycopg.connect(meter.database, autocommit=True)
    return contextlib.closing(sqlite3.connect(meter.data_dir / "ledger.db", timeout=60, isolation_level=None))


@contextlib.contextmanager
def database_locked(meter):
    with connect(meter) as connection:
        connection.execute("BEGIN; LOCK TABLE calls" if meter.database else "BEGIN EXCLUSIVE")
        yield
        connection.execute("ROLLBACK")


@contextlib.contextmanager
def database_refusing(meter, tags_like):
    when = f"BEFORE INSERT ON calls FOR EACH ROW WHEN (NEW.tags LIKE '{tags_like}')"
    with connect(meter) as connection:
        if meter.database:
            connection.execute("CREATE FUNCTION no() RETURNS trigger AS 'BEGIN RAISE ''no''; END' LANGUAGE plpgsql")
        action = "EXECUTE FUNCTION no()" if meter.database else "BEGIN SELECT raise(ABORT, 'no'); END"
        connection.execute(f"CREATE TRIGGER picky {when} {action}")
        yield
        connection.execute("DROP FUNCTION no CASCADE" if meter.database else "DROP TRIGGER picky")


@contextlib.contextmanager
def database_stopped(postgres):
    postgres.stop("immediate")
    try:
        yield
    finally:
        postgres.start()


@contextlib.contextmanager
def database_frozen(postgres):
    server = psutil.Process(postgres.pid)
    server.suspend()
    frozen = [server]
    try:
        for child in server.children():
            with contextlib.suppress(psutil.NoSuchProcess):
                child.suspend()
                frozen.append(child)
        yield
    finally:
        for process in frozen:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()


@contextlib.contextmanager
def out_of_descriptors(process):
    limits = process.rlimit(psutil.RLIMIT_NOFILE)
    process.rlimit(psutil.RLIMIT_NOFILE, (3, limits[1]))
    try:
        yield
    finally:
        process.rlimit(psutil.RLIMIT_NOFILE, limits)


class CommitDropper(socketserver.ThreadingTCPServer):
    """Stands before PostgreSQL. While `dropping`, a commit of calls goes through, and its answer is lost."""

    daemon_threads = True

    def __init__(self, postgres):
        super().__init__(("127.0.0.1", 0), _Forwarder)
        self.postgres, self.dropping, self.dropped = postgres, False, 0
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def url(self, direct):
        return direct.replace(f":{self.postgres.port}/", f":{self.server_address[1]}/")

    def close(self):
        self.shutdown()
        self.server_close()


class _Forwarder(socketserver.BaseRequestHandler):
    def handle(self):
        wrote_calls = False
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.server.postgres.port)) as far:
            other = {far: self.request, self.request: far}
            for end in other:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := (ready := select.select(other, [], [])[0][0]).recv(2**18):
                wrote_calls |= b"INSERT INTO calls" in data
                if ready is far and b"COMMIT\0" in data:
                    if wrote_calls and self.server.dropping:
                        self.server.dropped += 1
                        return
                    wrote_calls = False
                other[ready].sendall(data)
