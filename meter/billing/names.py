"""The names that people give to keys and customers."""

from meter.errors import BadInput
from meter.ledger.selection import NONE
from meter.wire.usage import MAX_NAME_LENGTH


def checked_name(option: str, typed: str) -> str:
    name = typed.strip()
    if not name or name == NONE or len(name) > MAX_NAME_LENGTH or not name.isprintable():
        raise BadInput(option, f"must be 1 to {MAX_NAME_LENGTH} printable characters, and not {NONE}")
    return name
