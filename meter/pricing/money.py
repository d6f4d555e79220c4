"""Money is a whole number of pico-dollars, which holds every listed rate exactly."""

from decimal import ROUND_HALF_EVEN, Decimal
from fractions import Fraction

PICO_PER_USD = 10**12
PICO_PER_MICRO = 10**6
TYPED_DOLLARS = r"\$?(?P<usd>\d{1,12}(?:\.\d{0,12})?|\.\d{1,12})"
"""A pattern for an amount as people type it."""


def usd(pico: int) -> str:
    """The exact amount as a plain decimal, with no trailing zeros."""
    dollars, rest = divmod(abs(pico), PICO_PER_USD)
    return f"{'-' * (pico < 0)}{dollars}.{rest:012d}".rstrip("0").rstrip(".")


def from_usd(dollars: Decimal) -> int:
    return round(Fraction(dollars) * PICO_PER_USD)


def rate_usd(kind: str, rate: int) -> str:
    """A rate as price lists give it: dollars for a million tokens, or for one search."""
    return usd(rate if kind == "web_search" else rate * 10**6)


def with_markup(pico: int, percent: Decimal) -> int:
    return round(pico * (1 + Fraction(percent) / 100)) if percent else pico


def in_full(dollars: str) -> str:
    """Every digit of an amount, and at least the cents."""
    whole, _, fraction = dollars.removeprefix("-").partition(".")
    return f"{'-' * dollars.startswith('-')}${int(whole):,}.{fraction:0<2}"


def readable(dollars: str | None) -> str:
    """An exact amount for the eye: cents from a dollar up, and four significant digits below."""
    if dollars is None:
        return "unknown"
    amount = Decimal(dollars)
    size = abs(amount)
    places = 2 if size >= 1 or not size else 3 - size.adjusted()
    whole, _, fraction = f"{size.quantize(Decimal(1).scaleb(-places), ROUND_HALF_EVEN):,f}".partition(".")
    return f"{'-' * (amount < 0)}${whole}.{fraction.rstrip('0'):0<2}"
