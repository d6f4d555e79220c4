"""Putting a message of Anthropic's own dialect together."""

import contextlib
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import jiter
import msgspec
from msgspec import Struct

from meter.inspect.account import Account, Block, Json, as_text, decode

# A kind of delta: the field that carries its piece, and how the types of the blocks that it fits end.
_PIECES = {
    "text_delta": ("text", "text"),
    "thinking_delta": ("thinking", "thinking"),
    "input_json_delta": ("partial_json", "tool_use"),
}


class _Event(Struct):
    type: str | None = None
    index: int = -1
    message: Json = {}
    content_block: Json = {}
    delta: Json = {}
    usage: Json | None = None
    incomplete: bool | None = None
    context_management: Any = None
    input_transformations: Any = None
    error: Any = None


@dataclass
class _Draft:
    block: Json
    pieces: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    stopped: bool = False


class MessagesAccount(Account):
    dialect = "Messages API"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._drafts: dict[int, _Draft] = {}
        self._unparsed: dict[int, str] = {}

    def take_whole(self, body: Json) -> None:
        if body.get("error"):
            self._note_error(body["error"])
        else:
            self._start(body)
            self._assemble()

    def end_stream(self) -> None:
        self._note_no_end("message_stop")
        if self.reader.ended and self.reader.stop_reason != "max_tokens":
            for index in (index for index, draft in self._drafts.items() if not draft.stopped):
                self.problems[f"block {index} has no content_block_stop"] = "a relay dropped an event"
        if self.message is None and not self.reader.error_type:
            self.problems["the stream has no message_start"] = "the beginning was not saved"
        self._assemble()

    def blocks(self) -> list[Block]:
        return [self._shown(index, draft.block) for index, draft in sorted(self._drafts.items())]

    def _take_event(self, name: str, data: bytes) -> None:
        if data.strip() == b"[DONE]":
            self.events[-1] = "[DONE]"
            self.problems["[DONE] came where Anthropic's own events were expected"] = (
                "a relay ends this stream as OpenAI's dialect does; Anthropic's ends with message_stop"
            )
            return
        event = decode(data, _Event)
        self.events[-1] = kind = event.type or name
        if not name:
            self.problems["some events have no `event:` line, and the official SDK skips those"] = (
                "a relay rewrote the stream, or blank lines were added to the file"
            )
        match kind:
            case "message_start":
                self._start(event.message)
            case "content_block_start":
                self.events[-1] += f" [{event.index}] {event.content_block.get('type')}"
                if event.index in self._drafts:
                    self.problems[f"block {event.index} is started twice"] = "a relay numbered its blocks wrongly"
                self._drafts[event.index] = _Draft(event.content_block)
            case "content_block_delta":
                self.events[-1] += f" [{event.index}] {event.delta.get('type')}"
                self._add(event.index, event.delta)
            case "content_block_stop":
                self.events[-1] += f" [{event.index}]" + " incomplete, so left out" * bool(event.incomplete)
                if event.incomplete:
                    self._drafts.pop(event.index, None)
                elif draft := self._drafts.get(event.index):
                    draft.stopped = True
            case "message_delta":
                self._note_usage(event.usage)
                beside = {name: getattr(event, name) for name in ("context_management", "input_transformations")}
                if self.message is not None:
                    self.message |= {name: value for name, value in (event.delta | beside).items() if value is not None}
            case "error":
                self._note_error(event.error)

    def _start(self, message: Json) -> None:
        content = msgspec.convert(message.get("content") or [], list[Json])
        self._note_usage(msgspec.convert(message.get("usage"), Json | None))
        if self.message is not None:
            self.problems["the stream has a second message_start"] = "a relay tried again in the middle of its reply"
        self.message = message
        self._drafts = {index: _Draft(block, stopped=True) for index, block in enumerate(content)}

    def _add(self, index: int, delta: Json) -> None:
        if (draft := self._drafts.get(index)) is None:
            self.problems[f"a delta came for block {index}, which was never started"] = (
                "its content_block_start was dropped, or a relay numbered its blocks wrongly"
            )
            return
        block, kind = draft.block, str(delta.pop("type", None))
        if kind in _PIECES:
            name, fits = _PIECES[kind]
            if str(block.get("type")).endswith(fits):
                draft.pieces[name].append(msgspec.convert(delta.get(name), str))
            else:
                self.problems[f"block {index} is {block.get('type')}, but got a {kind}"] = (
                    "a relay mixed up the indexes"
                )
        elif kind == "citations_delta":
            if not isinstance(block.get("citations"), list):
                block["citations"] = []
            block["citations"].append(delta.get("citation"))
        elif kind in ("signature_delta", "compaction_delta"):
            block |= delta
        else:
            self.problems[f"block {index} got a {kind}, which is left out"] = "it is newer than this version of meter"

    def _assemble(self) -> None:
        for index, draft in self._drafts.items():
            block = draft.block
            for name, pieces in draft.pieces.items():
                whole = "".join(pieces)
                if name != "partial_json":
                    block[name] = as_text(block.get(name) or "") + whole
                elif whole and (parsed := self._tool_input(f"block {index}", whole)) is not None:
                    block["input"] = parsed
                elif whole:
                    self._unparsed[index] = whole
                    # The official SDK keeps the values that were whole.
                    with contextlib.suppress(ValueError):
                        block["input"] = msgspec.convert(jiter.from_json(whole.encode(), partial_mode=True), Json)
            if block.get("type") == "thinking" and not block.get("signature"):
                self.problems[f"thinking block {index} is not signed, so the API will not take it back"] = (
                    "a relay dropped its signature_delta" if draft.stopped else "the stream ended before its signature"
                )
        if self.message is not None:
            self.message["content"] = [draft.block for _, draft in sorted(self._drafts.items())]
            self.message |= {"model": self.reader.model, "usage": self.reader.reported}

    def _shown(self, index: int, block: Json) -> Block:
        kind = str(block.get("type"))
        if kind == "text":
            citations = block.get("citations")
            note = f"citations: {len(citations)}" if citations and isinstance(citations, list) else ""
            return Block(index, kind, note, as_text(block.get("text")))
        if kind == "thinking":
            return Block(index, kind, "signed" if block.get("signature") else "NOT signed", as_text(block.get(kind)))
        if kind.endswith("tool_use"):
            text = self._unparsed.get(index) or as_text(block.get("input"))
            return Block(index, kind, f"{block.get('name')}, {block.get('id')}", text)
        rest = as_text({name: value for name, value in block.items() if name != "type"})
        return Block(index, kind, "", rest if len(rest) <= 300 else f"{rest[:300]}... ({len(rest):,} characters)")
