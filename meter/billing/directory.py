"""The keys and budgets that a tap keeps at hand, so that it waits on no database to know a caller."""

import contextlib
import logging
import threading

import msgspec
import sqlalchemy as sa

from meter.ledger.books import Books
from meter.ledger.database import Unavailable
from meter.ledger.schema import budgets, keys, meta

POLL_SECONDS = 0.5

log = logging.getLogger(__name__)


class KnownKey(msgspec.Struct, gc=False):
    name: str
    customer: str | None
    secret_hash: str | None
    """Set for an issued key that is not revoked."""


class Snapshot(msgspec.Struct):
    database: str | None = None
    ledger: str | None = None
    version: str | None = None
    """None until the ledger, or a saved copy, has been read."""
    keys: dict[str, KnownKey] = {}
    budgeted_keys: frozenset[str] = frozenset()
    budgeted_customers: frozenset[str] = frozenset()


class Directory:
    """`known` follows the ledger. A copy in the data folder serves a tap that starts during an outage."""

    def __init__(self, books: Books) -> None:
        self.known = Snapshot()
        self._books = books
        self._tried = threading.Event()
        with contextlib.suppress(OSError, ValueError):
            saved = msgspec.json.decode(books.folder.known_keys.read_bytes(), type=Snapshot)
            binding = books.folder.binding()
            if binding and binding.names(saved.database, saved.ledger):
                self.known = saved

    def start(self, stop: threading.Event) -> None:
        """Gives the ledger a moment to answer first, since the saved copy may be old."""
        threading.Thread(target=self._poll, args=(stop,), name="directory", daemon=True).start()
        self._tried.wait(1)

    def _poll(self, stop: threading.Event) -> None:
        saved = self.known
        while True:
            try:
                self._refresh()
                if saved is not self.known:
                    self._books.folder.replace(self._books.folder.known_keys, msgspec.json.encode(self.known))
                    saved = self.known
            except Unavailable, OSError:
                pass  # The bookkeeper and the journal report these.
            except Exception:
                log.exception("cannot load the keys")
            self._tried.set()
            if stop.wait(POLL_SECONDS):
                return

    def _refresh(self) -> None:
        with self._books.ledger.reading() as connection:
            facts = dict(connection.execute(sa.select(meta.c.name, meta.c.value)).all())
            whose = (self._books.database, facts["ledger_id"], facts["access_version"])
            if whose == (self.known.database, self.known.ledger, self.known.version):
                return
            named = connection.execute(keys.select().where(keys.c.name.is_not(None)))
            known = {
                key.fingerprint: KnownKey(key.name, key.customer, None if key.revoked_at else key.secret_hash)
                for key in named
            }
            limited = connection.execute(sa.select(budgets.c.scope, budgets.c.subject)).all()
            by_key, by_customer = (
                frozenset(subject for scope, subject in limited if scope == wanted) for wanted in ("key", "customer")
            )
            self.known = Snapshot(*whose, known, by_key, by_customer)
