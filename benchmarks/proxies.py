"""Starting meter and its peers, each on one core, in front of the same upstream."""

import contextlib
import json
import os
import signal
import socket
import sqlite3
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.upstream import MODEL
from tests.support import free_port

KEY = "sk-rig-" + "0f1e2d3c4b5a6978" * 4
METER = str(Path(sys.executable).with_name("meter"))

NGINX = """daemon off; pid {folder}/nginx.pid; worker_rlimit_nofile 30000;
events {{ worker_connections 16384; }}
http {{
  access_log off; client_max_body_size 32m; client_body_buffer_size 1m; keepalive_requests 1000000;
  upstream api {{ server {upstream}; keepalive 512; keepalive_requests 1000000; }}
  server {{
    listen 127.0.0.1:{port} backlog=16384;
    location / {{
      proxy_pass https://api; proxy_http_version 1.1; proxy_set_header Connection ""; proxy_buffering off;
    }}
  }}
}}"""


@dataclass
class Proxy:
    command: list[str]
    port: int
    headers: list[str] = field(default_factory=lambda: [f"x-api-key: {KEY}"])
    env: dict[str, str] = field(default_factory=dict)
    share: float = 1
    """A slow proxy gets fewer calls, as many at once."""
    ledger: Path | None = None
    admin_url: str | None = None

    def rows(self):
        with contextlib.closing(sqlite3.connect(self.ledger, timeout=60)) as connection:
            return connection.execute("SELECT count(*) FROM calls").fetchone()[0]


def nginx(folder, upstream):
    port = free_port()
    (folder / "nginx.conf").write_text(NGINX.format(folder=folder, port=port, upstream=upstream))
    return Proxy(["nginx", "-e", "stderr", "-c", f"{folder}/nginx.conf"], port)


def meter(folder, upstream, issued_key=False, budget=False, otlp_url=None):
    port, admin_port, data = free_port(), free_port(), f"--data-dir={folder}/data"
    options = [f"--port={port}", f"--admin-port={admin_port}", f"--upstream=https://{upstream}", data]
    proxy = Proxy([METER, "serve", *options], port)
    proxy.ledger, proxy.admin_url = folder / "data/ledger.db", f"http://127.0.0.1:{admin_port}"
    if issued_key:
        key = subprocess.check_output([METER, "keys", "create", "rig", data], stderr=subprocess.DEVNULL, text=True)
        proxy.headers, proxy.env["METER_UPSTREAM_KEY"] = [f"x-api-key: {key.strip()}"], KEY
    if budget:
        limit = ["budgets", "set", "--key=rig", "--usd=1000000", "--per=month", data]
        subprocess.run([METER, *limit], check=True, capture_output=True)
    if otlp_url:
        proxy.env["OTEL_EXPORTER_OTLP_ENDPOINT"] = otlp_url
    return proxy


def portkey(folder, upstream, installed_in):
    port, server = free_port(), f"{installed_in}/node_modules/@portkey-ai/gateway/build/start-server.js"
    proxy = Proxy(["node", server, f"--port={port}", "--headless"], port, share=0.4)
    proxy.headers += ["x-portkey-provider: anthropic", f"x-portkey-custom-host: https://{upstream}/v1"]
    return proxy


def litellm(folder, upstream, program):
    route = {"model": f"anthropic/{MODEL}", "api_base": f"https://{upstream}", "api_key": "sk-rig"}
    config = {
        "model_list": [{"model_name": MODEL, "litellm_params": route}],
        "litellm_settings": {"callbacks": ["prometheus"]},
        "general_settings": {"master_key": KEY},
    }
    (folder / "litellm.yaml").write_text(json.dumps(config))
    port = free_port()
    command = [program, f"--config={folder}/litellm.yaml", "--host=127.0.0.1", f"--port={port}"]
    return Proxy(command, port, env={"LITELLM_LOCAL_MODEL_COST_MAP": "True"}, share=0.1)


@contextlib.contextmanager
def running(command, port, core, env):
    """Gives the process id, once the port is open."""
    with tempfile.TemporaryFile() as log:
        pinned = ["taskset", "-c", str(core), *command]
        process = subprocess.Popen(pinned, env=env, stdout=log, stderr=log, start_new_session=True)
        try:
            deadline = time.monotonic() + 120
            while not _is_open(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise SystemExit(f"{command[0]} did not start: {log.read()[-500:]!r}")
                time.sleep(0.1)
            yield process.pid
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _is_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
