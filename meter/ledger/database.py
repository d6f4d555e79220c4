"""Reaching the ledger, on SQLite or PostgreSQL."""

import contextlib
import os
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy import exc

from meter.errors import MeterError
from meter.ledger import schema

LOCK_WAIT_SECONDS = 10
_MIGRATION_LOCK = 0x6D65746572
_META = sa.select(schema.meta.c.value).where(schema.meta.c.name == sa.bindparam("name"))

# A peer that vanishes is noticed in half a minute, and not after TCP's quarter of an hour.
_POSTGRES_DEFAULTS = {
    "connect_timeout": "5",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "4",
    "tcp_user_timeout": "30000",
    "application_name": "meter",
    "client_encoding": "utf8",
}
# The journal is deleted on the word of a commit; and a frozen meter must not hold locks that others need.
_POSTGRES_WRITE_SETTINGS = (
    "SELECT set_config('idle_in_transaction_session_timeout', '30s', true), set_config('synchronous_commit', "
    "coalesce(nullif(current_setting('synchronous_commit'), 'off'), 'on'), true)"
)


class Unavailable(MeterError):
    """The database cannot be used now; the same work may succeed later."""


class Refused(MeterError):
    """The database is up, and will not take this data."""


def parse_url(text: str) -> sa.URL:
    try:
        url = sa.make_url(text.strip())
    except exc.ArgumentError, ValueError:
        url = sa.URL.create("unreadable")
    backend = url.get_backend_name().lower()
    if backend in ("postgresql", "postgres"):
        return url.set(drivername="postgresql+psycopg")
    if backend == "sqlite" and url.database and url.database != ":memory:":
        return sqlite_url(Path(url.database))
    raise MeterError("the database URL must look like postgresql://user:password@host/name or sqlite:///path/to/file")


def sqlite_url(path: Path) -> sa.URL:
    return sa.URL.create("sqlite", database=str(path.expanduser().absolute()))


