"""The reader for the OpenAI-compatible dialect of `/v1/chat/completions`."""

from typing import Any

import msgspec
from msgspec import Raw, Struct

from meter.wire.reader import Reader, decode_leniently
from meter.wire.usage import Usage, estimate_tokens, storable


class _Function(Struct, gc=False):
    name: str | None = None
    arguments: Any = None


class _ToolCall(Struct, gc=False):
    function: _Function | None = None


class _Said(Struct, gc=False):
    content: Any = None
    refusal: Any = None
    reasoning: Any = None
    reasoning_content: Any = None
    tool_calls: list[_ToolCall] | None = None


class _Choice(Struct, gc=False):
    delta: _Said | None = None
    message: _Said | None = None
    finish_reason: Any = None
    error: Any = None


class _Chunk(Struct, gc=False):
    id: Any = None
    model: Any = None
    choices: list[_Choice] | None = None
    usage: Raw = Raw()
    error: Any = None


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


def _size(text: object) -> int:
    if isinstance(text, list):
        return sum(_size(part.get("text")) for part in text if isinstance(part, dict))
    return len(text.encode()) if isinstance(text, str) else 0


class ChatReader(Reader):
    """`prompt_bytes` sizes the input of a reply that reports no usage."""

    def __init__(self, stream: bool, prompt_bytes: int = 0) -> None:
        super().__init__(stream)
        self._prompt_bytes = prompt_bytes

    def usage(self) -> Usage | None:
        if self.reported and self.reported.get("prompt_tokens"):
            estimate = self._estimated_output()
            if estimate is None and not (self.stop_reason or self.ended):
                estimate = self._output_counted  # Some relays count in every chunk.
            return Usage(self.reported, estimated_output=estimate, chat=True)
        if not self.started:
            return None
        # Some relays send zeros where they have no count, and no prompt is empty.
        output = self._output_counted + estimate_tokens(self.model, self._content_bytes, self._tool_calls)
        return Usage(None, estimate_tokens(self.model, self._prompt_bytes), output)

    def _read_whole(self, body: bytearray) -> None:
        self._read_chunk(decode_leniently(_decode_chunk, body))

    def _read_event(self, name: bytes, data: bytes) -> None:
        if data.strip() == b"[DONE]":
            self.ended = self.news = True
            return
        if name == b"error":
            self._read_error(None)  # Stands even if the data is not JSON.
        self._read_chunk(decode_leniently(_decode_chunk, data))

    def _read_chunk(self, chunk: _Chunk) -> None:
        if chunk.error:
            self._read_error(chunk.error)
        elif chunk.choices and not self.started:
            self.started = self.news = True
        self.message_id = self.message_id or storable(chunk.id) or None
        self.model = self.model or storable(chunk.model) or None
        for choice in chunk.choices or ():
            if said := choice.delta or choice.message:
                self._read_said(said)
            if choice.finish_reason:
                self.stop_reason = storable(choice.finish_reason)
            if choice.error or (choice.finish_reason == "error" and not self.error_type):
                self._read_error(choice.error)
        if output := self._merge_usage(chunk.usage).get("completion_tokens") if chunk.usage else None:
            self._count_output(output)
        if output is not None:
            self._counts_are_final = not (self._content_bytes or self._tool_calls)

    def _read_said(self, said: _Said) -> None:
        text = _size(said.content) + _size(said.refusal)
        size = text + _size(said.reasoning or said.reasoning_content)
        for call in said.tool_calls or ():
            if call.function:
                self._tool_calls += bool(call.function.name)
                size += _size(call.function.arguments)
        if size or said.tool_calls:
            self._read_content(size, text > 0)
