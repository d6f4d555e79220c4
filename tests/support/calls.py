"""Closed calls, for tests that fill a ledger without a tap."""

from datetime import datetime

import uuid_utils

from meter.ledger.booking import book
from meter.ledger.call import Call
from meter.ledger.times import now, to_micros
from meter.wire.usage import Usage
from tests.support.upstream import MODEL


def at(moment):
    """From ISO 8601; UTC unless it has an offset."""
    return to_micros(datetime.fromisoformat(moment if "+" in moment else f"{moment}{'T00' * ('T' not in moment)}Z"))


def closed_call(when=None, model=MODEL, reported=None, **fields):
    """By default 1,000 tokens in and 500 out, which cost $0.0105."""
    usual = {
        "key": "a" * 16,
        "model": model,
        "requested_model": model,
        "status": 200,
        "outcome": "complete",
        "generates": True,
        "duration_ms": 1000,
        "usage": Usage({"input_tokens": 1000, "output_tokens": 500, **(reported or {})}),
    }
    started_at = at(when) if isinstance(when, str) else when or now()
    return Call(str(uuid_utils.uuid7()), started_at, "/v1/messages", **{**usual, **fields})


def put(books, *calls):
    return book(books.ledger, books.prices, list(calls))
