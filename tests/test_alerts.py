import re
import subprocess

import yaml

from dashboards.promql import total
from tests.support import ROOT, program
from tests.support.monitoring import DEPLOY, rules

CASES = DEPLOY / "prometheus/rules.test.yml"
ALERTS = {rule["alert"]: rule for rule in rules() if "alert" in rule}


def check_with_promtool(cases):
    done = subprocess.run([program("promtool"), "test", "rules", cases], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_rules_pass_their_cases():
    check_with_promtool(CASES)


def test_each_alert_has_a_firing_and_a_quiet_case():
    checks = [check for case in yaml.safe_load(CASES.read_text())["tests"] for check in case["alert_rule_test"]]
    covered = {(check["alertname"], "exp_alerts" in check) for check in checks}
    assert covered == {(name, firing) for name in ALERTS for firing in (True, False)}


def test_each_alert_has_a_runbook_entry_with_its_severity():
    entries = re.findall(r"(?m)^### (\w+)\n\n(Page|Warning)\b", (ROOT / "docs/runbook.md").read_text())
    assert {name: kind.lower() for name, kind in entries} == {
        name: rule["labels"]["severity"] for name, rule in ALERTS.items()
    }


def test_a_dashboards_total_counts_a_new_series_from_nothing(tmp_path):
    series = {
        'meter_start_time_seconds{job="meter", instance="a"}': "0+0x90",
        'meter_cost_usd_total{job="meter", instance="a", key="old"}': "500+0x90",
        'meter_cost_usd_total{job="meter", instance="a", key="new"}': "_x80 900+0x10",
    }
    query = re.sub(r"\$(job|instance)", ".+", total("cost_usd_total", over="1h"))
    case = {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "promql_expr_test": [{"expr": query, "eval_time": "85m", "exp_samples": [{"labels": "{}", "value": 900}]}],
    }
    (tmp_path / "case.yml").write_text(yaml.safe_dump({"tests": [case]}))
    check_with_promtool(tmp_path / "case.yml")
