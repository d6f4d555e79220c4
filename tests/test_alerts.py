import re
import subprocess

import yaml

from tests.support import ROOT, program
from tests.support.monitoring import DEPLOY, rules

CASES = DEPLOY / "prometheus/rules.test.yml"
ALERTS = {rule["alert"]: rule for rule in rules() if "alert" in rule}


def test_the_rules_pass_their_cases():
    done = subprocess.run([program("promtool"), "test", "rules", CASES], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_each_alert_has_a_firing_and_a_quiet_case():
    checks = [check for case in yaml.safe_load(CASES.read_text())["tests"] for check in case["alert_rule_test"]]
    covered = {(check["alertname"], "exp_alerts" in check) for check in checks}
    assert covered == {(name, firing) for name in ALERTS for firing in (True, False)}


def test_each_alert_has_a_runbook_entry_with_its_severity():
    entries = re.findall(r"(?m)^### (\w+)\n\n(Page|Warning)\b", (ROOT / "docs/runbook.md").read_text())
    assert {name: kind.lower() for name, kind in entries} == {
        name: rule["labels"]["severity"] for name, rule in ALERTS.items()
    }
