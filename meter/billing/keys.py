"""Keys: how one is recognised without being kept, and issuing, naming and revoking them."""

import hashlib
import re
import secrets
import uuid
from typing import Any

import sqlalchemy as sa

from meter.billing.names import checked_name
from meter.errors import BadInput, MeterError, NotFound
from meter.ledger import bulk
from meter.ledger.database import Ledger, write_meta
from meter.ledger.schema import keys
from meter.ledger.selection import FINGERPRINT
from meter.ledger.times import now, rfc3339

KEY_FIELDS = ("name", "fingerprint", "hint", "customer", "status", "created_at")
FINGERPRINT_LENGTH = 16

# The Console's style of hint, given only where at least 32 characters stay hidden.
_HINT = re.compile(rb"((?:sk-(?:[a-z]{2,5}\d{0,2}-){0,2})?+[!-~]{3})[!-~]{32,}([!-~]{4})")


def digest(secret: bytes) -> str:
    """Its first `FINGERPRINT_LENGTH` characters are the key's fingerprint."""
    return hashlib.sha256(secret).hexdigest()


def hint(secret: bytes) -> str | None:
    parts = _HINT.fullmatch(secret)
    return (parts[1] + b"..." + parts[2]).decode() if parts else None


def create(ledger: Ledger, name: str, customer: str | None) -> str:
    """Issue a key. This is the only time that it is known."""
    secret = f"sk-meter-{secrets.token_hex(24)}"
    hashed = digest(secret.encode())
    _save(ledger, hashed[:FINGERPRINT_LENGTH], name, customer, hint=hint(secret.encode()), secret_hash=hashed)
    return secret


def name_by_secret(ledger: Ledger, secret: bytes, name: str, customer: str | None) -> str:
    if len(secret.split()) != 1:
        raise MeterError("standard input must hold one key and nothing else")
    fingerprint = digest(secret.strip())[:FINGERPRINT_LENGTH]
    _save(ledger, fingerprint, name, customer, hint=hint(secret.strip()))
    return fingerprint


def name_by_fingerprint(ledger: Ledger, typed: str, name: str, customer: str | None) -> str:
    if not FINGERPRINT.fullmatch(fingerprint := typed.strip().lower()):
        raise MeterError("a fingerprint is 16 hex digits, as reports show it; to give the key itself, pipe it to `-`")
    _save(ledger, fingerprint, name, customer)
    return fingerprint


def revoke(ledger: Ledger, name: str) -> None:
    name = checked_name("name", name)
    with ledger.writing() as connection:
        announce_change(connection)
        key = connection.execute(keys.select().where((keys.c.name == name) | (keys.c.fingerprint == name))).first()
        if key is None:
            raise NotFound("no key has that name; `meter keys list` shows them")
        if key.secret_hash is None:
            raise MeterError(f"{name} is a caller's own key, so only its issuer can revoke it")
        this_key = keys.c.fingerprint == key.fingerprint
        connection.execute(keys.update().where(this_key).values(revoked_at=key.revoked_at or now()))


def list_keys(ledger: Ledger) -> list[dict[str, Any]]:
    with ledger.reading() as connection:
        found = connection.execute(keys.select().order_by(keys.c.name.nulls_last(), keys.c.fingerprint)).all()
    return [
        {name: getattr(key, name, None) for name in KEY_FIELDS}
        | {
            "status": "revoked" if key.revoked_at else "issued" if key.secret_hash else "own",
            "created_at": rfc3339(key.created_at),
        }
        for key in found
    ]


def announce_change(connection: sa.Connection) -> None:
    """Make every tap load the keys and budgets again. Called first, it also puts such changes in one queue."""
    write_meta(connection, "access_version", uuid.uuid4().hex)


def _save(ledger: Ledger, fingerprint: str, name: str, customer: str | None, **fields: str | None) -> None:
    fields["name"] = name = checked_name("name", name)
    if FINGERPRINT.fullmatch(name.lower()) or (name.startswith("sk-") and len(name) > 30):
        raise BadInput("name", "must not look like a fingerprint or a key")
    if customer is not None:
        fields["customer"] = checked_name("customer", customer) if customer else None
    with ledger.writing() as connection:
        announce_change(connection)
        if connection.scalar(sa.select(keys.c.name).where(keys.c.name == name, keys.c.fingerprint != fingerprint)):
            raise BadInput("name", f"another key is already named {name!r}")
        bulk.insert(connection, keys, [(fingerprint, None, None, None, None, now(), None)], "skip")
        connection.execute(keys.update().where(keys.c.fingerprint == fingerprint).values(fields))
