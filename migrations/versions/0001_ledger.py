"""The ledger's tables, spelt out so that later changes to the schema module leave this step as it is."""

import uuid
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

TYPES: dict[str, Any] = {
    "name": sa.Text().with_variant(sa.Text(collation="C"), "postgresql"),
    "text": sa.Text,
    "bigint": sa.BigInteger,
    "int": sa.Integer,
    "bool": sa.Boolean,
}
TOKENS = "input_tokens cache_read_tokens cache_write_5m_tokens cache_write_1h_tokens output_tokens web_search_requests"
MONEY = "cost_micro cost_pico saved_micro saved_pico"
MEASURES = f"bigint: requests errors overloaded estimated unpriced unknown {TOKENS} {MONEY}"


def columns(*groups: str) -> list[sa.Column[Any]]:
    """Each group is `type: names`, or `type?: names` for columns that may be null."""
    found = []
    for group in groups:
        kind, names = group.split(": ")
        found += [sa.Column(name, TYPES[kind.rstrip("?")], nullable=kind.endswith("?")) for name in names.split()]
    return found


def table(name: str, key: list[str], *groups: str, unique: str = "", rowid: bool = True) -> sa.Table:
    primary = columns(*key)
    constraints = [
        sa.PrimaryKeyConstraint(*(column.name for column in primary)),
        *map(sa.UniqueConstraint, unique.split()),
    ]
    return op.create_table(name, *primary, *columns(*groups), *constraints, sqlite_with_rowid=rowid)


def index(name: str, on: str, fields: str, where: str | None = None) -> None:
    condition = sa.text(where) if where else None
    op.create_index(name, on, fields.split(), sqlite_where=condition, postgresql_where=condition)


def upgrade() -> None:
    meta = table("meta", ["name: name"], "text: value")
    first_values = {"ledger_id": str(uuid.uuid4()), "pruned_before": "0", "access_version": "0"}
    op.bulk_insert(meta, [{"name": name, "value": value} for name, value in first_values.items()])

    table(
        "calls",
        ["name: id"],
        "bigint: started_at",
        "name: key customer report_model outcome usage_basis endpoint",
        "bool: stream",
        "int?: status ttft_ms first_text_ms",
        f"bigint?: duration_ms {TOKENS} {MONEY}",
        "name?: message_id request_id requested_model model stop_reason error_type batch_id",
        "text?: tags usage lines",
    )
    index("calls_by_time", "calls", "started_at")
    index("calls_by_key", "calls", "key started_at")
    index("calls_by_customer", "calls", "customer started_at", "customer <> ''")
    index("calls_by_outcome", "calls", "outcome started_at", "outcome <> 'complete'")
    index("calls_unknown", "calls", "customer started_at", "usage_basis = 'unknown'")
    index("calls_by_message", "calls", "message_id", "message_id IS NOT NULL")
    index("calls_by_request", "calls", "request_id", "request_id IS NOT NULL")

    for name, dimensions, measures in (
        ("totals", ["name: key customer model outcome"], MEASURES),
        ("key_totals", ["name: key customer"], MEASURES),
        ("model_totals", ["name: model outcome"], MEASURES),
        ("ttft_totals", ["name: model", "int: bucket"], "bigint: requests"),
        ("line_totals", ["name: customer key model kind usage_basis", "bigint: rate"], "bigint: quantity"),
    ):
        table(name, ["bigint: span start", *dimensions], measures, rowid=False)

    key_fields = ("name?: name customer hint secret_hash", "bigint: created_at", "bigint?: revoked_at")
    table("keys", ["name: fingerprint"], *key_fields, unique="name")
    table("customers", ["name: name"], "text: markup_percent")
    table("budgets", ["name: scope subject per"], "text: limit_usd")
    table("holds", ["name: call_id"], "name: key customer", "bigint: amount_micro expires_at")
    index("holds_by_key", "holds", "key")
    index("holds_by_customer", "holds", "customer")
    batch_fields = ("name: call_id key customer", "text?: tags", "bigint: created_at", "bigint?: collected_at")
    table("batches", ["name: id"], *batch_fields)
    index("batches_outstanding", "batches", "call_id", "collected_at IS NULL")
    table("charged_results", ["name: id"], rowid=False)
    table("containers", ["name: id"], "name: key")
    table("earlier_charges", ["name: call_id", "bigint: replaced_at"], "bigint?: cost_micro cost_pico", "text?: lines")
    table("statements", ["name: customer", "bigint: month"], "bigint: closed_at", "text: markup_percent document")
