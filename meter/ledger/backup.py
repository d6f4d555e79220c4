"""Copying a SQLite ledger while it is in use."""

import os
import tempfile
from pathlib import Path

from sqlalchemy import exc

from meter.errors import MeterError
from meter.ledger.database import Ledger


def back_up(ledger: Ledger, path: Path) -> None:
    """The copy is of one moment, only its owner can read it, and it has its name only once it is whole."""
    if not ledger.is_sqlite:
        raise MeterError("this ledger is on PostgreSQL; back it up with `pg_dump --format=custom --file=FILE URL`")
    if os.path.lexists(path):
        raise MeterError(f"{path} is already there; name a new file")
    try:
        with tempfile.NamedTemporaryFile(dir=path.parent, prefix=f".{path.name}.", delete=False) as draft:
            try:
                with ledger.engine.connect() as connection:
                    connection.exec_driver_sql("VACUUM INTO ?", (draft.name,))
                os.fsync(draft.fileno())
                os.rename(draft.name, path)
            finally:
                Path(draft.name).unlink(missing_ok=True)
    except OSError as error:
        raise MeterError(f"cannot write {path}: {error.strerror}") from None
    except exc.DBAPIError as error:
        raise MeterError(f"cannot copy {ledger.address} to {path}: {error.orig}") from None
