"""Invented calls for the ledger's benchmark."""

import itertools
import random
import uuid

from meter.ledger.call import Call
from meter.wire.usage import Usage

KEYS = [f"{random.Random(number).getrandbits(64):016x}" for number in range(200)]
MODELS = (
    "claude-sonnet-4-5-20250929",
    "claude-haiku-4-5-20251001",
    "claude-opus-4-5-20251101",
    "claude-sonnet-4-6",
    "claude-opus-4-6",
)


def customer_of(key_number):
    """Twenty customers share half of the keys."""
    return f"customer-{key_number % 20:02d}" if key_number < 100 else ""


def calls(since, until, count, seed=0):
    """Evenly spread. Every key uses every model all the time, which is the hardest case for rollups."""
    dice = random.Random(since + seed)
    for number in range(count):
        yield _call(dice, since + (until - since) * number // count)


def in_batches(items, size):
    items = iter(items)
    while batch := list(itertools.islice(items, size)):
        yield batch


def _call(dice, started_at):
    key, model = dice.randrange(len(KEYS)), dice.choice(MODELS)
    id = str(uuid.UUID(f"{started_at // 1000:012x}7{dice.getrandbits(12):03x}8{dice.getrandbits(60):015x}"))
    call = Call(id, started_at, "/v1/messages", KEYS[key], "sk-ant-api03-...wxyz", customer_of(key))
    call.requested_model, call.max_tokens, call.generates, call.stream = model, 4096, True, dice.random() < 0.8
    call.request_id, call.duration_ms = f"req_011C{id[:13]}{id[-7:]}", dice.randrange(800, 30_000)
    if dice.random() < 0.3:
        call.tags = {"feature": f"feature-{dice.randrange(8)}", "env": "production"}
    fate = dice.random()
    if fate < 0.02:
        call.status, call.outcome, call.error_type, call.free = 529, "error", "overloaded_error", True
    elif fate < 0.0201:
        call.outcome = "interrupted"
    else:
        call.status, call.model, call.message_id = 200, model, f"msg_01{dice.getrandbits(88):022x}"
        call.outcome, call.stop_reason, call.usage = "complete", "end_turn", _usage(dice)
        if call.stream:
            call.ttft_ms = call.first_text_ms = int(dice.lognormvariate(6.5, 0.5))
        if fate < 0.03:
            call.outcome, call.stop_reason, call.usage.estimated_output = "disconnected", None, dice.randrange(1, 500)
    return call


def _usage(dice):
    read = dice.randrange(1024, 100_000) if dice.random() < 0.6 else 0
    written = dice.randrange(1024, 8_000) if dice.random() < 0.2 else 0
    return Usage(
        {
            "input_tokens": dice.randrange(3, 4_000),
            "cache_creation_input_tokens": written,
            "cache_read_input_tokens": read,
            "cache_creation": {"ephemeral_5m_input_tokens": written, "ephemeral_1h_input_tokens": 0},
            "output_tokens": dice.randrange(1, 1_500),
            "service_tier": "standard",
        }
    )
