import os
from pathlib import Path

from alembic import context
from sqlalchemy import Connection

from meter.ledger.books import Books
from meter.ledger.schema import metadata


def migrate(connection: Connection) -> None:
    context.configure(connection=connection, target_metadata=metadata)
    with context.begin_transaction():
        context.run_migrations()


if given := context.config.attributes.get("connection"):
    migrate(given)
else:
    data_dir = os.environ.get("METER_DATA_DIR")
    books = Books(Path(data_dir) if data_dir else None, os.environ.get("METER_DATABASE"))
    with books.ledger.writing() as connection:
        migrate(connection)
