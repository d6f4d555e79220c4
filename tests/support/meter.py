"""Meter as users run it: the installed command, in processes of its own."""

import contextlib
import http.client
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from urllib.parse import urlsplit

from tests.support import eventually
from tests.support.upstream import MODEL

# Set METER_TEST_COMMAND to test another installation, such as one from a wheel.
COMMAND = os.environ.get("METER_TEST_COMMAND") or str(Path(sys.executable).with_name("meter"))
KEY = "sk-ant-api03-" + "AbCdEfGh" * 11 + "wxyz"


def environment(**extra):
    """Nothing of the developer's own settings, and a dead port in place of the default upstream."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if not re.match(r"METER_|OTEL_|ANTHROPIC_|OPENAI_|PYTHONDONTWRITE|.*_PROXY$", name, re.IGNORECASE)
    }
    return {**kept, "METER_UPSTREAM": "http://127.0.0.1:9", **{name: str(value) for name, value in extra.items()}}


def ask(model=MODEL, stream=True, **fields):
    messages = [{"role": "user", "content": "Hi"}]
    return json.dumps({"model": model, "max_tokens": 1024, "stream": stream, "messages": messages, **fields}).encode()


def send(url, method, path, body=None, headers=None):
    """Returns the response, unread. Close it to hang up."""
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=30)
    connection.putrequest(method, path, skip_host="Host" in (headers or {}), skip_accept_encoding=True)
    for name, value in {**({} if body is None else {"Content-Length": len(body)}), **(headers or {})}.items():
        if value is not None:
            connection.putheader(name, value)
    connection.endheaders(body)
    # The response's own reference keeps the socket open.
    socket, response = connection.sock, connection.getresponse()
    socket.close()
    return response


class Meter:
    """A data folder and a database, with or without a server."""

    def __init__(self, data_dir, database=None):
        self.data_dir, self.database = Path(data_dir), database
        self.process = self.url = self.admin_url = None
        self._log = None

    def env(self, **extra):
        database = {"METER_DATABASE": self.database} if self.database else {}
        return environment(**{"METER_DATA_DIR": self.data_dir, **database, **extra})

    def serve(self, upstream_url, *options, **env):
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115
        command = [COMMAND, "serve", "--port=0", "--admin-port=0", f"--upstream={upstream_url}", *map(str, options)]
        self.process = subprocess.Popen(
            command, env=self.env(**env), stdout=self._log, stderr=self._log, start_new_session=True
        )
        eventually(lambda: "ANTHROPIC_BASE_URL" in self.log or self.process.poll() is not None, 60)
        assert self.process.poll() is None, self.log
        self.url, self.admin_url = (re.search(rf"{word} +(http\S+)", self.log)[1] for word in ("relays", "page"))
        eventually(lambda: b"no tap" not in self.admin("/readyz").read(), 60)
        return self

    @property
    def log(self):
        return os.pread(self._log.fileno(), 2**24, 0).decode()

    def stop(self):
        self.process.terminate()
        assert self.process.wait(60) == 0, self.log

    def kill(self):
        """`kill -9` of all its processes."""
        if self.process:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def post(self, body=None, path="/v1/messages", key=KEY, headers=None):
        headers = {"x-api-key": key, "Content-Type": "application/json", **(headers or {})}
        return send(self.url, "POST", path, ask() if body is None else body, headers)

    def get(self, path, key=KEY, method="GET", headers=None):
        return send(self.url, method, path, None, {"x-api-key": key, **(headers or {})})

    def admin(self, path, headers=None):
        return send(self.admin_url, "GET", path, None, headers)

    def run(self, *arguments, input=None, check=True, **env):
        command = [COMMAND, *map(str, arguments)]
        done = subprocess.run(command, env=self.env(**env), input=input, capture_output=True, text=True, timeout=200)
        assert "Traceback" not in done.stderr, done.stderr
        assert not check or done.returncode == 0, done.stderr
        return done

    def json(self, *arguments):
        return json.loads(self.run(*arguments, "--format=json").stdout)

    def calls(self, count, seconds=20):
        """Waits until the ledger has exactly `count` calls, and returns them oldest first."""
        found = []

        def all_there():
            found[:] = self.json("requests", "--limit=0")
            return len(found) >= count

        eventually(all_there, seconds)
        assert len(found) == count, found[:5]
        return found[::-1]

    def call(self):
        return self.calls(1)[0]
