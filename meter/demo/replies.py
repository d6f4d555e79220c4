"""What the simulated API says: a prompt's token counts, a made-up answer, and that answer as events."""

import hashlib
import json
from collections.abc import Iterator
from random import Random
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from meter.wire.usage import estimate_tokens

Json = dict[str, Any]

ID_MARK = "sim"
"""Follows `msg_` in every id, where the API has a number, so that a simulated call is known for one."""
SHORTEST_CACHED_PROMPT = 1024
PIECE_CHARACTERS = 40
_FILLER = "This reply is simulated, and no model wrote it. Its words are here only to be counted. "


class Turn(Struct):
    role: str
    content: str | list[Json]


class Prompt(Struct):
    model: str
    messages: Annotated[list[Turn], Meta(min_length=1)]
    system: str | list[Json] = []
    tools: list[Json] = []
    thinking: Json = {}
    cache_control: Json | None = None

    def blocks(self) -> list[Json]:
        """In the order in which they are cached."""
        found = list(self.tools)
        for content in (self.system, *(turn.content for turn in self.messages)):
            found += [{"type": "text", "text": content}] if isinstance(content, str) else content
        if self.cache_control and found:
            found[-1] = found[-1] | {"cache_control": self.cache_control}
        return found

    def prefixes(self) -> Iterator[tuple[bytes, int, object]]:
        """After each block: a digest of the prompt so far, its tokens, and the block's `cache_control`."""
        digest, tokens = hashlib.sha256(self.model.encode()), 0
        for block in self.blocks():
            content = msgspec.json.encode({name: value for name, value in block.items() if name != "cache_control"})
            digest.update(content)
            tokens += estimate_tokens(self.model, len(content))
            yield digest.digest(), tokens, block.get("cache_control")

    def tokens(self) -> int:
        return max((tokens for _, tokens, _ in self.prefixes()), default=0)


class Question(Prompt, kw_only=True):
    max_tokens: Annotated[int, Meta(ge=1, le=128_000)]
    stream: bool = False


class PromptCache:
    def __init__(self) -> None:
        self._expiry: dict[bytes, float] = {}

    def count(self, prompt: Prompt, moment: float) -> Json:
        """The input side of a usage object. What is marked for caching is remembered."""
        self._expiry = {digest: expiry for digest, expiry in self._expiry.items() if expiry > moment}
        read = through_1h = through_mark = total = known = 0
        for digest, total, control in prompt.prefixes():
            known = total if digest in self._expiry else known
            if isinstance(control, dict) and total >= SHORTEST_CACHED_PROMPT:
                for_hour = control.get("ttl") == "1h"
                read, through_mark, through_1h = known, total, total if for_hour else through_1h
                self._expiry[digest] = moment + (3600 if for_hour else 300)
        written, for_1h = through_mark - read, max(0, through_1h - read)
        return input_usage(total - through_mark, read, written - for_1h, for_1h)


def input_usage(uncached: int, read: int, written_5m: int, written_1h: int) -> Json:
    return {
        "input_tokens": uncached,
        "cache_creation_input_tokens": written_5m + written_1h,
        "cache_read_input_tokens": read,
        "cache_creation": {"ephemeral_5m_input_tokens": written_5m, "ephemeral_1h_input_tokens": written_1h},
        "service_tier": "standard",
    }


def new_id(kind: str, random: Random) -> str:
    return f"{kind}_{ID_MARK}{random.getrandbits(84):021x}"


def compose(question: Question, usage: Json, wanted_tokens: int, random: Random) -> Json:
    """A whole message. It thinks if asked to, and calls the first tool unless it has just had a result."""
    tokens = min(wanted_tokens, question.max_tokens)
    thinks = question.thinking.get("type", "disabled") != "disabled"
    text = filler(question.model, tokens // 2 if thinks else tokens)
    content: list[Json] = []
    if thinks:
        content.append({"type": "thinking", "thinking": text, "signature": random.randbytes(48).hex()})
    content.append({"type": "text", "text": text})
    stop_reason = "end_turn" if tokens == wanted_tokens else "max_tokens"
    if stop_reason == "end_turn" and question.tools and question.blocks()[-1].get("type") != "tool_result":
        call = {
            "id": new_id("toolu", random),
            "name": question.tools[0].get("name"),
            "input": {"query": "an invented query that takes two deltas to send"},
        }
        content.append({"type": "tool_use", **call})
        stop_reason = "tool_use"
    return {
        "id": new_id("msg", random),
        "type": "message",
        "role": "assistant",
        "model": question.model,
        "content": content,
        "stop_reason": stop_reason,
        "stop_sequence": None,
        "usage": usage | {"output_tokens": tokens},
    }


def events_of(message: Json) -> Iterator[Json]:
    usage = message["usage"]
    opening: Json = message | {"content": [], "stop_reason": None, "usage": usage | {"output_tokens": 1}}
    yield {"type": "message_start", "message": opening}
    yield {"type": "ping"}
    for index, block in enumerate(message["content"]):
        kind = block["type"]
        empty: Json
        if kind == "tool_use":
            empty, delta, field, whole = {"input": {}}, "input_json_delta", "partial_json", json.dumps(block["input"])
        else:
            empty, delta, field, whole = dict.fromkeys(block.keys() - {"type"}, ""), f"{kind}_delta", kind, block[kind]
        yield {"type": "content_block_start", "index": index, "content_block": block | empty}
        deltas = [
            {"type": delta, field: whole[at : at + PIECE_CHARACTERS]} for at in range(0, len(whole), PIECE_CHARACTERS)
        ]
        if kind == "thinking":
            deltas.append({"type": "signature_delta", "signature": block["signature"]})
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    totals = {name: count for name, count in usage.items() if name.endswith("_tokens")}
    ending = {"stop_reason": message["stop_reason"], "stop_sequence": None}
    yield {"type": "message_delta", "delta": ending, "usage": totals}
    yield {"type": "message_stop"}


def filler(model: str, tokens: int) -> str:
    characters = tokens * 1000 // estimate_tokens(model, 1000)
    return (_FILLER * (characters // len(_FILLER) + 1))[: max(1, characters)]
