"""What the assemblers of both dialects share: the account that they give of a reply."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import msgspec

from meter.wire.reader import UNREADABLE, Reader, decode_leniently, depth_of
from meter.wire.usage import work_of

Json = dict[str, Any]

MAX_DEPTH = 200

_ERROR_CAUSES = {
    "overloaded_error": "the API was too busy; try again after a pause",
    "rate_limit_error": "a rate or spend limit was reached; wait as long as retry-after says",
    "authentication_error": "the key was missing, mistyped or revoked",
    "invalid_request_error": "the request must be changed before it is sent again",
    "not_found_error": "the model's name or the path is wrong",
    "timeout_error": "the call ran longer than the API allows",
}


class Block(NamedTuple):
    number: int
    kind: str
    note: str
    text: str


class Account(ABC):
    """Counts, the model and the stop reason are `reader`'s, which is the one that the tap uses."""

    dialect: str

    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self.message: Json | None = None
        self.events: list[str] = []
        self.usage_steps: list[tuple[int, Json]] = []
        """Each usage object, with the number of the event that carried it."""
        self.problems: dict[str, str] = {}
        """What is wrong, and its likely cause."""
        self._unreadable = 0

    def take_event(self, name: str, data: bytes) -> None:
        ended = self.reader.ended
        self.reader.feed(b"event: %b\ndata: %b\n\n" % (name.encode(), data.replace(b"\n", b"\ndata: ")))
        self.events.append(name or "(no name)")
        try:
            if not ended or data.strip() == b"[DONE]":
                self._take_event(name, data)
            elif name != "ping":
                self.problems["there are events after the end"] = "the file holds several replies; this is the first"
        except UNREADABLE as error:
            self.events[-1] += " (unreadable)"
            self._unreadable += 1
            if self._unreadable == 1:
                what = f"event {len(self.events)} is the first that cannot be read ({error})"
                self.problems[what] = "it was cut off, or its line was wrapped or edited"

    def check_as_booked(self) -> None:
        """A reply that the tap would not book as complete and reported is never called sound."""
        if self.problems:
            return
        if self.reader.error_type:
            self._note_error("it gave no message")
        elif not ((usage := self.reader.usage()) and usage.reported and work_of(usage, None, None)):
            self.problems["the reply has no usage that can be read"] = "a relay left its counts out, or changed them"
        elif usage.is_estimated:
            self.problems["the final count never came"] = "a relay dropped the event that carries it"

    @abstractmethod
    def take_whole(self, body: Json) -> None: ...

    @abstractmethod
    def end_stream(self) -> None: ...

    @abstractmethod
    def blocks(self) -> list[Block]: ...

    @abstractmethod
    def _take_event(self, name: str, data: bytes) -> None: ...

    def _note_usage(self, usage: Json | None) -> None:
        if usage:
            self.usage_steps.append((len(self.events), usage))

    def _note_error(self, error: object) -> None:
        fields = error if isinstance(error, dict) else {"message": error}
        kind = self.reader.error_type or "an error"
        where = "an error event came inside the stream" if self.events else "the reply is an error"
        cause = _ERROR_CAUSES.get(kind, "the upstream gave up on the call, for the reason in its message")
        self.problems[f"{where}: {kind}: {fields.get('message')}"] = cause

    def _note_no_end(self, marker: str) -> None:
        if not self.reader.ended and not self.reader.error_type:
            self.problems[f"the stream has no {marker}"] = (
                "the connection was cut, by a proxy's time limit or by the client; the reply is not whole"
            )

    def _tool_input(self, place: str, text: str) -> Json | None:
        try:
            return decode(text.encode(), Json)
        except UNREADABLE:
            cut = self.reader.stop_reason in ("max_tokens", "length")
            self.problems[f"the tool input of {place} does not parse as a JSON object"] = (
                "the answer reached max_tokens in the middle of it; raise that limit"
                if cut
                else "a piece is missing, or the model wrote bad JSON; do not run the tool"
            )
            return None


def decode[T](text: bytes, shape: type[T]) -> T:
    value = decode_leniently(msgspec.json.decode, text)
    # Indenting deep JSON takes memory by the square. Most events are too short to be deep.
    if len(text) > 2 * MAX_DEPTH and depth_of(value) > MAX_DEPTH:
        raise RecursionError("it is nested too deeply")
    return msgspec.convert(value, shape)


def as_text(value: object) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()
