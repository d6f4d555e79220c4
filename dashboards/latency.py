"""How long do callers wait?"""

from dashboards.panels import SECONDS, figure, lines
from dashboards.promql import MODEL, at_end, live_board, over_time, rate, total

SPEED = "suffix: tokens/s"
# The last item is the quantile where the slowest 5% begin, which for a speed is a low one.
MEASURES = (
    ("First token", "Until a stream's first content of any kind.", "time_to_first_token_seconds", SECONDS, 0.95),
    ("First text", "Until a stream's first answer text, after thinking.", "time_to_first_text_seconds", SECONDS, 0.95),
    ("Duration", "Until the end of a complete answer.", "request_duration_seconds", SECONDS, 0.95),
    ("Output speed", "A complete stream's speed after its first token.", "output_tokens_per_second", SPEED, 0.05),
)


def quantile(share, buckets):
    """The comparison drops the NaN of a model with no calls."""
    return f"histogram_quantile({share}, {buckets}) >= 0"


def build():
    figures, charts = [], []
    for title, about, metric, unit, slow in MEASURES:
        charts.append([])
        for name, share in (("median", 0.5), ("slowest 5%", slow)):
            in_range = quantile(share, total(f"{metric}_bucket", MODEL, by="le"))
            by_model = quantile(share, rate(f"{metric}_bucket", MODEL, by="model, le"))
            figures.append(figure(f"{title}, {name}", f"{about} Over the whole range.", unit, at_end(in_range)))
            charts[-1].append(lines(f"{title} by model, {name}", about, unit, over_time(by_model, "{{model}}")))
    return live_board("latency", "latency", __doc__, [figures, *charts], model="request_duration_seconds_count")
