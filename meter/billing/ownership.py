"""Which key a batch or a container belongs to."""

from collections.abc import Collection

import sqlalchemy as sa

from meter.ledger.booking import maker_of
from meter.ledger.call import Call
from meter.ledger.database import Ledger
from meter.ledger.schema import batches, containers, keys


def batch_owner(ledger: Ledger, batch_id: str) -> tuple[str, bool] | None:
    """The key, and whether all the results are charged."""
    with ledger.reading() as connection:
        batch = connection.execute(batches.select().where(batches.c.id == batch_id)).first()
    return (batch.key, batch.collected_at is not None) if batch else None


def owns_containers(ledger: Ledger, key: str, ids: Collection[str]) -> bool:
    owned = sa.select(sa.func.count()).where(containers.c.id.in_(ids), containers.c.key == key)
    with ledger.reading() as connection:
        return connection.scalar(owned) == len(ids)


def uncollected_batches(ledger: Ledger, since: int) -> list[Call]:
    """Those that issued keys made, each as the call that made it."""
    query = (
        batches.select()
        .join(keys, keys.c.fingerprint == batches.c.key)
        .where(batches.c.collected_at.is_(None), batches.c.created_at >= since, keys.c.secret_hash.is_not(None))
    )
    with ledger.reading() as connection:
        return [maker_of(row) for row in connection.execute(query.order_by(batches.c.created_at))]
