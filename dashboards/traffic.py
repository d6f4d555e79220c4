"""Is the API failing, and for whom?"""

from dashboards.panels import COUNT, SHARE, figure, lines, ranking, stack
from dashboards.promql import MODEL, at_end, live_board, over_time, rate, series, share, top, total

VALID = 'result!="invalid"'
HURT = 'result=~"overloaded|rate_limited|failed"'


def recent_share(title, about, result, warn):
    part, whole = (total("generations_total", MODEL, which, over="5m") for which in (f'result="{result}"', VALID))
    return figure(f"{title}, last 5 minutes", about, SHARE, at_end(share(part, whole)), warn, alarm=0.1)


def build():
    overloaded = rate("generations_total", MODEL, 'result="overloaded"', by="model")
    headroom = share(series("rate_limit_remaining", MODEL), series("rate_limit", MODEL))
    rows = [
        [
            recent_share("Overloaded", "Calls that got a 529, or an overload inside a stream.", "overloaded", 0.02),
            recent_share("Rate limited", "Calls that the API answered with a 429.", "rate_limited", 0.02),
            recent_share("Failed", "Other 5xx errors, broken streams and an unreachable API.", "failed", 0.02),
            figure(
                "Keys hit, last 5 minutes",
                "Keys with a call that was overloaded, rate limited or failed, on any model.",
                COUNT,
                at_end(f"sum({total('key_generations_total', HURT, by='key', over='5m')} > bool 0)"),
                warn=1,
            ),
            figure("Calls", "All calls in the range.", "locale", at_end(f"round({total('requests_total', MODEL)})")),
            figure("Open streams", "Streams in flight now.", COUNT, at_end(f"sum({series('open_streams')})")),
        ],
        [
            lines(
                "Share overloaded, by model",
                "The page goes out above 10% over five minutes.",
                SHARE,
                over_time(share(overloaded, rate("generations_total", MODEL, VALID, by="model")), "{{model}}"),
            ),
            ranking(
                "Who is hit",
                "The keys with the most overloaded, rate limited or failed calls in the range, on any model.",
                COUNT,
                top(f"round({total('key_generations_total', HURT, by='key')}) > 0", "{{key}}"),
            ),
        ],
        [
            stack(
                f"Calls by {label}",
                "Counted when they end.",
                "reqps",
                over_time(f"{rate('requests_total', MODEL, by=label)} > 0", "{{" + label + "}}"),
            )
            for label in ("outcome", "model")
        ],
        [
            stack(
                "Upstream errors",
                "Those in the stream phase came after a 200, so access logs show them as successes.",
                "reqps",
                over_time(
                    f"{rate('upstream_errors_total', MODEL, by='error_type, phase')} > 0", "{{error_type}} ({{phase}})"
                ),
            ),
            stack(
                "Why answers ended",
                "On all models. A rise in max_tokens means that answers are being cut off.",
                "reqps",
                over_time(f"{rate('stop_reasons_total', by='stop_reason')} > 0", "{{stop_reason}}"),
            ),
            lines(
                "Rate-limit headroom",
                "The share left of each limit, for the key that has least.",
                SHARE,
                over_time(f"min by (model, resource) ({headroom})", "{{model}} {{resource}}"),
            ),
        ],
    ]
    return live_board("traffic", "traffic and errors", __doc__, rows, model="request_duration_seconds_count")
