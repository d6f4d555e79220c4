"""Metrics of meter itself, read afresh at each scrape."""

import contextlib
import platform
import time
from collections.abc import Iterator

from prometheus_client.core import Metric

from meter import __version__
from meter.ledger.folder import DataFolder
from meter.ledger.follower import backlog
from meter.telemetry.families import Series, family, single
from meter.telemetry.vitals import STALL_SECONDS, Vitals

_VITALS = {
    "open_calls": ("meter_open_requests", "Calls in flight."),
    "open_streams": ("meter_open_streams", "Streaming calls in flight."),
    "stalled_streams": ("meter_stalled_streams", f"Open streams with no message after {STALL_SECONDS} seconds."),
    "journal_failing": ("meter_journal_failing", "Taps that cannot write the journal."),
    "relayed_without_journal": ("meter_relayed_without_journal_total", "Calls relayed while the journal was failing."),
    "records_dropped": ("meter_records_dropped_total", "Records that never reached the journal."),
}


class Health:
    def __init__(self, folder: DataFolder, vitals: Vitals) -> None:
        self._folder, self._vitals = folder, vitals
        self._started = time.time()

    def collect(self) -> Iterator[Metric]:
        vitals, build = self._vitals, (__version__, platform.python_version())
        yield family("meter_build_info", "Always 1.", "version python", {build: 1})
        yield single("meter_start_time_seconds", "When the counters of calls began at 0.", self._started)
        yield single("meter_ready", "1 while /readyz says that calls are taken.", vitals.why_not_ready() is None)
        yield single("meter_process_restarts_total", "Processes that died and were replaced.", vitals.server.restarts)
        for field, (name, description) in _VITALS.items():
            yield single(name, description, vitals.total(field))
        reasons: dict[Series, int] = {(reason,): vitals.total(f"refused_for_{reason}") for reason in ("key", "journal")}
        yield family("meter_turned_away_total", "Calls refused with no row in the ledger.", "reason", reasons)
        # On a failing disk these are left out, since 0 would be untrue, and the rest still gets through.
        with contextlib.suppress(OSError):
            waiting = backlog(self._folder.journal)
            yield single("meter_ledger_backlog_bytes", "Journal that the ledger has not taken yet.", waiting.size)
            yield single("meter_ledger_backlog_age_seconds", "How long the oldest such call has waited.", waiting.age)
        with contextlib.suppress(OSError):
            yield single("meter_records_set_aside", "Files in the set-aside folder.", self._folder.count_set_aside())
