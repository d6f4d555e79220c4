"""Reading scrapes, rules and dashboards, and a receiver for what meter's monitoring sends."""

import http.server
import json
import threading

import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.support import ROOT

DEPLOY = ROOT / "deploy"


class Scrape:
    def __init__(self, body):
        self.text = body.decode()
        self.families = list(text_string_to_metric_families(self.text))
        self.samples = [sample for family in self.families for sample in family.samples]

    @property
    def names(self):
        """Of all metrics, with or without series."""
        return {family.name + "_total" * (family.type == "counter") for family in self.families}

    def series(self, metric, **labels):
        return [s for s in self.samples if s.name == f"meter_{metric}" and labels.items() <= s.labels.items()]

    def sum(self, metric, **labels):
        """None if there is no such series."""
        found = self.series(metric, **labels)
        return sum(sample.value for sample in found) if found else None

    def values(self, label):
        return {sample.labels[label] for sample in self.samples if label in sample.labels}


def rules():
    groups = yaml.safe_load((DEPLOY / "prometheus/rules.yml").read_text())["groups"]
    return [rule for group in groups for rule in group["rules"]]


def boards():
    return {path.stem: json.loads(path.read_text()) for path in sorted((ROOT / "dashboards").glob("*.json"))}


def targets(kind):
    """(title, target) for each query that has the field `kind`, which is `expr` or `rawSql`."""
    panels = [panel for board in boards().values() for panel in board["panels"]]
    return [(panel["title"], target) for panel in panels for target in panel["targets"] if kind in target]


class Receiver(http.server.ThreadingHTTPServer):
    """Keeps (path, headers, body) of each POST. While `answering` is clear, it hangs."""

    def __init__(self, answer=b""):
        super().__init__(("127.0.0.1", 0), _Keeper)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.posts, self.answer, self.status = [], answer, 200
        self.answering = threading.Event()
        self.answering.set()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.answering.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        pass  # A sender that was killed meanwhile.


class _Keeper(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.posts.append((self.path, self.headers, self.rfile.read(int(self.headers["Content-Length"]))))
        self.server.answering.wait()
        self.send_response(self.server.status)
        self.send_header("Content-Length", len(self.server.answer))
        self.end_headers()
        self.wfile.write(self.server.answer)

    def log_message(self, *_):
        pass
