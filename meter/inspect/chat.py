"""Putting a completion of the OpenAI-compatible dialect together."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec import Struct

from meter.inspect.account import Account, Block, Json, as_text, decode

_TEXTS = ("reasoning", "reasoning_content", "content", "refusal")
# Where relays keep signed thinking, which must go back in the next turn.
_THOUGHTS = ("reasoning_details", "thinking_blocks")


class _Function(Struct):
    name: str | None = None
    arguments: str | None = None


class _ToolCall(Struct):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None


class _Choice(Struct):
    index: int = 0
    delta: Json | None = None
    message: Json | None = None
    finish_reason: str | None = None
    error: Any = None


@dataclass
class _Tool:
    id: str | None = None
    name: str | None = None
    pieces: list[str] = field(default_factory=list)


@dataclass
class _Draft:
    texts: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    tools: defaultdict[int, _Tool] = field(default_factory=lambda: defaultdict(_Tool))
    thoughts: defaultdict[str, list[list[Json]]] = field(default_factory=lambda: defaultdict(list))
    finish_reason: str | None = None
    highest_tool: int = -1

    def add_tool_piece(self, call: _ToolCall) -> None:
        index, function = call.index, call.function or _Function()
        if index is None:  # Then only a new id begins a new call.
            last = self.tools.get(self.highest_tool)
            goes_on = last is not None and call.id in (None, "", last.id)
            index = self.highest_tool if goes_on else self.highest_tool + 1
        self.highest_tool = max(self.highest_tool, index)
        tool = self.tools[index]
        tool.id, tool.name = tool.id or call.id, tool.name or function.name
        tool.pieces.append(function.arguments or "")

    def add_thought_piece(self, name: str, piece: Json) -> None:
        runs = self.thoughts[name]
        if runs and _continues(runs[-1][-1], piece):
            runs[-1].append(piece)
        else:
            runs.append([piece])

    def message(self) -> Json:
        said: Json = {"role": "assistant", "content": None} | {name: "".join(text) for name, text in self.texts.items()}
        said |= {name: list(map(_joined, runs)) for name, runs in self.thoughts.items()}
        if self.tools:
            said["tool_calls"] = [
                {"id": tool.id, "type": "function", "function": {"name": tool.name, "arguments": "".join(tool.pieces)}}
                for _, tool in sorted(self.tools.items())
            ]
        return said


def _continues(last: Json, piece: Json) -> bool:
    """A signature, or redacted data, ends a thought."""
    is_open = bool(last) and not (last.get("signature") or last.get("data"))
    return is_open and all(last.get(name) == piece.get(name) for name in ("type", "index"))


def _joined(pieces: list[Json]) -> Json:
    whole = {name: value for piece in pieces for name, value in piece.items() if value is not None}
    for name in whole.keys() & {"text", "thinking", "summary"}:
        whole[name] = "".join(as_text(piece.get(name) or "") for piece in pieces)
    return whole


class ChatAccount(Account):
    dialect = "OpenAI-compatible"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._drafts: defaultdict[int, _Draft] = defaultdict(_Draft)
        self._envelope: Json = {}
        self._blocks: list[Block] = []

    def take_whole(self, body: Json) -> None:
        self._take_chunk(body)
        self._assemble()
        self.message = body

    def end_stream(self) -> None:
        if not self.reader.stop_reason:  # As for the tap, a finish reason is ending enough.
            self._note_no_end("finish reason and no [DONE]")
        if not self.usage_steps and not self.problems:
            self.problems["the stream reports no usage"] = (
                'the request lacked "stream_options": {"include_usage": true}'
            )
        self._assemble()

    def blocks(self) -> list[Block]:
        return self._blocks

    def _take_event(self, name: str, data: bytes) -> None:
        if data.strip() == b"[DONE]":
            self.events[-1] = "[DONE]"
        else:
            self.events[-1] = "chunk: " + (", ".join(self._take_chunk(decode(data, Json))) or "empty")

    def _take_chunk(self, chunk: Json) -> list[str]:
        """Returns the names of what it carried."""
        choices = msgspec.convert(chunk.get("choices") or [], list[_Choice])
        self._envelope |= {name: value for name, value in chunk.items() if value and name not in ("choices", "error")}
        carried = [name for choice in choices for name in self._take_choice(choice)]
        self._note_usage(msgspec.convert(chunk.get("usage"), Json | None))
        for error in filter(None, (chunk.get("error"), *(choice.error for choice in choices))):
            self._note_error(error)
            carried.append("error")
        return carried + ["usage"] * bool(chunk.get("usage"))

    def _take_choice(self, choice: _Choice) -> list[str]:
        draft, said = self._drafts[choice.index], choice.delta or choice.message or {}
        for name in filter(said.get, _TEXTS):
            draft.texts[name].append(as_text(said[name]))
        for name in _THOUGHTS:
            for piece in msgspec.convert(said.get(name) or [], list[Json]):
                draft.add_thought_piece(name, piece)
        for call in msgspec.convert(said.get("tool_calls") or [], list[_ToolCall]):
            draft.add_tool_piece(call)
        draft.finish_reason = choice.finish_reason or draft.finish_reason
        return [
            *filter(said.get, ("role", *_TEXTS, *_THOUGHTS, "tool_calls")),
            *["finish_reason"] * bool(choice.finish_reason),
        ]

    def _assemble(self) -> None:
        choices = []
        for index, draft in sorted(self._drafts.items()):
            message = draft.message()
            choices.append({"index": index, "message": message, "finish_reason": draft.finish_reason})
            self._blocks += [Block(index, name, "", message[name]) for name in filter(message.get, _TEXTS)]
            for call in message.get("tool_calls", ()):
                name, arguments = call["function"].values()
                parsed = self._tool_input(f"the call {call['id']}", arguments or "{}")
                text = arguments if parsed is None else as_text(parsed)
                self._blocks.append(Block(index, "tool_call", f"{name}, {call['id']}", text))
        if choices:
            whole = {"object": "chat.completion", "choices": choices, "usage": self.reader.reported}
            self.message = self._envelope | whole
