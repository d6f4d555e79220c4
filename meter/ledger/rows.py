"""A call as a row of the `calls` table."""

from typing import Any, NamedTuple

import msgspec

from meter.ledger.call import Call, settle
from meter.pricing.charge import KINDS, Charge, Line
from meter.pricing.money import PICO_PER_MICRO
from meter.pricing.table import PriceTable
from meter.wire.usage import Usage

_encode = msgspec.json.Encoder().encode
_decode_lines = msgspec.json.Decoder(list[Line]).decode
_decode_usage = msgspec.json.Decoder(Usage).decode
_decode_tags = msgspec.json.Decoder(dict[str, str]).decode
_UNKNOWN = (None,) * (len(KINDS) + 4)


class Row(NamedTuple):
    """The table's columns, in order."""

    id: str
    started_at: int
    key: str
    customer: str
    report_model: str
    """The model that answered; failing that, the one asked for, by the name its answers carry."""
    outcome: str
    usage_basis: str
    endpoint: str
    stream: bool
    status: int | None
    ttft_ms: int | None
    first_text_ms: int | None
    duration_ms: int | None
    input_tokens: int | None
    cache_read_tokens: int | None
    cache_write_5m_tokens: int | None
    cache_write_1h_tokens: int | None
    output_tokens: int | None
    web_search_requests: int | None
    cost_micro: int | None
    cost_pico: int | None
    saved_micro: int | None
    saved_pico: int | None
    message_id: str | None
    request_id: str | None
    requested_model: str | None
    model: str | None
    stop_reason: str | None
    error_type: str | None
    batch_id: str | None
    tags: str | None
    usage: str | None
    lines: str | None

    @property
    def cost(self) -> int | None:
        return amount(self.cost_micro, self.cost_pico)


CHARGE_FIELDS = slice(Row._fields.index("input_tokens"), Row._fields.index("saved_pico") + 1)


def row_of(call: Call, prices: PriceTable) -> Row:
    charge, basis = settle(call, prices)
    report_model = call.model or prices.name_of(call.requested_model) or call.requested_model or ""
    # fmt: off
    return Row._make((
        call.id, call.started_at, call.key, call.customer, report_model, call.outcome, basis, call.endpoint,
        call.stream, call.status, call.ttft_ms, call.first_text_ms, call.duration_ms, *charge_fields(charge),
        call.message_id, call.request_id, call.requested_model, call.model, call.stop_reason, call.error_type,
        call.batch_id, to_json(call.tags), to_json(call.usage), to_json(charge and charge.lines),
    ))
    # fmt: on


def charge_fields(charge: Charge | None) -> tuple[int | None, ...]:
    """The values of the columns in `CHARGE_FIELDS`."""
    if charge is None:
        return _UNKNOWN
    if charge.cost is None:
        return (*charge.quantities, None, None, None, None)
    return (*charge.quantities, *divmod(charge.cost, PICO_PER_MICRO), *divmod(charge.saved, PICO_PER_MICRO))


def amount(micro: Any, pico: Any) -> int | None:
    """Pico-dollars from a pair of columns, or from their sums."""
    return None if micro is None else int(micro) * PICO_PER_MICRO + int(pico)


def to_json(value: object) -> str | None:
    return _encode(value).decode() if value else None


def lines_of(stored: str | None) -> list[Line]:
    return _decode_lines(stored) if stored else []


def usage_of(stored: str | None) -> Usage | None:
    return _decode_usage(stored) if stored else None


def tags_of(stored: str | None) -> dict[str, str]:
    return _decode_tags(stored) if stored else {}
