"""Views for Grafana and BI tools, with names, timestamps and dollars. docs/monitoring.md describes them."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

HOUR = 3600 * 10**6
DAY = 24 * HOUR
READER = "meter_read"
TOKENS = "input_tokens cache_read_tokens cache_write_5m_tokens cache_write_1h_tokens output_tokens web_search_requests"
WHO = "coalesce(k.name, nullif(t.key, '')) AS key, nullif(t.customer, '') AS customer"
NAMES = "LEFT JOIN keys k ON k.fingerprint = t.key"


def dollars(amount: str) -> str:
    """PostgreSQL reads these literals as NUMERIC, so the sum is exact. SQLite has only floats."""
    return f"t.{amount}_micro * 0.000001 + t.{amount}_pico * 0.000000000001"


def moment(column: str) -> str:
    if op.get_bind().dialect.name == "sqlite":
        return f"strftime('%Y-%m-%d %H:%M:%f', {column} / 1000000.0, 'unixepoch')"
    return f"timestamptz 'epoch' + {column} * interval '1 microsecond'"


def usage(period: str, span: int) -> str:
    """Rollups hold 0 where nothing is known, which a view must not show as a figure."""
    tokens = ", ".join(f"CASE WHEN t.requests > t.unknown THEN t.{name} END AS {name}" for name in TOKENS.split())
    priced = "t.requests > t.unknown + t.unpriced"
    return f"""
        SELECT {moment("t.start")} AS {period}, t.start AS start_us, {WHO}, nullif(t.model, '') AS model, t.outcome,
            t.requests, t.errors, t.overloaded, t.estimated, t.unpriced, t.unknown, {tokens},
            CASE WHEN {priced} THEN {dollars("cost")} END AS cost_usd,
            CASE WHEN {priced} THEN {dollars("saved")} END AS cache_savings_usd
        FROM totals t {NAMES} WHERE t.span = {span} AND t.requests > 0"""


def upgrade() -> None:
    views = {
        "usage_by_hour": usage("hour", HOUR),
        "usage_by_day": usage("day", DAY),
        "charges_by_day": f"""
            SELECT {moment("t.start")} AS day, t.start AS start_us, {WHO}, t.model, t.kind, t.usage_basis, t.quantity,
                t.rate * CASE t.kind WHEN 'web_search' THEN 0.000000000001 ELSE 0.000001 END AS rate_usd,
                t.rate * 0.000000000001 * t.quantity AS cost_usd
            FROM line_totals t {NAMES} WHERE t.span = {DAY} AND t.quantity > 0""",
        "call_details": f"""
            SELECT t.id, {moment("t.started_at")} AS started_at, t.started_at AS start_us, {WHO},
                nullif(t.report_model, '') AS model, t.requested_model, t.endpoint, t.stream, t.status, t.outcome,
                t.stop_reason, t.error_type, t.usage_basis, {", ".join(f"t.{name}" for name in TOKENS.split())},
                {dollars("cost")} AS cost_usd, {dollars("saved")} AS cache_savings_usd,
                t.ttft_ms, t.first_text_ms, t.duration_ms, t.message_id, t.request_id, t.batch_id, t.tags
            FROM calls t {NAMES}""",
    }
    connection = op.get_bind()
    for name, query in views.items():
        connection.exec_driver_sql(f"CREATE VIEW {name} AS {query}")
    # The stack makes this role before any view exists. It gets the views alone, and so no key's hash.
    has_reader = sa.text(f"SELECT 1 FROM pg_roles WHERE rolname = '{READER}'")
    if connection.dialect.name == "postgresql" and connection.scalar(has_reader):
        op.execute(f"GRANT SELECT ON {', '.join(views)} TO {READER}")
