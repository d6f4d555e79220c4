from datetime import UTC, date, datetime
from decimal import Decimal

import genai_prices
import pytest

from meter.errors import MeterError
from meter.pricing.charge import most_it_can_cost, price
from meter.pricing.money import readable, usd
from meter.pricing.table import PriceTable
from meter.wire.request import Ask
from meter.wire.usage import Usage

TABLE = PriceTable()
DAY = date(2027, 1, 4)


def counts(input, output, read=None, written=None, hour=None, **others):
    split = None if hour is None else {"ephemeral_1h_input_tokens": hour}
    cache = {"cache_read_input_tokens": read, "cache_creation_input_tokens": written, "cache_creation": split}
    return {"input_tokens": input, "output_tokens": output, **cache, **others}


def searches(number):
    return {"server_tool_use": {"web_search_requests": number, "web_fetch_requests": 9}}


def charge(model, reported, day=DAY, table=TABLE, requested=None, **notes):
    return price(table, Usage(reported, **notes), f"claude-{model}", requested, day)


def cost(*arguments, **options):
    pico = charge(*arguments, **options).cost
    return None if pico is None else usd(pico)


def table_with(tmp_path, text):
    (tmp_path / "mine.toml").write_text(text)
    return PriceTable(tmp_path / "mine.toml")


COMPACTED = [counts(60000, 500, type="compaction"), counts(600, 100, type="message")]
ADVISED = [counts(1000, 100), counts(2000, 800, type="advisor_message", model="claude-opus-5-6"), counts(1500, 200)]
FALLEN_BACK = [
    counts(5000, 0, model="claude-fable-5-2"),
    counts(5000, 300, type="fallback_message", model="claude-opus-4-8"),
]


@pytest.mark.parametrize(
    ("model", "reported", "dollars"),
    [
        ("sonnet-5-6", counts(1000, 500), "0.007"),
        ("opus-5-5", counts(100, 400, 50000, 3000, 2000), "0.0394"),
        ("sonnet-5", counts(6, 200, None, 3400, 3000), "0.015012"),
        ("haiku-5-5", counts(1, 1000, 100000), "0.0075005"),
        ("opus-5-5", counts(1000, 500, speed="fast", inference_geo="us"), "0.0308"),
        ("haiku-5-5", counts(10, 20, None, 4097, service_tier="batch", inference_geo="us"), "0.00028771875"),
        ("sonnet-4-6", counts(8000, 600, **searches(3)), "0.063"),
        ("opus-4-6", counts(600, 100, iterations=COMPACTED), "0.318"),
        ("sonnet-5-6", counts(2500, 300, iterations=ADVISED), "0.032"),
        ("sonnet-4-6", counts(0, 0, None, 10**6, 10**6), "6"),
        ("haiku-5-5", counts(96000, 100, None, 5000), "0.051375"),
        ("haiku-5-5", counts(100000, 0), "0.01"),
        ("opus-5-5", counts(0, 0, 10**6, speed="fast"), "0.4"),
        ("opus-5-5", counts(0, 0, 10**6, speed="standard"), "0.2"),
        ("opus-4-8", counts(412, 264), "0.00866"),
        ("sonnet-4-6", counts(1000, 0, inference_geo="us", **searches(2)), "0.0233"),
        ("sonnet-4-5", counts(1000, 0, inference_geo="us"), "0.003"),
        ("sonnet-4-6", counts(0, 0, service_tier="batch", **searches(1)), "0.01"),
        ("sonnet-4-6", counts(1000, 0, iterations=[]), "0.003"),
        ("new-1", counts(1000, 500), None),
        ("sonnet-4-6", counts(1000, 500, service_tier="priority"), None),
        ("sonnet-4-6", counts(1000, 500, speed="fast"), None),
        ("opus-5-5", counts(1000, 500, speed="ludicrous"), None),
        ("sonnet-4-6", counts(1, 1, iterations=[counts(1, 1, type="advisor_message", model="claude-new-1")]), None),
    ],
)
def test_worked_prices(model, reported, dollars):
    assert cost(model, reported) == dollars


