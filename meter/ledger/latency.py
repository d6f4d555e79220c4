"""Percentiles of the time to first token."""

from collections import Counter
from dataclasses import dataclass

import sqlalchemy as sa

from meter.ledger.database import Ledger, pruned_before
from meter.ledger.rollups import TTFT, bucket_start_ms, ttft_bucket
from meter.ledger.schema import calls
from meter.ledger.selection import Selection
from meter.ledger.spans import ROWS, cover, in_piece, range_with_calls

MAX_ROWS = 20_000


@dataclass(frozen=True)
class Latency:
    """Within the width of a bucket, which is 9%."""

    p50_ms: int | None
    p95_ms: int | None
    streams: int
    partial: bool
    """Some calls were not read: they are pruned, or older than the newest `MAX_ROWS` under a filter."""


def first_token_latency(ledger: Ledger, selection: Selection) -> Latency:
    """The buckets are kept by model, so any other filter reads rows."""
    counts: Counter[int] = Counter()
    partial = False
    with ledger.reading() as connection:
        selection = selection.or_this_month().resolved(connection)
        spans = TTFT.spans if set(selection.filters) <= {"model"} and not selection.tags else ()
        for span, since, until in cover(*range_with_calls(connection, selection), spans):
            where = in_piece(TTFT.table, span, since, until)
            if span == ROWS:
                rows = sa.select(calls.c.ttft_ms).where(*where, *selection.on_rows(connection))
                newest = connection.scalars(rows.order_by(calls.c.started_at.desc()).limit(MAX_ROWS)).all()
                counts.update(ttft_bucket(wait) for wait in newest if wait is not None)
                partial |= len(newest) == MAX_ROWS or since < pruned_before(connection)
            else:
                buckets = sa.select(TTFT.table.c.bucket, sa.func.sum(TTFT.table.c.requests))
                buckets = buckets.where(*where, *selection.on_rollup(TTFT.table)).group_by(TTFT.table.c.bucket)
                counts.update({bucket: int(count) for bucket, count in connection.execute(buckets)})
    return Latency(_percentile(counts, 0.5), _percentile(counts, 0.95), counts.total(), partial)


def _percentile(counts: Counter[int], share: float) -> int | None:
    rank = counts.total() * share
    for bucket, count in sorted((+counts).items()):
        if rank <= count:
            return round(bucket_start_ms(bucket + rank / count))
        rank -= count
    return None
