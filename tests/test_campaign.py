import pytest

from tests.campaign import Plan, run


@pytest.mark.parametrize(
    "plan", [Plan(2000, 13), Plan(2000, 17, postgres=True, meters=2)], ids=["sqlite", "postgresql"]
)
def test_a_short_campaign_loses_and_doubles_nothing(plan):
    result = run(plan)
    assert result["problems"] == {} and result["whole_replies"] > 1000


@pytest.mark.parametrize(("kind", "problem"), [("OPEN", "lost"), ("CLOSED", "inexact")])
def test_the_campaign_notices_a_missing_journal_write(kind, problem):
    sabotage = (
        "from meter.ledger import journal, records\n"
        "write = journal.Journal._write\n"
        f"journal.Journal._write = lambda self, line: line[9:10] == records.{kind} or write(self, line)\n"
    )
    assert problem in run(Plan(300, 13 if kind == "OPEN" else 1, sabotage=sabotage))["problems"]
