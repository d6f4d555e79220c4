"""Putting closed calls on the books: rows, rollups and what follows from them, in one transaction."""

from typing import Any

import sqlalchemy as sa
from msgspec.structs import replace

from meter.ledger import bulk, rollups
from meter.ledger.call import Call
from meter.ledger.database import Ledger, Refused, pruned_before
from meter.ledger.rows import row_of, tags_of, to_json
from meter.ledger.schema import batches, calls, charged_results, containers, holds, keys
from meter.ledger.times import DAY, SECOND
from meter.pricing.table import PriceTable

BATCH_LIFETIME = 30 * DAY
"""A batch ends within a day, and its results can be had for 29."""

_WITHOUT_HINT = sa.select(keys.c.fingerprint).where(keys.c.hint.is_(None))


def book(ledger: Ledger, prices: PriceTable, closed: list[Call], on_pruned_days: bool = False) -> list[Call]:
    """Returns the calls that were new. Booking a call again changes nothing."""
    by_id = {call.id: call for call in reversed(closed)}
    pending = _charge_to_batch_owners(ledger, list(reversed(by_id.values())))
    # Priced and summed before the transaction, to keep it short.
    rows = [row_of(call, prices) for call in pending]
    sums = rollups.sum_rows(rows)
    with ledger.writing() as connection:
        ledger.require_unmoved(connection)
        results = [call.id for call in pending if call.batch_step == "result"]
        booked = bulk.present(connection, calls.c.id, by_id) | bulk.present(connection, charged_results.c.id, results)
        if booked:
            pending = [call for call in pending if call.id not in booked]
            rows = [row for row in rows if row.id not in booked]
            sums = rollups.sum_rows(rows)
        cut = 0 if on_pruned_days else pruned_before(connection)
        # Its row may have been dropped while its sums stayed. Batch results have a record of their own.
        if any(call.started_at < cut and call.batch_step != "result" for call in pending):
            raise Refused("its day was pruned, so it may be on the books already")
        bulk.insert(connection, calls, sorted(rows))
        bulk.insert(connection, charged_results, sorted((id,) for id in results if id not in booked))
        _note_owners(connection, pending)
        _note_batches(connection, pending)
        if settled := [call.id for call in pending if call.held and call.batch_step != "created"]:
            connection.execute(holds.delete().where(holds.c.call_id.in_(settled)))
        # Last, because these are the rows that other writers wait for.
        rollups.add(connection, sums)
    return pending


def maker_of(batch: sa.Row[Any]) -> Call:
    """The call that made a batch, as far as the batch's row tells."""
    return Call(
        batch.call_id, batch.created_at, "", batch.key, None, batch.customer, tags_of(batch.tags), batch_id=batch.id
    )


def _charge_to_batch_owners(ledger: Ledger, pending: list[Call]) -> list[Call]:
    """A result belongs to the key, the customer and the moment of the call that made its batch."""
    if not (batch_ids := {call.batch_id for call in pending if call.batch_step == "result"}):
        return pending
    with ledger.reading() as connection:
        owners: dict[str | None, Call] = {
            made.id: maker_of(made) for made in connection.execute(batches.select().where(batches.c.id.in_(batch_ids)))
        }
    owners |= {call.batch_id: call for call in pending if call.batch_step == "created"}
    return [
        _as_part_of(owners.get(call.batch_id, call), call) if call.batch_step == "result" else call for call in pending
    ]


def _as_part_of(batch: Call, result: Call) -> Call:
    # Spread within the batch's second, since listings page by time and a batch can have 100,000 results.
    moment = batch.started_at - batch.started_at % SECOND + int(result.id[:8], 16) % SECOND
    return replace(result, started_at=moment, key=batch.key, customer=batch.customer, tags=batch.tags)


def _note_owners(connection: sa.Connection, new: list[Call]) -> None:
    accepted = {call.key: call for call in reversed(new) if call.key_hint and call.status == 200}
    seen = [(key, None, None, call.key_hint, None, call.started_at, None) for key, call in accepted.items()]
    bulk.insert(connection, keys, sorted(seen), "skip")
    # A key that was named by its fingerprint has had no hint.
    for key in sorted(accepted.keys() & connection.scalars(_WITHOUT_HINT)) if accepted else ():
        connection.execute(keys.update().where(keys.c.fingerprint == key).values(hint=accepted[key].key_hint))
    made = {call.container_id: call.key for call in reversed(new) if call.container_id}
    bulk.insert(connection, containers, sorted(made.items()), "skip")


def _note_batches(connection: sa.Connection, new: list[Call]) -> None:
    steps = [call for call in new if call.batch_step in ("created", "fetched", "collected")]
    for call in sorted(steps, key=lambda call: call.batch_id or ""):
        owner = {
            "call_id": call.id,
            "key": call.key,
            "customer": call.customer,
            "tags": to_json(call.tags),
            "created_at": call.started_at,
        }
        bulk.insert(connection, batches, [(call.batch_id, *owner.values(), None)], "skip")
        this_batch = batches.c.id == call.batch_id
        if call.batch_step == "created":
            connection.execute(batches.update().where(this_batch).values(owner))
            expiry = call.started_at + BATCH_LIFETIME
            connection.execute(holds.update().where(holds.c.call_id == call.id).values(expires_at=expiry))
        elif call.batch_step == "collected":
            outstanding = batches.update().where(this_batch, batches.c.collected_at.is_(None))
            connection.execute(outstanding.values(collected_at=call.started_at))
        collected = sa.select(batches.c.call_id).where(this_batch, batches.c.collected_at.is_not(None))
        connection.execute(holds.delete().where(holds.c.call_id.in_(collected)))
    # A deleted batch can no longer be collected. It stays outstanding, as it may have cost money.
    if deleted := [call.batch_id for call in new if call.batch_step == "deleted"]:
        makers = sa.select(batches.c.call_id).where(batches.c.id.in_(deleted))
        connection.execute(holds.delete().where(holds.c.call_id.in_(makers)))


def release_stale_holds(ledger: Ledger, moment: int) -> None:
    """Holds that have expired, or that were committed only after their call was booked."""
    booked = sa.exists().where(calls.c.id == holds.c.call_id, calls.c.batch_id.is_(None))
    with ledger.reading() as connection:
        stale = connection.scalars(sa.select(holds.c.call_id).where((holds.c.expires_at <= moment) | booked)).all()
    if stale:
        with ledger.writing() as connection:
            connection.execute(holds.delete().where(holds.c.call_id.in_(stale[:10_000])))
