"""The stack's files, and its programs run from them with only addresses and intervals changed."""

import json
import math
import os
import re
import shlex
import shutil
import subprocess
import time
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from urllib.error import URLError
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import psycopg
import pytest
import yaml

from meter.demo.simulator import Simulator, Storm, steer
from tests.support import ROOT, eventually, free_port, program
from tests.support.meter import KEY, ask, environment
from tests.support.monitoring import DEPLOY, Receiver, boards, targets
from tests.support.postgres import Postgres
from tests.support.upstream import MODEL

SECRETS = ("METER_ADMIN_TOKEN", "POSTGRES_PASSWORD", "METER_READ_PASSWORD", "GRAFANA_PASSWORD")
ALIAS, DATED, OTHER_MODEL = "claude-haiku-4-5", "claude-haiku-4-5-20251001", "claude-opus-4-5-20251101"
TOKEN = "a-token-for-this-test"


@pytest.fixture
def checkout(tmp_path):
    for name in ("Makefile", "docker-compose.yml", "Dockerfile"):
        shutil.copy(ROOT / name, tmp_path)
    for name in ("deploy", "dashboards"):
        shutil.copytree(ROOT / name, tmp_path / name)
    return tmp_path


def compose_config(checkout, target):
    """What `make target` would start: the command that it runs, with `config` in place of `up`."""
    printed = subprocess.check_output(
        [program("make"), "-s", target, "COMPOSE=echo"], cwd=checkout, env=environment(), text=True
    )
    command = [program("docker-compose"), *shlex.split(printed.partition("up --build")[0]), "config", "--format=json"]
    return json.loads(subprocess.check_output(command, cwd=checkout, env=environment()))


def test_make_stack_adds_each_secret_once(checkout):
    (checkout / ".env").write_text("ALERT_WEBHOOK_URL=http://127.0.0.1:9/hook\n# GRAFANA_PASSWORD=old")
    first = compose_config(checkout, "stack")
    assert compose_config(checkout, "stack") == first
    saved = dict(line.split("=") for line in (checkout / ".env").read_text().splitlines())
    assert len({saved[name] for name in SECRETS if len(saved[name]) == 48}) == len(SECRETS)
    assert (checkout / ".env").stat().st_mode & 0o777 == 0o600
    assert first["services"]["alertmanager"]["environment"]["ALERT_WEBHOOK_URL"] == "http://127.0.0.1:9/hook"


def test_there_is_no_default_password(checkout):
    command = [program("docker-compose"), "config"]
    done = subprocess.run(command, cwd=checkout, env=environment(), capture_output=True, text=True)
    assert done.returncode != 0
    assert "run make stack" in done.stderr


def test_services_are_pinned_checked_kept_and_on_loopback(checkout):
    services = compose_config(checkout, "stack")["services"]
    assert services.keys() == {"meter", "postgres", "prometheus", "alertmanager", "grafana"}
    for name, service in services.items():
        assert "build" in service or re.search(r":v?\d", service["image"]), name
        assert service["healthcheck"]["test"], name
        assert {port["host_ip"] for port in service["ports"]} == {"127.0.0.1"}, name
        assert "volume" in [volume["type"] for volume in service["volumes"]], name
        assert all(os.path.exists(volume["source"]) for volume in service["volumes"] if volume["type"] == "bind"), name
    sources = yaml.safe_load((DEPLOY / "grafana/datasources/meter.yml").read_text())["datasources"]
    assert {source["type"] for source in sources} == {b["templating"]["list"][0]["query"] for b in boards().values()}


def test_the_demo_shares_no_volume_key_or_pager_with_the_real_stack(checkout, meter):
    (checkout / ".env").write_text("METER_UPSTREAM_KEY=real\nALERT_SLACK_URL=real\nALERT_WEBHOOK_URL=real\n")
    real, demo = compose_config(checkout, "stack"), compose_config(checkout, "stack-demo")
    assert not {v["name"] for v in real["volumes"].values()} & {v["name"] for v in demo["volumes"].values()}
    assert (json.dumps(real).count('"real"'), json.dumps(demo).count('"real"')) == (3, 0)
    meter.run(*demo["services"]["meter"]["command"], "--help")


