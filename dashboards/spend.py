"""What is being spent, by whom, and what does caching save? Close figures; the ledger has the exact ones."""

from dashboards.panels import COUNT, DOLLARS, SHARE, figure, ranking, stack
from dashboards.promql import KEY, MODEL, at_end, live_board, over_time, rate, series, share, top, total

NET = "Net of what cache writes cost over plain input."


def cost(**options):
    return total("cost_usd_total", KEY, MODEL, **options)


def saved(**options):
    savings, losses = (total(f"cache_{side}_usd_total", KEY, MODEL, **options) for side in ("savings", "losses"))
    return f"{savings} - {losses}"


def build():
    cached, prompt = (total("tokens_total", KEY, MODEL, kind) for kind in ('kind="cache_read"', 'kind!="output"'))
    labels = {"key": "{{key}}", "model": "{{model}}"}
    rows = [
        [
            figure("Spend", "In the range, before any markup.", DOLLARS, at_end(cost())),
            figure("Spend, last hour", "The hour up to the range's end.", DOLLARS, at_end(cost(over="1h"))),
            figure("Saved by caching", NET, DOLLARS, at_end(saved())),
            figure("Read from cache", "The share of prompt tokens.", SHARE, at_end(share(cached, prompt))),
            figure("Tokens", "Of all kinds.", COUNT, at_end(total("tokens_total", KEY, MODEL))),
            figure(
                "Calls not in the spend",
                "Calls of any key and model with no price, or whose usage is unknown.",
                COUNT,
                at_end(f"round({total('requests_without_cost_total')})"),
                warn=1,
            ),
        ],
        [
            ranking(f"Spend by {label}", "The ten dearest in the range.", DOLLARS, top(f"{cost(by=label)} > 0", legend))
            for label, legend in labels.items()
        ],
        [
            stack(
                f"Dollars an hour, by {label}",
                "A call counts when it ends, and a batch when its results are fetched.",
                DOLLARS,
                over_time(f"3600 * {rate('cost_usd_total', KEY, MODEL, by=label)} > 0", legend),
            )
            for label, legend in labels.items()
        ],
        [
            ranking(f"Saved by caching, by {label}", NET, DOLLARS, top(f"({saved(by=label)}) != 0", legend))
            for label, legend in labels.items()
        ],
        [
            stack(
                "Tokens a second, by kind",
                "The kinds do not overlap.",
                COUNT,
                over_time(rate("tokens_total", KEY, MODEL, by="kind"), "{{kind}}"),
            ),
            ranking(
                "Budgets used",
                "The ten nearest their limits. Empty if no budget is set.",
                SHARE,
                top(f"max by (scope, name, per) ({series('budget_used_ratio')})", "{{scope}} {{name}} ({{per}})"),
                warn=0.8,
            ),
        ],
    ]
    return live_board("spend", "spend", __doc__, rows, key="cost_usd_total", model="cost_usd_total")
