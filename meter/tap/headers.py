"""Which headers pass, and what meter reads from them. Those that pass keep their order, case and bytes."""

from collections.abc import Sequence
from functools import lru_cache

from meter.billing.names import checked_name
from meter.errors import BadInput
from meter.ledger.selection import MAX_TAGS, TAG_NAME
from meter.tap.refusal import Refusal
from meter.wire.inflate import narrow_accept_encoding
from meter.wire.usage import MAX_NAME_LENGTH, storable

Headers = Sequence[tuple[bytes, bytes]]
Fields = dict[bytes, bytes]
"""Values by lower-case name."""

_HOP_BY_HOP = {b"connection", b"keep-alive", b"te", b"trailer", b"transfer-encoding", b"upgrade"}
_ACCOUNT = {b"anthropic-organization-id", b"anthropic-workspace-id", b"openai-organization", b"openai-project"}

# Meter frames each body itself.
NOT_SENT_UP = frozenset({*_HOP_BY_HOP, b"host", b"expect", b"content-length"})
NOT_SENT_UP_FOR_TENANTS = frozenset(
    {*NOT_SENT_UP, *_ACCOUNT, b"authorization", b"x-api-key", b"cookie", b"anthropic-user-profile-id"}
    # Each could make an upstream take the call for another than the one that meter checked.
    | {b"x-http-method-override", b"x-http-method", b"x-method-override", b"x-original-url", b"x-rewrite-url"}
)
NOT_SENT_DOWN = frozenset(_HOP_BY_HOP)
NOT_SENT_DOWN_FOR_TENANTS = frozenset({*NOT_SENT_DOWN, *_ACCOUNT, b"set-cookie"})

_RATE_LIMITS = {
    f"anthropic-ratelimit-{resource}-{figure}".encode(): f"{resource}-{figure}"
    for resource in ("requests", "tokens", "input-tokens", "output-tokens")
    for figure in ("limit", "remaining")
}


def fields_of(headers: Headers) -> Fields:
    return {name.lower(): value for name, value in headers}


def passed_on(headers: Headers, fields: Fields, left_out: frozenset[bytes], keep_own: bool = False) -> bytes:
    """The header lines for the next hop."""
    if fields.get(b"connection", b"keep-alive") != b"keep-alive" or len(fields) < len(headers):
        named = b",".join(value for name, value in headers if name.lower() == b"connection")
        left_out |= {token.strip() for token in named.lower().split(b",")} - {b"content-length"}
    prefixes = b"proxy-" if keep_own else (b"proxy-", b"x-meter-")
    return b"".join(
        [
            b"%b: %b\r\n" % (name, _narrowed(value) if lower == b"accept-encoding" else value)
            for name, value in headers
            if (lower := name.lower()) not in left_out and not lower.startswith(prefixes)
        ]
    )


def credentials(fields: Fields) -> list[bytes]:
    """A caller may send two, and either header may carry the one that counts."""
    found = [key] if (key := fields.get(b"x-api-key")) else []
    if authorization := fields.get(b"authorization"):
        found.append(authorization[7:].strip() if authorization[:7].lower() == b"bearer " else authorization)
    return found


def text(fields: Fields, name: bytes) -> str | None:
    return storable(value.decode(errors="replace")) if (value := fields.get(name)) else None


def coding(fields: Fields) -> str:
    return value.decode("latin-1").strip().lower() if (value := fields.get(b"content-encoding")) else ""


def ends_by_closing(fields: Fields) -> bool:
    return b"content-length" not in fields and b"chunked" not in fields.get(b"transfer-encoding", b"").lower()


def customer(fields: Fields) -> str:
    try:
        typed = fields.get(b"x-meter-customer", b"").decode()
        return typed and checked_name("x-meter-customer", typed)
    except UnicodeDecodeError:
        raise Refusal(400, "x-meter-customer must be UTF-8") from None
    except BadInput as error:
        raise Refusal(400, f"{error.name} {error.problem}") from None


def tags(headers: Headers, fields: Fields) -> dict[str, str] | None:
    session = text(fields, b"x-claude-code-session-id")
    found = {"session": session} if session else {}
    if b"x-meter-tags" not in fields:
        return found or None
    typed = b",".join(value for name, value in headers if name.lower() == b"x-meter-tags")
    for pair in filter(str.strip, typed.decode(errors="replace").split(",")):
        name, equals, value = (part.strip() for part in pair.partition("="))
        if not (equals and TAG_NAME.fullmatch(name)):
            raise Refusal(400, "x-meter-tags must look like a=1,b=2, with letters, digits and _.:- in the names")
        if len(value) > MAX_NAME_LENGTH or not value.isprintable():
            raise Refusal(
                400, f"x-meter-tags: the value of {name} must be at most {MAX_NAME_LENGTH} printable characters"
            )
        found[name] = value
    if len(found) > MAX_TAGS:
        raise Refusal(400, f"x-meter-tags: a call takes at most {MAX_TAGS} tags")
    return found or None


def rate_limits(fields: Fields) -> dict[str, int] | None:
    if fields.keys().isdisjoint(_RATE_LIMITS):
        return None
    values = ((name, fields.get(header, b"")) for header, name in _RATE_LIMITS.items())
    return {name: int(value) for name, value in values if value.isdigit() and len(value) < 16}


@lru_cache(64)
def _narrowed(offer: bytes) -> bytes:
    return narrow_accept_encoding(offer.decode("latin-1")).encode("latin-1")
