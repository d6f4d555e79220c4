"""What the journal cannot tell: live figures that a server's processes share in memory."""

import ctypes
import mmap
import time

HEARTBEAT_SECONDS = 10
STALL_SECONDS = 10
"""A stream whose message has not begun by then counts as stalled."""


def _with_annotated_fields[T: type[ctypes.Structure]](structure: T) -> T:
    fields = structure.__annotations__.items()
    structure._fields_ = [(name, ctypes.c_double if kind is float else ctypes.c_int64) for name, kind in fields]
    return structure


@_with_annotated_fields
class TapVitals(ctypes.Structure):
    """Written by one tap, and kept for the tap that replaces it."""

    heartbeat: float
    open_calls: int
    open_streams: int
    stalled_streams: int
    journal_failing: int
    refused_for_key: int
    refused_for_journal: int
    relayed_without_journal: int
    records_dropped: int


@_with_annotated_fields
class ServerVitals(ctypes.Structure):
    """Written by the supervisor."""

    draining: int
    restarts: int


class Vitals:
    """Make it before forking."""

    def __init__(self, workers: int, needs_journal: bool = True) -> None:
        self.server = ServerVitals.from_buffer(mmap.mmap(-1, ctypes.sizeof(ServerVitals)))
        self.taps = [TapVitals.from_buffer(mmap.mmap(-1, ctypes.sizeof(TapVitals))) for _ in range(workers)]
        self._needs_journal = needs_journal

    def total(self, name: str) -> int:
        return sum(getattr(tap, name) for tap in self.taps)

    def why_not_ready(self) -> str | None:
        if self.server.draining:
            return "draining"
        if self._needs_journal and self.total("journal_failing"):
            return "the journal cannot be written"
        if not any(tap.heartbeat and time.monotonic() - tap.heartbeat < HEARTBEAT_SECONDS for tap in self.taps):
            return "no tap is running"
        return None
