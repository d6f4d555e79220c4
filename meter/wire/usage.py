"""What a reply says it used, and the rules that turn that into billable attempts."""

import itertools
import math
import re
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, Struct

MAX_COUNT = 10**12
MAX_USAGE_BYTES = 2**18
MAX_NAME_LENGTH = 256
TOKENS_PER_TOOL_CALL = 45

_Count = Annotated[int, Meta(ge=0, le=MAX_COUNT)]
_NEWER_TOKENIZER = re.compile(r"opus-4[-.][7-9]|4[-.][7-9]-opus|(?:claude|opus|sonnet|haiku|fable|mythos)-[5-9](?!\d)")


class Usage(Struct, omit_defaults=True, gc=False):
    """All that pricing needs from a reply. The ledger keeps it, so that a call can be priced again."""

    reported: dict[str, Any] | None = None
    estimated_input: int | None = None
    estimated_output: int | None = None
    refused_before_output: bool = False
    refusal_category: str | None = None
    handover_categories: tuple[str | None, ...] = ()
    """Why each model that handed over to a fallback declined, in order."""
    batch: bool = False
    chat: bool = False
    """Whether the reply was in the OpenAI dialect. Relays send the counts of both, and only one set is kept up."""

    @property
    def is_estimated(self) -> bool:
        return self.estimated_output is not None


class Tokens(NamedTuple):
    """Counts that do not overlap."""

    input: int
    cache_read: int
    cache_write_5m: int
    cache_write_1h: int
    output: int


class Attempt(Struct, gc=False):
    """One model's work on one prompt."""

    model: str | None
    tokens: Tokens
    role: str = "message"
    refused_before_output: bool = False
    refusal_category: str | None = None


class Work(Struct, gc=False):
    attempts: list[Attempt]
    web_searches: int
    service_tier: str | None
    inference_geo: str | None
    speed: str | None


class _CacheSplit(Struct, gc=False):
    ephemeral_5m_input_tokens: _Count | None = None
    ephemeral_1h_input_tokens: _Count | None = None


class _PromptDetails(Struct, gc=False):
    cached_tokens: _Count | None = None
    cache_write_tokens: _Count | None = None
    cache_creation_token_details: _CacheSplit | None = None


class _ServerTools(Struct, gc=False):
    web_search_requests: _Count | None = None


class _Counts(Struct, gc=False):
    type: str = "message"
    model: str | None = None
    input_tokens: _Count | None = None
    output_tokens: _Count | None = None
    cache_read_input_tokens: _Count | None = None
    cache_creation_input_tokens: _Count | None = None
    cache_creation: _CacheSplit | None = None
    prompt_tokens: _Count | None = None
    completion_tokens: _Count | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _Reported(_Counts):
    iterations: list[_Counts] | None = None
    server_tool_use: _ServerTools | None = None
    service_tier: str | None = None
    inference_geo: str | None = None
    speed: str | None = None


def storable(name: object) -> str | None:
    """A name from the wire, cut to a size and an alphabet that every database takes."""
    if not isinstance(name, str):
        return None
    name = name[:MAX_NAME_LENGTH]
    return name if name.isprintable() else "".join(char if char.isprintable() else "\ufffd" for char in name)


def estimate_tokens(model: str | None, content_bytes: int, tool_calls: int = 0) -> int:
    bytes_per_token = 2.9 if model and _NEWER_TOKENIZER.search(model) else 4.0
    return math.ceil(content_bytes / bytes_per_token) + TOKENS_PER_TOOL_CALL * tool_calls


def work_of(usage: Usage, model: str | None, requested_model: str | None) -> Work | None:
    """The attempts behind a reply, or None where its usage is missing or makes no sense."""
    try:
        reported = msgspec.convert(usage.reported or {}, _Reported)
        attempts = _attempts(usage, reported, model or requested_model, requested_model or model)
    except ValueError:
        return None
    if usage.refused_before_output:
        attempts[-1].refused_before_output = True
        attempts[-1].refusal_category = usage.refusal_category
    searches = reported.server_tool_use.web_search_requests if reported.server_tool_use else 0
    tier = "batch" if usage.batch else storable(reported.service_tier)
    return Work(attempts, searches or 0, tier, reported.inference_geo, storable(reported.speed))


def _attempts(usage: Usage, reported: _Reported, model: str | None, requested_model: str | None) -> list[Attempt]:
    if not reported.iterations:
        return [Attempt(model, _tokens(reported, usage))]
    attempts = [
        Attempt(
            storable(entry.model) or (requested_model if entry.type == "compaction" else model),
            _tokens(entry, Usage()),
            storable(entry.type) or "message",
        )
        for entry in reported.iterations
    ]
    if sum(sum(attempt.tokens) for attempt in attempts) > MAX_COUNT:
        raise ValueError("too many tokens")
    _mark_declined(attempts, usage.handover_categories)
    if usage.estimated_output is not None and (later := usage.estimated_output - (reported.output_tokens or 0)) > 0:
        attempts.append(Attempt(model, Tokens(0, 0, 0, 0, later)))
    return attempts


def _mark_declined(attempts: list[Attempt], categories: tuple[str | None, ...]) -> None:
    """Pair each model that gave way to the final fallback with the reason for its handover."""
    turns = [attempt for attempt in attempts if attempt.role in ("message", "fallback_message")]
    if not any(turn.role == "fallback_message" for turn in turns):
        return
    *declined, _ = (list(run) for _, run in itertools.groupby(turns, key=lambda turn: turn.model))
    for run, category in zip(declined, itertools.chain(categories, itertools.repeat(None)), strict=False):
        silent = not any(turn.tokens.output for turn in run)
        for turn in run:
            turn.role, turn.refused_before_output, turn.refusal_category = "declined", silent, category


def _tokens(counts: _Counts, usage: Usage) -> Tokens:
    uncached, output = counts.input_tokens, counts.output_tokens
    read, written, for_hour = counts.cache_read_input_tokens or 0, counts.cache_creation_input_tokens, 0
    details = counts.prompt_tokens_details
    if split := counts.cache_creation or (details and details.cache_creation_token_details):
        # A stream gives the split only at its start; what is written later is of the 5-minute kind.
        for_hour = split.ephemeral_1h_input_tokens or 0
        if written is None:
            written = for_hour + (split.ephemeral_5m_input_tokens or 0)
    written = written or 0
    if counts.prompt_tokens is not None and (usage.chat or uncached is None):
        if details:
            read, written = details.cached_tokens or read, details.cache_write_tokens or written
        # The OpenAI dialect counts cached tokens inside the prompt. Where they do not fit, a relay has left some out.
        inside = next(cached for cached in (read + written, read, 0) if cached <= counts.prompt_tokens)
        uncached, output = counts.prompt_tokens - inside, counts.completion_tokens
    if uncached is None:
        uncached = usage.estimated_input
    if usage.estimated_output is not None:
        output = usage.estimated_output
    if uncached is None or output is None:
        raise ValueError("a count is missing")
    for_hour = min(for_hour, written)
    return Tokens(uncached, read, written - for_hour, for_hour, output)
