"""Pricing one call, line by line."""

from datetime import date
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

from msgspec import Struct

from meter.pricing.money import PICO_PER_MICRO, PICO_PER_USD
from meter.pricing.table import PriceTable, Terms
from meter.wire.request import Ask
from meter.wire.usage import Attempt, Tokens, Usage, Work, work_of

KINDS = (*Tokens._fields, "web_search")

LONGEST_PROMPT = 1_000_000
LONGEST_ANSWER = 128_000
HIDDEN_PROMPT_TOKENS = 1_000
"""What the API may add to a prompt, such as its instructions for using tools."""


class Line(Struct, array_like=True, gc=False):
    model: str
    kind: str
    quantity: int
    rate: int | None
    """Pico-dollars for one token or search; None where the table has no rate."""
    basis: str
    """Which dated price and which factors made the rate, or what is missing."""


class Charge(Struct, gc=False):
    lines: list[Line]
    quantities: list[int]
    """Sums over the lines, in the order of `KINDS`."""
    cost: int | None
    saved: int
    """What caching saved against plain input rates; negative where writes were not read enough."""


class _Rate(NamedTuple):
    pico: int | None
    basis: str


def price(table: PriceTable, usage: Usage, model: str | None, requested_model: str | None, day: date) -> Charge | None:
    """None where the usage cannot be read."""
    if (work := work_of(usage, model, requested_model)) is None:
        return None
    lines, quantities = [], [0] * len(KINDS)
    cost = saved = 0
    priced = True
    for attempt in work.attempts:
        terms = table.terms(attempt.model, day)
        name = terms.model if terms else attempt.model or ""
        rates = _attempt_rates(table, terms, attempt, work)
        for index, quantity in enumerate(attempt.tokens):
            if quantity:
                rate, basis = rates[index]
                lines.append(Line(name, KINDS[index], quantity, rate, basis))
                quantities[index] += quantity
                if rate is None:
                    priced = False
                    continue
                cost += quantity * rate
                if KINDS[index].startswith("cache"):
                    saved += quantity * ((rates[0].pico or 0) - rate)
    if work.web_searches:
        line = _search_line(table, model or requested_model, work.web_searches, day)
        lines.append(line)
        quantities[-1] = line.quantity
        cost += line.quantity * (line.rate or 0)
        priced &= line.rate is not None
    return Charge(lines, quantities, cost, saved) if priced else Charge(lines, quantities, None, 0)


def most_it_can_cost(table: PriceTable, ask: Ask, day: date, batch: bool = False) -> int | None:
    """A generous bound from the request alone: a token for each byte, at the dearest rates that could apply."""
    if (terms := table.terms(ask.model, day)) is None:
        return None
    prompt = min(ask.size + HIDDEN_PROMPT_TOKENS, LONGEST_PROMPT)
    speed = "fast" if ask.fast and "fast" in terms.values else None
    *inputs, output = _rates(terms, "batch" if batch else None, True, speed, _is_long(terms, prompt), "message")
    answer = min(LONGEST_ANSWER if ask.max_tokens is None else ask.max_tokens, LONGEST_PROMPT) * min(ask.answers, 128)
    return prompt * max(rate.pico or 0 for rate in inputs) + answer * (output.pico or 0)


def _attempt_rates(table: PriceTable, terms: Terms | None, attempt: Attempt, work: Work) -> tuple[_Rate, ...]:
    if attempt.refused_before_output and attempt.refusal_category not in table.billed_refusals:
        return _same(0, f"refused before output ({attempt.refusal_category or 'no category'}): not billed")
    if terms is None:
        return _same(None, "the price table has no rates for this model on this day")
    speed = work.speed
    if attempt.role == "advisor_message" or (attempt.role == "declined" and speed not in terms.values):
        # The reply's speed is that of the model that answered.
        speed = None
    long = _is_long(terms, sum(attempt.tokens) - attempt.tokens.output)
    return _rates(terms, work.service_tier, work.inference_geo == "us", speed, long, attempt.role)


def _is_long(terms: Terms, prompt: int) -> bool:
    return prompt > terms.values.get("long_prompt_over", prompt)


def _same(pico: int | None, basis: str) -> tuple[_Rate, ...]:
    return (_Rate(pico, basis),) * len(Tokens._fields)


@lru_cache(4096)
def _rates(terms: Terms, tier: str | None, us: bool, speed: str | None, long: bool, role: str) -> tuple[_Rate, ...]:
    factors = ["factor", *["us"] * us]
    for mode, known in ((tier, ("batch", "priority")), (speed, ("fast",))):
        if mode and mode != "standard":
            if mode not in known or mode not in terms.values:
                return _same(None, f"the price table has no `{mode}` factor for this model on this day")
            factors.append(mode)
    rates = []
    for kind in Tokens._fields:
        surcharge = ["long_prompt_output" if kind == "output" else "long_prompt_input"] * long
        rate = _rate(terms, kind, PICO_PER_MICRO, factors + surcharge)
        rates.append(rate if role == "message" else _Rate(rate.pico, f"{role.removesuffix('_message')}: {rate.basis}"))
    return tuple(rates)


def _rate(terms: Terms, kind: str, unit: int, factors: list[str]) -> _Rate:
    if kind not in terms.values:
        return _Rate(None, f"the price table has no `{kind}` rate for this model")
    pico, basis = Fraction(terms.values[kind]) * unit, terms.sources[kind]
    for factor in factors:
        if factor in terms.values:
            pico *= Fraction(terms.values[factor])
            basis += f", {factor.replace('_', ' ')} x{terms.values[factor]}"
    return _Rate(round(pico), basis)


def _search_line(table: PriceTable, model: str | None, searches: int, day: date) -> Line:
    if (terms := table.terms(model, day)) is None:
        return Line(model or "", "web_search", searches, None, "the price table lacks this model")
    return Line(terms.model, "web_search", searches, *_rate(terms, "web_search", PICO_PER_USD, ["factor"]))
