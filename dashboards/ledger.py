"""What exactly did each key, customer and model cost? Totals cover the whole UTC hours that the range touches."""

from grafana_foundation_sdk.cog.runtime import UnknownDataquery

from dashboards.panels import DOLLARS, board, figure, listing, stack

SOURCE = "grafana-postgresql-datasource"
# On `start_us`, because only that column is indexed.
FROM, TO = (f"(extract(epoch FROM $__time{end}()::timestamptz) * 1000000)::bigint" for end in ("From", "To"))
HOURS = f"usage_by_hour WHERE start_us > {FROM} - 3600000000 AND start_us < {TO}"
GROUPINGS = ("key", "customer", "model")


class Sql:
    """The SDK has no builder for PostgreSQL's queries."""

    def __init__(self, text, format="table"):
        self._fields = {"rawSql": text, "format": format, "rawQuery": True, "editorMode": "code"}

    def ref_id(self, name):
        self._fields["refId"] = name
        return self

    def build(self):
        return UnknownDataquery(self._fields)


def summed(title, about, unit, expression, **limits):
    return figure(title, about, unit, Sql(f'SELECT sum({expression}) AS "{title}" FROM {HOURS}'), **limits)


def daily(label):
    query = f"""WITH daily AS (
  SELECT date_trunc('day', hour, 'UTC') AS day, coalesce({label}, '(none)') AS name, sum(cost_usd) AS cost
  FROM {HOURS} GROUP BY 1, 2 HAVING sum(cost_usd) > 0
), dearest AS (SELECT name FROM daily GROUP BY 1 ORDER BY sum(cost) DESC LIMIT 10)
SELECT day AS time, coalesce(dearest.name, '(others)') AS metric, sum(cost) AS value
FROM daily LEFT JOIN dearest USING (name) GROUP BY 1, 2 ORDER BY 1, 2"""
    return stack(f"Cost a day, by {label}", "UTC days; the ten dearest are named.", DOLLARS, Sql(query, "time_series"))


def totals(label):
    query = f"""SELECT coalesce({label}, '(none)') AS "{label.capitalize()}", sum(cost_usd) AS "Cost, USD",
  trim_scale(sum(cost_usd))::text AS "Exact cost", sum(cache_savings_usd) AS "Saved, USD", sum(requests) AS "Calls",
  sum(input_tokens) AS "Input", sum(cache_read_tokens) AS "Cache read",
  sum(cache_write_5m_tokens + cache_write_1h_tokens) AS "Cache write", sum(output_tokens) AS "Output",
  sum(estimated) AS "Estimated", sum(unpriced) AS "Unpriced", sum(unknown) AS "Unknown"
FROM {HOURS} GROUP BY 1 ORDER BY 2 DESC NULLS LAST LIMIT 1000"""
    return listing(f"Cost by {label}", "The 1,000 dearest, before any markup.", Sql(query))


def build():
    rows = [
        [
            summed("Cost", "Of priced calls, before any markup.", DOLLARS, "cost_usd").decimals(2),
            summed("Saved by caching", "Net of what cache writes cost.", DOLLARS, "cache_savings_usd"),
            summed("Calls", "Of every outcome.", "locale", "requests"),
            summed("Estimated calls", "In the cost, with their output estimated.", "locale", "estimated"),
            summed("Unpriced calls", "Not in the cost until they are given a price.", "locale", "unpriced", warn=1),
            summed("Unknown calls", "Not in the cost: their usage could not be read.", "locale", "unknown", warn=1),
        ],
        [daily(label) for label in GROUPINGS],
        *([totals(label)] for label in GROUPINGS),
    ]
    return board("ledger", "exact cost", __doc__, SOURCE, [], rows).time("now-7d", "now").timezone("utc").build()