@pytest.mark.parametrize(("category", "dollars"), [("bio", "0.0725"), ("cyber", "0.0325"), (None, "0.0325")])
def test_a_model_that_declined_is_billed_by_category(category, dollars):
    reported = counts(5000, 300, iterations=FALLEN_BACK)
    assert cost("opus-4-8", reported, handover_categories=(category,)) == dollars


def test_a_model_that_declined_after_some_output_is_billed():
    attempts = [counts(5000, 10, model="claude-fable-5-2"), *FALLEN_BACK]
    assert cost("opus-4-8", counts(5000, 300, iterations=attempts), handover_categories=("cyber",)) == "0.1129"


@pytest.mark.parametrize(("category", "dollars"), [("frontier_llm", "0.003"), ("general_harms", "0"), (None, "0")])
def test_a_refusal_before_output_keeps_its_tokens(category, dollars):
    found = charge("sonnet-4-6", counts(1000, 0), refused_before_output=True, refusal_category=category)
    assert (usd(found.cost), found.quantities[0]) == (dollars, 1000)


def test_compaction_runs_on_the_requested_model():
    found = charge("opus-4-8", counts(600, 100, iterations=COMPACTED), requested="claude-fable-5-2")
    assert [line.model for line in found.lines] == ["claude-fable-5-2"] * 2 + ["claude-opus-4-8"] * 2
    assert found.quantities == [60600, 0, 0, 0, 600, 0]


@pytest.mark.parametrize(
    ("model", "reported", "day", "before", "after"),
    [
        ("sonnet-5-5", counts(0, 0, 10**6), date(2026, 10, 7), "0.2", "0.1"),
        ("sonnet-4-5", counts(10**6, 10**6), date(2026, 4, 30), "28.5", "18"),
        ("opus-4-7", counts(1000, 0, speed="fast"), date(2026, 7, 24), "0.03", None),
    ],
)
def test_rates_are_dated(model, reported, day, before, after):
    assert (cost(model, reported, day.replace(day=day.day - 1)), cost(model, reported, day)) == (before, after)


def test_savings_are_reads_less_the_premium_on_writes():
    assert usd(charge("sonnet-4-6", counts(0, 0, 10**6, 10**6)).saved) == "1.95"


@pytest.mark.parametrize(
    ("spelt", "name"),
    [
        ("claude-haiku-4-5", "claude-haiku-4-5-20251001"),
        ("claude-3-5-sonnet-latest", "claude-3-5-sonnet-20241022"),
        ("claude-opus-4-0", "claude-opus-4-20250514"),
        ("claude-sonnet-4-6-20251001", "claude-sonnet-4-6"),
        ("claude-opus-5", "claude-opus-5"),
        ("anthropic/claude-sonnet-4.6", "claude-sonnet-4-6"),
        ("anthropic/claude-4.6-sonnet-20260217", "claude-sonnet-4-6"),
        ("anthropic/claude-3.7-sonnet:thinking", "claude-3-7-sonnet-20250219"),
        ("us.anthropic.claude-sonnet-4-5-20250929-v1:0", "claude-sonnet-4-5-20250929"),
        ("global.anthropic.claude-opus-4-6-v1", "claude-opus-4-6"),
        ("anthropic.claude-sonnet-4-6", "claude-sonnet-4-6"),
        ("claude-haiku-4-5@20251001", "claude-haiku-4-5-20251001"),
        *(
            (unknown, None)
            for unknown in ("claude-opus-5-7", "claude-opus-4-9", "claude-sonnet-4-6-fast", "claude", "")
        ),
        ("claude-sonnet-4-6-12345678", None),
    ],
)
def test_models_match_whole(spelt, name):
    assert TABLE.name_of(spelt) == name


