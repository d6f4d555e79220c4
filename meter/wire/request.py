"""The little that meter reads from a request: its model and its limits."""

import re
from typing import Any

import msgspec
from msgspec import Raw, Struct

from meter.wire.reader import UNREADABLE
from meter.wire.usage import MAX_COUNT, storable

# An inline image counts about 1,600 tokens, whatever its size in base64.
_INLINE_DATA = re.compile(rb";base64,[A-Za-z0-9+/=\\]{1000,}")
_BYTES_PER_IMAGE = 6400
MAX_FALLBACKS = 64


class Ask(Struct, gc=False):
    model: str | None = None
    stream: bool = False
    max_tokens: int | None = None
    answers: int = 1
    fast: bool = False
    size: int = 0
    fallbacks: tuple[Ask, ...] = ()
    """The attempts that may follow a refusal, each of which can be billed."""


class _Body(Struct, gc=False):
    model: Any = None
    stream: Any = None
    max_tokens: Any = None
    max_completion_tokens: Any = None
    n: Any = None
    speed: Any = None
    fallbacks: Any = None


class _BatchEntry(Struct, gc=False):
    params: Raw


class _Batch(Struct, gc=False):
    requests: list[_BatchEntry]


_decode_body = msgspec.json.Decoder(_Body).decode
_decode_batch = msgspec.json.Decoder(_Batch).decode


def read_ask(body: bytes | Raw) -> Ask:
    """Judging a request is the upstream's job, so one that cannot be read just has no model."""
    try:
        fields = _decode_body(body)
    except UNREADABLE:
        return Ask(size=len(body))
    limit, answers = _count(fields.max_tokens), _count(fields.n) or 1
    if fields.max_completion_tokens is not None:
        limit = max(limit or 0, _count(fields.max_completion_tokens) or 0) or None
    ask = Ask(storable(fields.model), fields.stream is True, limit, answers, fields.speed == "fast", len(body))
    if fields.fallbacks:
        # "default" leaves the choice to the API, so the same model stands in for it.
        entries = fields.fallbacks[:MAX_FALLBACKS] if isinstance(fields.fallbacks, list) else [{}]
        ask.fallbacks = tuple(_fallback(ask, entry) for entry in entries if isinstance(entry, dict))
    return ask


def batch_entries(body: bytes) -> list[Raw]:
    """The request inside each entry of a batch. Raises one of `UNREADABLE`."""
    return [entry.params for entry in _decode_batch(body).requests]


def prompt_bytes(body: bytes) -> int:
    """The size of a chat request as text, for estimating its input."""
    images = [match.end() - match.start() for match in _INLINE_DATA.finditer(body)]
    return len(body) - sum(images) + _BYTES_PER_IMAGE * len(images)


def _fallback(first: Ask, entry: dict[str, Any]) -> Ask:
    model, limit = storable(entry.get("model")), _count(entry.get("max_tokens"))
    fast = first.fast or entry.get("speed") == "fast"
    return Ask(model or first.model, first.stream, limit or first.max_tokens, first.answers, fast, first.size)


def _count(value: object) -> int | None:
    return int(min(value, MAX_COUNT)) if isinstance(value, int | float) and value >= 0 else None
