"""Building a month's ledger. A small one is booked call by call; a large one repeats its first day in SQL."""

import contextlib
import shutil
import sys
from datetime import date
from functools import cached_property

import sqlalchemy as sa

from benchmarks import ledger_traffic as traffic
from meter.billing import budgets, customers, keys
from meter.ledger import schema
from meter.ledger.booking import book
from meter.ledger.books import Books
from meter.ledger.report import report
from meter.ledger.rollups import BY_KEY, MONTH, ROLLUPS
from meter.ledger.selection import Selection
from meter.ledger.times import DAY, start_of_day
from tests.support.meter import Meter
from tests.support.postgres import Postgres

# New York's clocks change in this month.
SINCE = start_of_day(date(2026, 11, 1))
DAYS = 30
UNTIL = SINCE + DAYS * DAY
MOST_BOOKED = 300_000

_TIME_PART_OF_ID = {
    "sqlite": "printf('%08x-%04x', {ms} >> 16, {ms} & 65535)",
    "postgresql": "lpad(to_hex({ms} >> 16), 8, '0') || '-' || lpad(to_hex({ms} & 65535), 4, '0')",
}


@contextlib.contextmanager
def postgres_in(home):
    """A server with default settings, whose files stay in `home` for the next run."""
    server = Postgres()
    server.stop()
    if home.exists():
        server.remove()
    else:
        shutil.move(server.folder, home)
    server.folder = home
    server.start()
    try:
        yield server
    finally:
        server.stop()


class Month:
    def __init__(self, folder, database):
        self.books, self.meter = Books(folder, database), Meter(folder, database)
        self.ledger = self.books.ledger

    @cached_property
    def calls(self):
        return report(self.ledger, Selection(SINCE, UNTIL)).total["requests"]


def month_in(folder, count, server=None):
    """It is built unless an earlier run finished doing so."""
    built = folder / "built"
    if built.exists():
        return Month(folder, server and server.url(built.read_text()))
    print(f"Building a ledger of {count:,} calls in {folder}", file=sys.stderr)
    shutil.rmtree(folder, ignore_errors=True)
    month = Month(folder, server and server.new_database())
    month.ledger.prepare()
    _open_accounts(month.ledger)
    if count <= MOST_BOOKED:
        _book(month.books, UNTIL, count)
    else:
        _book(month.books, SINCE + DAY, -(-count // DAYS))
        _repeat_first_day(month.ledger)
    settle(month.ledger)
    built.write_text(month.ledger.url.database)
    return month


def settle(ledger):
    """Do now what the database would soon do by itself, in the middle of a measurement."""
    with ledger.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        for statement in ["PRAGMA wal_checkpoint(TRUNCATE)"] if ledger.is_sqlite else ["VACUUM ANALYZE", "CHECKPOINT"]:
            connection.exec_driver_sql(statement).close()


def warm_message_index(ledger):
    """Each new call lands on a random page of it, so on a ledger in use it is in the system's cache."""
    with ledger.reading() as connection:
        if not ledger.is_sqlite:
            connection.exec_driver_sql("SET LOCAL enable_seqscan = off")
        connection.execute(sa.select(sa.func.count()).where(schema.calls.c.message_id > ""))


def drop_later_calls(ledger):
    with ledger.writing() as connection:
        connection.execute(schema.calls.delete().where(schema.calls.c.started_at >= UNTIL))
        for rollup in ROLLUPS:
            table = rollup.table
            connection.execute(table.delete().where(table.c.span.in_(rollup.spans), table.c.start >= UNTIL))


def _open_accounts(ledger):
    for number, key in enumerate(traffic.KEYS):
        keys.name_by_fingerprint(ledger, key, f"key-{number:03d}", traffic.customer_of(number) or None)
    customers.set_markup(ledger, "customer-00", "20")
    budgets.set_budget(ledger, "key", "key-000", "day", "1000000")
    budgets.set_budget(ledger, "customer", "customer-00", "month", "1000000")


def _book(books, until, count):
    for batch in traffic.in_batches(traffic.calls(SINCE, until, count), 5_000):
        book(books.ledger, books.prices, batch)


def _repeat_first_day(ledger):
    calls = schema.calls
    with ledger.writing() as connection:
        for index in calls.indexes:
            index.drop(connection)
    for day in range(1, DAYS):
        time_part = _TIME_PART_OF_ID[ledger.url.get_backend_name()].format(ms=f"((started_at + {day * DAY}) / 1000)")
        changed = {
            "id": f"{time_part} || substr(id, 14)",
            "started_at": f"started_at + {day * DAY}",
            "message_id": f"substr(message_id, 1, 26) || 'x' || '{chr(ord('A') + day)}'",
            "request_id": f"'req_011C' || {time_part} || substr(id, 30)",
        }
        with ledger.writing() as connection:
            _copy(connection, calls, changed, f"id BETWEEN '0' AND '{_first_id_of(SINCE + DAY)}'")
            for rollup in ROLLUPS:
                spans = ", ".join(str(span) for span in rollup.spans if span != MONTH)
                first_day = f"span IN ({spans}) AND start < {SINCE + DAY}"
                _copy(connection, rollup.table, {"start": f"start + {day * DAY}"}, first_day)
    with ledger.writing() as connection:
        table = BY_KEY.table
        whole_month = {name: table.c[name] * DAYS for name in schema.MEASURES}
        connection.execute(table.update().where(table.c.span == MONTH).values(whole_month))
    for index in calls.indexes:
        with ledger.writing() as connection:
            index.create(connection)


def _first_id_of(moment):
    digits = f"{moment // 1000:012x}"
    return f"{digits[:8]}-{digits[8:]}"


def _copy(connection, table, changed, where):
    values = ", ".join(changed.get(column.name, f'"{column.name}"') for column in table.c)
    connection.execute(sa.text(f"INSERT INTO {table.name} SELECT {values} FROM {table.name} WHERE {where}"))
