"""A call as the tap knows it, and what it comes to once it is priced."""

from typing import Literal, get_args

from msgspec import Struct

from meter.ledger.times import day_of
from meter.pricing.charge import KINDS, Charge, price
from meter.pricing.table import PriceTable
from meter.wire.usage import Usage

Outcome = Literal["complete", "error", "disconnected", "truncated", "interrupted", "rejected"]
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)
Basis = Literal["reported", "estimated", "unknown"]
BatchStep = Literal["created", "fetched", "collected", "deleted", "result"]

_NO_CHARGE = Charge([], [0] * len(KINDS), 0, 0)


class Call(Struct, omit_defaults=True, gc=False):
    """One journal record. Each is the whole call so far, so the latest is all that a reader needs."""

    id: str
    started_at: int
    """Microseconds since 1970, like every time in the journal and the ledger."""
    endpoint: str
    key: str = ""
    key_hint: str | None = None
    customer: str = ""
    tags: dict[str, str] | None = None
    requested_model: str | None = None
    max_tokens: int | None = None
    stream: bool = False
    generates: bool = False
    """Whether it asks a model for an answer, unlike token counts, files and the like."""
    free: bool = False
    """Known to cost nothing, unless it has usage."""
    held: bool = False
    """A budget may hold money under its id."""
    status: int | None = None
    request_id: str | None = None
    message_id: str | None = None
    model: str | None = None
    usage: Usage | None = None
    unreadable: bool = False
    stop_reason: str | None = None
    error_type: str | None = None
    outcome: Outcome | None = None
    """None while the call is open."""
    ttft_ms: int | None = None
    first_text_ms: int | None = None
    duration_ms: int | None = None
    container_id: str | None = None
    batch_id: str | None = None
    batch_step: BatchStep | None = None
    traceparent: str | None = None
    tracestate: str | None = None
    rate_limits: dict[str, int] | None = None
    """The reply's `anthropic-ratelimit-*` counts, as in {"input-tokens-remaining": 5}."""


def settle(call: Call, prices: PriceTable) -> tuple[Charge | None, Basis]:
    """A closed call's charge; None when it may have cost money that meter could not read."""
    if call.usage is None:
        return (_NO_CHARGE, "reported") if call.free else (None, "unknown")
    charge = price(prices, call.usage, call.model, call.requested_model, day_of(call.started_at))
    return charge, "unknown" if charge is None else "estimated" if call.usage.is_estimated else "reported"
