"""What a method and a path mean for metering."""

import posixpath
import re
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache
from urllib.parse import unquote

from meter.wire.usage import storable

MB = 2**20


class Kind(Enum):
    MESSAGES = auto()
    CHAT = auto()
    COUNT_TOKENS = auto()
    NEW_BATCH = auto()
    BATCH = auto()
    """One batch or a list of them, which may name a `results_url`."""
    BATCH_RESULTS = auto()
    BATCH_DELETION = auto()
    FREE = auto()
    OTHER = auto()
    """It may cost money that meter cannot read."""


@dataclass(frozen=True, slots=True)
class Route:
    kind: Kind
    endpoint: str
    body_limit: int
    batch_id: str | None
    generates: bool
    names_a_model: bool
    open_to_tenants: bool


_BATCHES = re.compile(r"/messages/batches(?:/([\w-]{1,200})(/cancel|/results)?)?$", re.IGNORECASE | re.ASCII)
_FREE_TO_WRITE = re.compile(r"/v1/(?:files|skills|organizations)(?:/|$)")
# Spelt exactly, so that meter and the upstream cannot read a path differently.
_TENANT_CALLS = re.compile(
    r"POST /v1/(?:messages(?:/count_tokens|/batches(?:/[\w-]{1,200}/cancel)?)?|chat/completions)"
    r"|GET /v1/(?:models(?:/\w[\w.:@-]*)?|messages/batches/[\w-]{1,200}(?:/results)?)"
    r"|DELETE /v1/messages/batches/[\w-]{1,200}",
    re.ASCII,
)
_POSTS = (("/messages", Kind.MESSAGES), ("/chat/completions", Kind.CHAT), ("/count_tokens", Kind.COUNT_TOKENS))


@lru_cache(256)
def route_for(method: str, raw_path: str) -> Route:
    """Any spelling that an upstream might accept is metered, under any prefix."""
    path = posixpath.normpath(unquote(raw_path))
    batch = _BATCHES.search(path)
    kind = _batch_kind(method, batch) if batch else _kind(method, path.lower())
    generates = kind in (Kind.MESSAGES, Kind.CHAT)
    names_a_model = generates or kind is Kind.COUNT_TOKENS
    limit = 32 * MB if names_a_model else 256 * MB if kind is Kind.NEW_BATCH else 500 * MB
    for_tenants = bool(_TENANT_CALLS.fullmatch(f"{method} {raw_path}"))
    return Route(
        kind, storable(raw_path) or "", limit, batch[1] if batch else None, generates, names_a_model, for_tenants
    )


def _batch_kind(method: str, batch: re.Match[str]) -> Kind:
    if method == "POST" and not batch[1]:
        return Kind.NEW_BATCH
    if (batch[2] or "").lower() == "/results":
        return Kind.BATCH_RESULTS if method == "GET" else Kind.FREE
    if method == "DELETE" and batch[1] and not batch[2]:
        return Kind.BATCH_DELETION
    return Kind.BATCH if method in ("GET", "POST") else Kind.FREE


def _kind(method: str, path: str) -> Kind:
    for ending, kind in _POSTS if method == "POST" else ():
        if path.endswith(ending):
            return kind
    return Kind.FREE if method in ("GET", "HEAD", "OPTIONS", "DELETE") or _FREE_TO_WRITE.search(path) else Kind.OTHER