def test_a_file_adds_models_and_negotiated_rates(tmp_path):
    table = table_with(
        tmp_path,
        """
        [aliases]
        claude-newest = "claude-new-1"
        [[price]]
        models = ["claude-new-1"]
        input = 1
        output = 2.5
        [[price]]
        models = ["*"]
        from = 2027-01-01
        factor = 0.9
        [[price]]
        models = "Claude-Haiku-4-5"
        Priority = "1.5"
        """,
    )
    assert cost("newest", counts(10**6, 10**6, service_tier="batch"), table=table) == "1.575"
    assert cost("new-1", counts(1, 1, 5), table=table) is None
    assert cost("sonnet-4-6", counts(10**6, 0), date(2026, 12, 31), table) == "3"
    assert cost("haiku-4-5", counts(10**6, 0, service_tier="priority"), table=table) == "1.35"
    assert charge("new-1", counts(1, 0), table=table).lines[0].basis == "mine.toml, factor x0.9"


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('\n[[price]]\nmodels = ["a"]\ninput = 1\noutptu = 2', "line 2: unknown field `outptu`; did you mean `output`"),
        ('[[price]]\nmodels = ["a"]\ninput = 1', "line 1: a is not in the table"),
        ('[[price]]\nmodels = ["claude-sonnet-4.6"]\ninput = 6\noutput = 30', "a spelling of claude-sonnet-4-6;"),
        ('[[price]]\nmodels = ["anthropic/claude-sonnet-4.6"]\nfactor = 2', "a spelling of claude-sonnet-4-6;"),
        ('[[price]]\nmodels = ["a"]\ninput = -1', "`input` must be from 0"),
        ('[[price]]\nmodels = ["a"]\ninput = nan', "`input` must be from 0"),
        ('[[price]]\nmodels = ["a"]\ninput = "3,75"', "`input` must be a plain number"),
        ('[[price]]\nmodels = ["a"]\ninput = 3e-7', "dollars for a million tokens"),
        ('[[price]]\nmodels = ["claude-*"]\nfactor = 1', "whole ids"),
        ('[[price]]\nmodels = ["*"]\nfactor = 1\nfrom = "1/2/2027"', "$.from"),
        ("[[price]]\ninput = 1", "models"),
        ("[[price]]\ninput = = 1", "line 2"),
        ("[[prices]]\ninput = 1", "unknown field `prices`"),
        ('[aliases]\na = "b"', "a points to b"),
    ],
)
def test_a_mistake_in_a_file_is_placed(tmp_path, text, said):
    with pytest.raises(MeterError, match=r"mine\.toml") as raised:
        table_with(tmp_path, text)
    assert said in str(raised.value)


def test_a_hold_covers_the_dearest_reading_of_a_request():
    worst = charge("opus-5-5", counts(0, 100, None, 5000, 5000, speed="fast", inference_geo="us"))
    assert worst.cost < most_it_can_cost(TABLE, Ask("claude-opus-5-5", max_tokens=100, fast=True, size=5000), DAY)
    assert most_it_can_cost(TABLE, Ask("claude-new-1"), DAY) is None


@pytest.mark.parametrize(
    ("dollars", "shown"),
    [
        ("0", "$0.00"),
        ("1234.567", "$1,234.57"),
        ("0.5", "$0.50"),
        ("0.00028771875", "$0.0002877"),
        ("-0.012", "-$0.012"),
    ],
)
def test_amounts_for_the_eye(dollars, shown):
    assert readable(dollars) == shown


KNOWN_DIFFERENCES = {"claude-mythos-5": "not listed", "claude-mythos-5-1": "not listed"}


def test_the_table_agrees_with_genai_prices():
    differences, moment = {}, datetime(2027, 1, 4, tzinfo=UTC)
    for model in TABLE.models:
        for kind, usage in {
            "input": {"input_tokens": 1000},
            "output": {"output_tokens": 1000},
            "cache_read": {"input_tokens": 1000, "cache_read_tokens": 1000},
            "cache_write_5m": {"input_tokens": 1000, "cache_write_tokens": 1000},
        }.items():
            try:
                found = genai_prices.calc_price(
                    genai_prices.Usage(**usage), model, provider_id="anthropic", genai_request_timestamp=moment
                )
            except LookupError:
                differences[model] = "not listed"
                break
            if (theirs := found.total_price * 1000) != TABLE.terms(model, DAY).values[kind]:
                differences[model, kind] = Decimal(theirs)
    assert differences == KNOWN_DIFFERENCES


def test_a_model_that_is_added_gets_the_us_surcharge(tmp_path):
    (own := tmp_path / "own.toml").write_text('[[price]]\nmodels = ["claude-new-1"]\ninput = 10\noutput = 50\n')
    assert cost("new-1", counts(1000, 0, inference_geo="us"), table=PriceTable(own)) == "0.011"
