"""The reader for Anthropic's own dialect."""

import re
from typing import Any

import msgspec
from msgspec import Raw, Struct

from meter.wire.reader import MAX_EVENTS, Reader, decode_leniently
from meter.wire.usage import MAX_COUNT, Usage, storable

MAX_HANDOVERS = 64

# Most chunks are one such event. Anything else, escapes included, goes to the JSON decoder.
_PLAIN_DELTA = re.compile(
    rb'event: content_block_delta\ndata: \{"type":"content_block_delta","index":(?:0|[1-9]\d{0,8}),"delta":\{"type":'
    rb'"(?:(text)_delta","text|thinking_delta","thinking|input_json_delta","partial_json)":"([ !#-\[\]-~]{1,4096}+)"'
    rb" {0,99}+\} {0,99}+\} {0,99}+\n\n"
).fullmatch
_TOOL_CALLS = frozenset({"tool_use", "server_tool_use", "mcp_tool_use"})


class _Block(Struct, gc=False):
    type: str | None = None
    text: Raw = Raw()
    to: Raw = Raw()
    trigger: Raw = Raw()


class _Ending(Struct, gc=False):
    stop_reason: Any = None
    stop_details: Any = None
    container: Any = None


class _Message(_Ending):
    id: Any = None
    model: Any = None
    content: list[_Block] | None = None
    usage: Raw = Raw()
    error: Any = None


class _Delta(_Ending):
    text: str | None = None
    thinking: str | None = None
    partial_json: str | None = None
    content: Any = None


class _Event(Struct, gc=False):
    type: str | None = None
    message: _Message | None = None
    content_block: _Block | None = None
    delta: _Delta | None = None
    usage: Raw = Raw()
    error: Any = None


_decode_event = msgspec.json.Decoder(_Event).decode
_decode_message = msgspec.json.Decoder(_Message).decode


def _member(container: object, name: str) -> str | None:
    if isinstance(container, Raw):
        container = msgspec.json.decode(container) if container else None
    return storable(container.get(name)) if isinstance(container, dict) else None


class MessagesReader(Reader):
    _blocks = 0
    _early_output = 0
    _refusal_category: str | None = None
    _handovers: tuple[str | None, ...] = ()

    def feed(self, chunk: bytes) -> None:
        framer = self._framer
        if (
            framer
            and framer.between_events
            and (delta := _PLAIN_DELTA(chunk))
            and not self.ended
            and self._events < MAX_EVENTS
        ):
            self._events += 1
            self._read_content(len(delta[2]), delta[1] is not None)
        else:
            super().feed(chunk)

    def usage(self) -> Usage | None:
        usage = super().usage()
        if usage is None:
            return None
        if usage.estimated_output is not None:
            usage.estimated_output = max(usage.estimated_output, self._early_output)
        usage.handover_categories = self._handovers
        if self.stop_reason == "refusal" and not self._blocks:
            usage.refused_before_output, usage.refusal_category = True, self._refusal_category
        return usage

    def _read_whole(self, body: bytearray) -> None:
        message = decode_leniently(_decode_message, body)
        if message.error:
            self._read_error(message.error)
            return
        self._read_message(message)
        self._counts_are_final = True

    def _read_event(self, name: bytes, data: bytes) -> None:
        if name == b"error":
            self._read_error(None)  # Stands even if the data is not JSON.
        event = decode_leniently(_decode_event, data)
        match event.type or name.decode():
            case "content_block_delta" if delta := event.delta:
                summary = delta.content if isinstance(delta.content, str) else None
                if piece := delta.text or delta.thinking or delta.partial_json or summary:
                    self._read_content(len(piece.encode()), bool(delta.text))
            case "content_block_start" if event.content_block:
                self._read_block(event.content_block)
            case "message_start" if event.message:
                self._read_message(event.message)
            case "message_delta":
                self._read_totals(event)
            case "message_stop":
                self.ended = self.news = True
            case "error":
                self._read_error(event.error)

    def _read_message(self, message: _Message) -> None:
        self.started = self.news = True
        self.message_id = storable(message.id)
        for block in message.content or ():
            self._read_block(block)
        self.model = storable(message.model) or self.model
        self._read_ending(message)
        early = self._merge_usage(message.usage).get("output_tokens")
        self._early_output = early if isinstance(early, int) and 0 <= early <= MAX_COUNT else 0
        self._counts_are_final = self.stop_reason is not None

    def _read_block(self, block: _Block) -> None:
        if block.type == "fallback":
            self.model = _member(block.to, "model") or self.model
            self._handovers = (*self._handovers, _member(block.trigger, "category"))[:MAX_HANDOVERS]
            self._blocks = 0  # A refusal from here on is the new model's.
            self.news = True
            return
        self._blocks += 1
        self._tool_calls += block.type in _TOOL_CALLS
        if block.type == "text" and len(block.text) > len('""'):
            self._read_content(len(block.text) - len('""'), True)
        elif block.type not in ("text", "thinking"):
            # Unlike those two, other blocks open with something generated, such as a tool's name.
            self._read_content(0, False)

    def _read_totals(self, event: _Event) -> None:
        if event.delta:
            self._read_ending(event.delta)
        output = self._merge_usage(event.usage).get("output_tokens")
        if output is not None:
            self._early_output = 0
            self._count_output(output)
            self._counts_are_final = True

    def _read_ending(self, ending: _Ending) -> None:
        self.stop_reason = storable(ending.stop_reason) or self.stop_reason
        if ending.stop_details:
            self._refusal_category = _member(ending.stop_details, "category")
        if ending.container:
            self.container_id = _member(ending.container, "id")
