"""From a saved file to the account of the reply in it."""

import codecs
import json
import re

from meter.errors import MeterError
from meter.inspect.account import Account, Json, decode
from meter.inspect.chat import ChatAccount
from meter.inspect.messages import MessagesAccount
from meter.wire.chat import ChatReader
from meter.wire.messages import MessagesReader
from meter.wire.reader import MAX_JSON_BYTES, UNREADABLE
from meter.wire.sse import Framer

MAX_FILE_BYTES = MAX_JSON_BYTES

_HEAD = re.compile(rb"(HTTP/[\d.]+ \d{3}.*)((?:\n.+)*+)\n*")
_REQUEST_ID = re.compile(rb"^(?:x-)?request-id: *(.*)", re.MULTILINE | re.IGNORECASE)
_STRAY_LINE = re.compile(rb"^(?!(?:event|data|id|retry)?(?::|$)).{1,40}", re.MULTILINE)
_CHAT = re.compile(rb'(?<!\\)"choices" *:|^\{ *"error" *:')


def explain(saved: bytes) -> tuple[dict[str, str], Account]:
    """What the HTTP head says, if it was saved too, and the account of the body."""
    if len(saved) > MAX_FILE_BYTES:
        raise MeterError(f"the file is over the limit of {MAX_FILE_BYTES // 2**20} MB")
    try:
        # Incremental, because a stream may be cut off inside a character.
        text = codecs.getincrementaldecoder(json.detect_encoding(saved))().decode(saved)
    except UnicodeError:
        raise MeterError(
            "the file is not UTF-8 or UTF-16 text; if it is gzip, fetch it with curl --compressed"
        ) from None
    plain = b"\n".join(line.rstrip() for line in text.strip().encode().splitlines())
    head, at = {}, 0
    # The last of several heads counts: the others are a proxy's, or a 100 Continue.
    while found := _HEAD.match(plain, at):
        at, head = found.end(), {"status": found[1].decode()}
        if request_id := _REQUEST_ID.search(found[2]):
            head["request_id"] = request_id[1].decode()
    body = plain[at:]
    try:
        account = _of_json(body) if body.startswith(b"{") else _of_stream(body)
    except UNREADABLE as error:
        status = f" ({head['status']})" if head else ""
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise MeterError(f"the file{status} is not a reply that meter can read: {cause}") from None
    account.check_as_booked()
    return head, account


def _of_json(body: bytes) -> Account:
    whole = decode(body, Json)
    if whole.keys().isdisjoint({"choices", "content", "error"}):
        raise ValueError("it is JSON, but not a message, a chat completion or an error")
    account = _new_account("choices" in whole, stream=False)
    account.reader.feed(body)
    account.reader.finish()
    account.take_whole(whole)
    return account


def _of_stream(body: bytes) -> Account:
    framer = Framer()
    events = framer.feed(body) + framer.finish()
    if not events:
        raise ValueError("it holds neither `data:` lines nor a JSON object" if body else "it has no body")
    # Anthropic's events are named; a relay's first chunks may be empty, or only a greeting.
    chat = any(name in (b"", b"message") and _CHAT.search(data) for name, data in events[:5])
    account = _new_account(chat, stream=True)
    for name, data in events:
        account.take_event(name.decode(), data)
    if framer.skipped:
        account.problems["an event was too large to read"] = "the blank lines between events were lost"
    # The last line may just be cut short, which is named as such.
    if stray := _STRAY_LINE.search(body.rpartition(b"\n")[0]):
        what = f"a line is not part of any event: {stray[0].decode(errors='replace')!r}"
        account.problems[what] = "it was wrapped, coloured or given a prefix when it was saved; what it held is missing"
    account.end_stream()
    return account


def _new_account(chat: bool, stream: bool) -> Account:
    return ChatAccount(ChatReader(stream)) if chat else MessagesAccount(MessagesReader(stream))
