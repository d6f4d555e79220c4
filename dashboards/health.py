"""Is every call reaching the ledger?"""

from dashboards.panels import COUNT, SECONDS, figure, lines, ranking
from dashboards.promql import at_end, live_board, over_time, rate, series, total


def by_instance(title, about, unit, metric):
    return lines(title, about, unit, over_time(series(metric), "{{instance}}"))


def rates(title, about, **legends):
    return lines(title, about, "reqps", *(over_time(rate(f"{name}_total"), text) for name, text in legends.items()))


def build():
    lag, failing = (f"max({series(name)})" for name in ("ledger_backlog_age_seconds", "journal_failing"))
    dropped, restarts = (f"round({total(name)})" for name in ("records_dropped_total", "process_restarts_total"))
    set_aside = f"sum({series('records_set_aside')})"
    rows = [
        [
            figure("Meters ready", "Those that answer and take calls.", COUNT, at_end(f"sum({series('ready')})")),
            figure("Ledger behind by", "The longest wait of a call in a journal.", SECONDS, at_end(lag), 10, 120),
            figure("Journal failing", "Taps that cannot write their journal.", COUNT, at_end(failing), alarm=1),
            figure("Records dropped", "Calls lost to the ledger in the range.", COUNT, at_end(dropped), alarm=1),
            figure("Records set aside", "Files of what could not be stored.", COUNT, at_end(set_aside), warn=1),
            figure("Processes replaced", "Those that died in the range.", COUNT, at_end(restarts), warn=1),
        ],
        [
            by_instance("Ledger lag", "It grows while the database is down.", SECONDS, "ledger_backlog_age_seconds"),
            by_instance("Ledger backlog", "Journal that the ledger has not taken.", "bytes", "ledger_backlog_bytes"),
            by_instance("Open calls", "Calls in flight.", COUNT, "open_requests"),
        ],
        [
            rates(
                "Calls without an exact cost",
                "An unreadable reply also counts as unknown usage.",
                estimated_requests="estimated",
                unpriced_requests="unpriced",
                unknown_usage_requests="unknown usage",
                reader_failures="unreadable reply",
            ),
            lines(
                "Calls that meter stopped",
                "Rejected and interrupted calls have a row in the ledger. Those turned away have none.",
                "reqps",
                over_time(rate("requests_total", 'outcome=~"rejected|interrupted"', by="outcome"), "{{outcome}}"),
                over_time(rate("turned_away_total", by="reason"), "turned away ({{reason}})"),
            ),
            rates(
                "Calls without a journal",
                "Only with --on-journal-failure relay. Their records wait in memory until the disk is back.",
                relayed_without_journal="relayed",
                records_dropped="dropped",
            ),
        ],
        [
            ranking(
                "Time since start",
                "For each meter, with its version.",
                SECONDS,
                at_end(
                    f"(time() - {series('start_time_seconds')}) "
                    f"* on (job, instance) group_left (version) {series('build_info')}",
                    "{{instance}} {{version}}",
                ),
            )
        ],
    ]
    return live_board("health", "health", __doc__, rows)
