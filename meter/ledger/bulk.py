"""Many rows in one statement, by the fastest means that each database has."""

from collections.abc import Collection, Sequence
from functools import cache
from typing import Any, Literal

import msgspec
import sqlalchemy as sa

OnConflict = Literal["fail", "skip", "add", "replace"]


def insert(
    connection: sa.Connection,
    table: sa.Table,
    rows: Sequence[tuple[Any, ...]],
    on_conflict: OnConflict = "fail",
    only: tuple[str, ...] = (),
) -> None:
    """Rows hold every column in order. Sort those that may conflict, so that writers cannot deadlock.

    `only` names the columns that a conflict changes. SQLite then leaves the indexes of the others alone.
    """
    if not rows:
        return
    if connection.dialect.name == "sqlite":
        connection.exec_driver_sql(_insert_sql(table, True, on_conflict, only), list(rows))
    else:
        connection.exec_driver_sql(_insert_sql(table, False, on_conflict, only), (_json(rows),))


def present(connection: sa.Connection, column: sa.Column[Any], values: Collection[str]) -> set[str]:
    """Those of `values` that a text column holds."""
    if not values:
        return set()
    if connection.dialect.name == "sqlite":
        wanted = "IN (SELECT value FROM json_each(?))"
    else:
        wanted = "= ANY (ARRAY(SELECT json_array_elements_text(%s::json)))"
    sql = f'SELECT "{column.name}" FROM {column.table.name} WHERE "{column.name}" {wanted}'
    return set(connection.exec_driver_sql(sql, (_json(list(values)),)).scalars())


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()


@cache
def _insert_sql(table: sa.Table, sqlite: bool, on_conflict: OnConflict, only: tuple[str, ...]) -> str:
    if sqlite:
        source = f"VALUES ({', '.join('?' * len(table.c))})"
    else:
        fields = (f"(r ->> {index})::{column.type.compile()}" for index, column in enumerate(table.c))
        source = f"SELECT {', '.join(fields)} FROM jsonb_array_elements(%s::jsonb) AS r"
    sql = f"INSERT INTO {table.name} ({_quoted(table.c)}) {source}"
    if on_conflict == "fail":
        return sql
    if on_conflict == "skip":
        return f"{sql} ON CONFLICT DO NOTHING"
    held = f'{table.name}."{{0}}" + ' if on_conflict == "add" else ""
    changed = only or [column.name for column in table.c if not column.primary_key]
    changes = map(f'"{{0}}" = {held}excluded."{{0}}"'.format, changed)
    return f"{sql} ON CONFLICT ({_quoted(table.primary_key.columns)}) DO UPDATE SET {', '.join(changes)}"


def _quoted(columns: Any) -> str:
    return ", ".join(f'"{column.name}"' for column in columns)
