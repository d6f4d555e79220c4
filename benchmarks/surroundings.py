"""What goes on around meter in some runs: a collector of spans, and other work that might slow the relay."""

import contextlib
import sqlite3
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Collector(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        self.send_response_only(200)
        self.end_headers()


@contextlib.contextmanager
def span_collector():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Collector) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@contextlib.contextmanager
def disturbance(proxy):
    """A report that reads every row and a scrape, again and again, while another program locks the ledger."""
    done = threading.Event()

    def fetch(path, pause):
        while not done.wait(pause):
            with urllib.request.urlopen(proxy.admin_url + path) as response:
                response.read()

    with ThreadPoolExecutor(2) as pool, contextlib.closing(sqlite3.connect(proxy.ledger, timeout=60)) as connection:
        connection.execute("BEGIN EXCLUSIVE")
        fetches = [pool.submit(fetch, "/api/report?by=tag:run,hour", 0), pool.submit(fetch, "/metrics", 0.5)]
        try:
            yield
        finally:
            done.set()
            connection.rollback()
        for each in fetches:
            each.result()