class Ledger:
    """Opens no connection until it is used."""

    def __init__(self, url: sa.URL) -> None:
        self.url = url
        self._inode = 0
        self.is_sqlite = url.get_backend_name() == "sqlite"
        bare = sa.URL.create(url.get_backend_name(), url.username, None, url.host, url.port, url.database)
        self.address = str(url.database) if self.is_sqlite else bare.render_as_string()
        options: dict[str, Any] = {"hide_parameters": True, "pool_size": 4, "max_overflow": 12}
        if self.is_sqlite:
            connect_args = {"timeout": LOCK_WAIT_SECONDS, "isolation_level": None, "check_same_thread": False}
            self.engine = sa.create_engine(url, connect_args=connect_args, **options)
            sa.event.listen(self.engine, "do_connect", self._create_privately)
            sa.event.listen(self.engine, "connect", _set_up_sqlite)
        else:
            with_defaults = url.set(query={**_POSTGRES_DEFAULTS, **url.query})
            # A prepared plan made for a small ledger would be kept as it grew.
            connect_args = {"prepare_threshold": None}
            self.engine = sa.create_engine(with_defaults, connect_args=connect_args, pool_pre_ping=True, **options)

    @property
    def is_absent(self) -> bool:
        """Whether using it would make a new SQLite file."""
        return self.is_sqlite and not os.path.exists(self.address)

    def reading(self) -> contextlib.AbstractContextManager[sa.Connection]:
        """A transaction that sees the ledger as of one moment."""
        return self._transaction("BEGIN" if self.is_sqlite else "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")

    def writing(self) -> contextlib.AbstractContextManager[sa.Connection]:
        """A transaction that is durable once the block ends. On SQLite it excludes every other writer."""
        return self._transaction("BEGIN IMMEDIATE" if self.is_sqlite else _POSTGRES_WRITE_SETTINGS)

    def prepare(self) -> str:
        """Bring the schema up to date, and return the ledger's id."""
        if (revision := self.revision()) != schema.REVISION:
            self._migrate(revision)
        with self.reading() as connection:
            self.require_unmoved(connection, MeterError)
            return read_meta(connection, "ledger_id")

    def revision(self) -> str | None:
        """None if the database holds no ledger."""
        with self.reading() as connection:
            has_version = sa.inspect(connection).has_table("alembic_version")
            return connection.scalar(sa.text("SELECT version_num FROM alembic_version")) if has_version else None

    def require_unmoved(self, connection: sa.Connection, failure: type[MeterError] = Unavailable) -> None:
        if self.is_sqlite and (moved_to := connection.scalar(_META, {"name": "moved_to"})):
            raise failure(f"the ledger at {self.address} was moved to {moved_to}; name that with --database")

    def close(self) -> None:
        self.engine.dispose()
        self._inode = 0

    @contextlib.contextmanager
    def _transaction(self, opening: str) -> Iterator[sa.Connection]:
        try:
            with self.engine.begin() as connection:
                if self.is_sqlite:
                    self._require_same_file()
                connection.exec_driver_sql(opening)
                yield connection
        except (exc.DBAPIError, exc.TimeoutError) as error:
            cause = getattr(error, "orig", error)
            said = str(cause).strip().partition("\n")[0].rpartition("failed: ")[2]
            # PostgreSQL's class 54 is a value past a limit, and P0 is an exception raised by a trigger.
            about_data = str(getattr(cause, "sqlstate", "")).startswith(("54", "P0"))
            if about_data or isinstance(error, exc.DataError | exc.IntegrityError):
                raise Refused(f"the database at {self.address} refused the data: {said}") from error
            raise Unavailable(f"cannot use the database at {self.address}: {said}") from error

    def _require_same_file(self) -> None:
        """SQLite would go on committing to a file that has been deleted, and the journal would be dropped for it."""
        try:
            inode = os.stat(self.address).st_ino
        except FileNotFoundError:
            inode = -1
        self._inode = self._inode or inode
        if inode != self._inode:
            raise Unavailable(f"the database at {self.address} was deleted or replaced while in use; restart meter")

    def _migrate(self, revision: str | None) -> None:
        # Imported here, as it would add a tenth of a second to every command.
        from alembic import command, config, script

        settings = config.Config()
        package = Path(__file__).parent.parent
        installed, checked_out = package / "migrations", package.parent / "migrations"
        settings.set_main_option("script_location", str(installed if installed.is_dir() else checked_out))
        known = {step.revision for step in script.ScriptDirectory.from_config(settings).walk_revisions()}
        if revision is not None and revision not in known:
            raise MeterError(f"the ledger at {self.address} was written by a newer meter; upgrade this one")
        with self.writing() as connection:
            if not self.is_sqlite:
                connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
            settings.attributes["connection"] = connection
            command.upgrade(settings, "head")

    def _create_privately(self, *_: object) -> None:
        # If this fails for any reason but the file being there, SQLite will name the reason.
        with contextlib.suppress(OSError):
            os.close(os.open(self.address, os.O_CREAT | os.O_EXCL, 0o600))


def _set_up_sqlite(connection: sqlite3.Connection, _: object) -> None:
    connection.executescript(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA cache_size = -32768;"
        "PRAGMA wal_autocheckpoint = 8192; PRAGMA journal_size_limit = 67108864; PRAGMA temp_store = MEMORY"
    )


def read_meta(connection: sa.Connection, name: str) -> str:
    return str(connection.execute(_META, {"name": name}).scalar_one())


def write_meta(connection: sa.Connection, name: str, value: str) -> None:
    connection.execute(schema.meta.update().where(schema.meta.c.name == name).values(value=value))


def pruned_before(connection: sa.Connection) -> int:
    """Calls that started before this moment are left only in the rollups. 0 if nothing was pruned."""
    return int(read_meta(connection, "pruned_before"))
