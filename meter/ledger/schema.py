"""The ledger's tables.

Times are microseconds since 1970. An amount is `*_micro` micro-dollars plus `*_pico` pico-dollars:
summed apart, the two stay exact in 64 bits. A key or customer that a call lacks is the empty string.
"""

from typing import Any

from sqlalchemy import BigInteger, Boolean, Column, Index, Integer, MetaData, PrimaryKeyConstraint, Table, Text, text

REVISION = "0002"

TOKEN_FIELDS = (
    "input_tokens",
    "cache_read_tokens",
    "cache_write_5m_tokens",
    "cache_write_1h_tokens",
    "output_tokens",
    "web_search_requests",
)
COUNT_FIELDS = ("requests", "errors", "overloaded", "estimated", "unpriced", "unknown")
MONEY_FIELDS = ("cost_micro", "cost_pico", "saved_micro", "saved_pico")
MEASURES = (*COUNT_FIELDS, *TOKEN_FIELDS, *MONEY_FIELDS)

# Byte order is the fastest to index, and the same on both databases.
Name = Text().with_variant(Text(collation="C"), "postgresql")

metadata = MetaData()


def _required(kind: Any, *names: str) -> list[Column[Any]]:
    return [Column(name, kind, nullable=False) for name in names]


def _optional(kind: Any, *names: str) -> list[Column[Any]]:
    return [Column(name, kind) for name in names]


def _partial_index(name: str, where: str, *columns: str) -> Index:
    return Index(name, *columns, sqlite_where=text(where), postgresql_where=text(where))


def _rollup(name: str, dimensions: list[Column[Any]], measures: tuple[str, ...]) -> Table:
    """Sums over the calls that started in the `span` microseconds from `start`."""
    key = PrimaryKeyConstraint("span", "start", *(column.name for column in dimensions))
    columns = (*_required(BigInteger, "span", "start"), *dimensions, *_required(BigInteger, *measures))
    return Table(name, metadata, *columns, key, sqlite_with_rowid=False)


# `ledger_id`, `pruned_before`, `access_version` (it changes with every key and budget), `moved_to`, `last_rebuild`.
meta = Table("meta", metadata, Column("name", Name, primary_key=True), Column("value", Text, nullable=False))

calls = Table(
    "calls",
    metadata,
    Column("id", Name, primary_key=True),
    *_required(BigInteger, "started_at"),
    *_required(Name, "key", "customer", "report_model", "outcome", "usage_basis", "endpoint"),
    *_required(Boolean, "stream"),
    *_optional(Integer, "status", "ttft_ms", "first_text_ms"),
    *_optional(BigInteger, "duration_ms", *TOKEN_FIELDS, *MONEY_FIELDS),
    *_optional(Name, "message_id", "request_id", "requested_model", "model", "stop_reason", "error_type", "batch_id"),
    *_optional(Text, "tags", "usage", "lines"),
    Index("calls_by_time", "started_at"),
    Index("calls_by_key", "key", "started_at"),
    _partial_index("calls_by_customer", "customer <> ''", "customer", "started_at"),
    _partial_index("calls_by_outcome", "outcome <> 'complete'", "outcome", "started_at"),
    _partial_index("calls_unknown", "usage_basis = 'unknown'", "customer", "started_at"),
    _partial_index("calls_by_message", "message_id IS NOT NULL", "message_id"),
    _partial_index("calls_by_request", "request_id IS NOT NULL", "request_id"),
)

totals = _rollup("totals", _required(Name, "key", "customer", "model", "outcome"), MEASURES)
key_totals = _rollup("key_totals", _required(Name, "key", "customer"), MEASURES)
model_totals = _rollup("model_totals", _required(Name, "model", "outcome"), MEASURES)
ttft_totals = _rollup("ttft_totals", [*_required(Name, "model"), *_required(Integer, "bucket")], ("requests",))
# Lines of priced calls only. `model` is the line's own, in the price table's name; `rate` is in pico-dollars.
line_totals = _rollup(
    "line_totals",
    [*_required(Name, "customer", "key", "model", "kind", "usage_basis"), *_required(BigInteger, "rate")],
    ("quantity",),
)

# Every key that the upstream has accepted, and every named one. Only issued keys have a `secret_hash`.
keys = Table(
    "keys",
    metadata,
    Column("fingerprint", Name, primary_key=True),
    Column("name", Name, unique=True),
    *_optional(Name, "customer", "hint", "secret_hash"),
    *_required(BigInteger, "created_at"),
    *_optional(BigInteger, "revoked_at"),
)

# Decimal amounts that are never summed in SQL are stored as text.
customers = Table("customers", metadata, Column("name", Name, primary_key=True), *_required(Text, "markup_percent"))

# `scope` is `key` (and `subject` a fingerprint) or `customer`.
budgets = Table(
    "budgets",
    metadata,
    *_required(Name, "scope", "subject", "per"),
    *_required(Text, "limit_usd"),
    PrimaryKeyConstraint("scope", "subject", "per"),
)

holds = Table(
    "holds",
    metadata,
    Column("call_id", Name, primary_key=True),
    *_required(Name, "key", "customer"),
    *_required(BigInteger, "amount_micro", "expires_at"),
    Index("holds_by_key", "key"),
    Index("holds_by_customer", "customer"),
)

# `call_id` is the call that made the batch or, if meter did not see that, the first that fetched its results.
batches = Table(
    "batches",
    metadata,
    Column("id", Name, primary_key=True),
    *_required(Name, "call_id", "key", "customer"),
    *_optional(Text, "tags"),
    *_required(BigInteger, "created_at"),
    *_optional(BigInteger, "collected_at"),
    _partial_index("batches_outstanding", "collected_at IS NULL", "call_id"),
)

# It outlives the pruning of calls, so that no download charges a result again.
charged_results = Table("charged_results", metadata, Column("id", Name, primary_key=True), sqlite_with_rowid=False)

containers = Table("containers", metadata, Column("id", Name, primary_key=True), *_required(Name, "key"))

# What a call was charged before each repricing.
earlier_charges = Table(
    "earlier_charges",
    metadata,
    *_required(Name, "call_id"),
    *_required(BigInteger, "replaced_at"),
    *_optional(BigInteger, "cost_micro", "cost_pico"),
    *_optional(Text, "lines"),
    PrimaryKeyConstraint("call_id", "replaced_at"),
)

# Closed statements. `month` is the start of a UTC month, and `document` is JSON.
statements = Table(
    "statements",
    metadata,
    *_required(Name, "customer"),
    *_required(BigInteger, "month", "closed_at"),
    *_required(Text, "markup_percent", "document"),
    PrimaryKeyConstraint("customer", "month"),
)