class Monitoring:
    """Prometheus and Alertmanager, which tells `webhook` and `slack`."""

    def __init__(self, folder, meter, webhook, slack):
        self._folder, self._processes = folder, []
        self._address, alertmanager = f"127.0.0.1:{free_port()}", f"127.0.0.1:{free_port()}"
        shutil.copytree(DEPLOY, folder)
        (folder / "token").write_text(TOKEN)
        changes = {
            r"(scrape_interval|evaluation_interval|group_wait|group_interval|for): \w+": r"\1: 1s",
            "alertmanager:9093": alertmanager,
            "meter:8788": meter.admin_url.removeprefix("http://"),
            "/run/secrets/admin_token": str(folder / "token"),
        }
        for path in (*folder.glob("prometheus/*.yml"), folder / "alertmanager/alertmanager.yml"):
            for old, new in changes.items():
                path.write_text(re.sub(old, new, path.read_text()))
        programs = program("prometheus"), program("prometheus-alertmanager")
        self._start(
            [programs[0], "--config.file=prometheus/prometheus.yml", "--storage.tsdb.path=data"],
            self._address,
        )
        self._start(
            ["sh", "alertmanager/start.sh", programs[1], "--storage.path=state", "--cluster.listen-address="],
            alertmanager,
            ALERT_WEBHOOK_URL=f"{webhook.url}/it's?a=1&b=$c",
            ALERT_SLACK_URL=slack.url,
            TMPDIR=folder,
        )

    def _start(self, command, address, **variables):
        command = [*command, f"--web.listen-address={address}"]
        self._processes.append(subprocess.Popen(command, cwd=self._folder, env=environment(**variables)))

    def stop(self):
        for process in self._processes:
            process.kill()
            process.wait()

    def get(self, path, **parameters):
        with build_opener(ProxyHandler({})).open(f"http://{self._address}/api/v1/{path}?{urlencode(parameters)}") as r:
            return json.load(r)["data"]

    def value(self, query):
        """None while Prometheus is starting, or has no such series."""
        try:
            return next((float(series["value"][1]) for series in self.get("query", query=query)["result"]), None)
        except URLError:
            return None

    def scraped_again(self):
        moment = time.time()
        eventually(lambda: (self.value("timestamp(meter_build_info)") or 0) > moment, 60)


def as_grafana_sends(query):
    since, until = (f"'{datetime.now(UTC) - timedelta(days=days):%Y-%m-%dT%H:%M:%S.%fZ}'" for days in (7, 0))
    macros = {"$__timeFrom()": since, "$__timeTo()": until, "$__rate_interval": "5m", "$__range": "1h"}
    for macro, value in macros.items():
        query = query.replace(macro, value)
    return re.sub(r"\$(job|instance|model|key)\b", ".+", query)


@pytest.fixture
def reader_and_database():
    """A server of its own, since the reader's role belongs to the whole server."""
    server = Postgres("fsync=off")
    url = server.new_database()
    setup = [server.bin / "psql", "-Xq", "-v", "ON_ERROR_STOP=1", "-f", DEPLOY / "postgres/reader.sql", url]
    try:
        subprocess.run(setup, env=environment(METER_READ_PASSWORD="it's secret"), check=True)
        with psycopg.connect(url.replace("meter@", "meter_read@"), autocommit=True) as reader:
            yield reader, url
    finally:
        server.remove()


def test_the_whole_stack(reader_and_database, new_meter, tmp_path, request):
    reader, database = reader_and_database
    meter, simulator = new_meter(database), Simulator(seed=1)
    meter.run("keys", "name", "-", "web", "--customer=acme", input=KEY)
    meter.run("budgets", "set", "--customer=acme", "--usd=1000", "--per=total")
    with simulator.running() as url, Receiver() as webhook, Receiver(b"ok") as slack:
        meter.serve(url, "--workers=2", METER_ADMIN_TOKEN=TOKEN, METER_PRICES=DEPLOY / "meter/prices.toml")
        monitoring = Monitoring(tmp_path / "deploy", meter, webhook, slack)
        request.addfinalizer(monitoring.stop)

        def send(count, model, key=KEY, **steering):
            cached = [{"type": "text", "text": "Be brief. " * 3000, "cache_control": {"type": "ephemeral"}}]
            for _ in range(count):
                meter.post(ask(model, system=cached), key=key, headers=steer(write_seconds=0.02, **steering)).read()

        def storms():
            alerts = [alert for *_, body in webhook.posts for alert in json.loads(body)["alerts"]]
            return {a["labels"]["model"] for a in alerts if a["labels"]["alertname"] == "MeterOverloadStorm"}

        for _ in range(2):
            for model in (MODEL, ALIAS, OTHER_MODEL):
                send(2, model)
            send(1, MODEL, key="another key")
            monitoring.scraped_again()
        send(1, MODEL, fault="overload")
        for model, fault, paged in ((ALIAS, "overload", {DATED}), (OTHER_MODEL, "overload_in_stream", {OTHER_MODEL})):
            expected, simulator.storm = storms() | paged, Storm(fault=fault, model=model)
            send(12, model)
            eventually(lambda expected=expected: storms() == expected, 60)
        assert webhook.posts[0][0] == "/it's?a=1&b=$c"
        eventually(lambda: any(f"calls to {DATED} were overloaded".encode() in body for *_, body in slack.posts))
        for phase, model in (("http", DATED), ("stream", OTHER_MODEL)):
            assert monitoring.value(f'sum(meter_upstream_errors_total{{model="{model}", phase="{phase}"}})') == 12

        meter.calls(39)
        monitoring.scraped_again()
        assert storms() == {DATED, OTHER_MODEL}
        report = meter.json("report", "--since=2d", "--by=key,model")
        check_metrics_equal_the_ledger(monitoring, report)
        check_prometheus_panels(monitoring)
        check_ledger_panels(reader, report)
        assert {rule["health"] for group in monitoring.get("rules")["groups"] for rule in group["rules"]} == {"ok"}


def check_metrics_equal_the_ledger(monitoring, report):
    assert len(report) == 4
    for row in report:
        pair = f'key="{row["key"]}", model="{row["model"]}"'
        assert monitoring.value(f"meter_cost_usd_total{{{pair}}}") == float(row["cost_usd"])
        for kind in ("input", "output", "cache_read", "cache_write_5m", "cache_write_1h"):
            assert monitoring.value(f'meter_tokens_total{{{pair}, kind="{kind}"}}') == row[f"{kind}_tokens"]
        saved = monitoring.value(f"meter_cache_savings_usd_total{{{pair}}} - meter_cache_losses_usd_total{{{pair}}}")
        assert saved == pytest.approx(float(row["cache_savings_usd"]))
    for metric, field in (("requests", "requests"), ("upstream_errors", "errors"), ("estimated_requests", "estimated")):
        assert monitoring.value(f"sum(meter_{metric}_total)") == sum(row[field] for row in report)


def check_prometheus_panels(monitoring):
    for title, target in targets("expr"):
        found = monitoring.get("query", query=as_grafana_sends(target["expr"]))["result"]
        assert found and all(math.isfinite(float(series["value"][1])) for series in found), title
        assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= found[0]["metric"].keys(), title
    for variable in (v for board in boards().values() for v in board["templating"]["list"] if v["type"] == "query"):
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        assert monitoring.get(f"label/{label}/values", **{"match[]": as_grafana_sends(selector)}), variable["query"]


def check_ledger_panels(reader, report):
    found = {title: reader.execute(as_grafana_sends(query["rawSql"])).fetchall() for title, query in targets("rawSql")}
    assert not [title for title, rows in found.items() if not rows or None in rows[0]]
    cost = sum(Decimal(row["cost_usd"]) for row in report)
    assert found["Cost"] == [(cost,)]
    for label in ("key", "customer", "model"):
        assert sum(Decimal(row[2]) for row in found[f"Cost by {label}"]) == cost
        assert sum(row[2] for row in found[f"Cost a day, by {label}"]) == cost
    for statement in ("SELECT secret_hash FROM keys", "DELETE FROM calls", "CREATE TABLE mine ()"):
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            reader.execute(statement)
