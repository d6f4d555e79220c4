"""Reading Anthropic's usage and cost reports, and its list of keys, with an admin key."""

import contextlib
import http.client
import os
import ssl
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Iterator, Mapping
from datetime import datetime
from decimal import Decimal
from time import sleep
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from meter.errors import MeterError
from meter.ledger.times import DAY, rfc3339
from meter.pricing.money import from_usd

TRIES = 5
TIMEOUT_SECONDS = 60
LONGEST_WAIT_SECONDS = 60
LONGEST_RANGE = 31 * DAY
MAX_PAGE_BYTES = 2**25

Cents = Annotated[str, Meta(pattern=r"^-?\d{1,15}(\.\d{1,30})?([eE][-+]?\d\d?)?$")]
Moment = Annotated[datetime, Meta(tz=True)]


class Group(Struct):
    api_key_id: str | None = None
    model: str | None = None
    cost_type: str | None = None


class CacheWrites(Struct):
    ephemeral_5m_input_tokens: int
    ephemeral_1h_input_tokens: int


class ServerTools(Struct):
    web_search_requests: int


class Usage(Struct):
    uncached_input_tokens: int
    cache_read_input_tokens: int
    cache_creation: CacheWrites
    output_tokens: int
    server_tool_use: ServerTools
    requests: int | None = None

    def quantities(self) -> dict[str, int]:
        """By the kinds of meter's lines."""
        return {
            "input": self.uncached_input_tokens,
            "cache_read": self.cache_read_input_tokens,
            "cache_write_5m": self.cache_creation.ephemeral_5m_input_tokens,
            "cache_write_1h": self.cache_creation.ephemeral_1h_input_tokens,
            "output": self.output_tokens,
            "web_search": self.server_tool_use.web_search_requests,
        }


class Cost(Struct):
    amount: Cents
    list_amount: Cents
    currency: Literal["USD"]


class UsageRow(Struct):
    starting_at: Moment
    group: Group
    usage: Usage


class CostRow(Struct):
    starting_at: Moment
    group: Group
    cost: Cost


class ApiKey(Struct):
    id: str
    name: str
    partial_key_hint: str | None = None


class Page[T](Struct):
    data: list[T]
    has_more: bool | None = None
    next_page: str | None = None
    last_id: str | None = None
    data_refreshed_at: Moment | None = None


def pico(cents: str) -> int:
    return from_usd(Decimal(cents) / 100)


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A redirect would take the key to wherever it points."""

    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None


class AdminApi:
    def __init__(self, base_url: str, admin_key: str) -> None:
        self._base_url, self._key = base_url.rstrip("/"), admin_key
        try:
            tls = ssl.create_default_context(cafile=os.environ.get("SSL_CERT_FILE") or None)
        except OSError as error:
            raise MeterError(f"cannot load the certificates in SSL_CERT_FILE: {error.strerror}") from None
        # A proxy for plain HTTP would see the key.
        tunnels = {scheme: url for scheme, url in urllib.request.getproxies_environment().items() if scheme == "https"}
        handlers = (_NoRedirects(), urllib.request.ProxyHandler(tunnels), urllib.request.HTTPSHandler(context=tls))
        self._opener = urllib.request.build_opener(*handlers)

    def keys(self) -> list[ApiKey]:
        return [key for page in self._pages("api_keys", Page[ApiKey], {}, "after_id") for key in page.data]

    def usage(self, since: int, until: int) -> Iterator[Page[UsageRow]]:
        return self._report("analytics/usage", Page[UsageRow], since, until)

    def costs(self, since: int, until: int) -> Iterator[Page[CostRow]]:
        return self._report("analytics/cost", Page[CostRow], since, until, "cost_type")

    def _report[T](self, path: str, shape: type[Page[T]], since: int, until: int, *also_by: str) -> Iterator[Page[T]]:
        for start in range(since, until, LONGEST_RANGE):
            query = {
                "starting_at": rfc3339(start),
                "ending_at": rfc3339(min(start + LONGEST_RANGE, until)),
                "time_bucket_width": "1d",
                "group_by[]": ["api_key_id", "model", *also_by],
                # By default rows are ranked by size, and could change places between two pages.
                "order_by": "time",
                "order": "asc",
            }
            yield from self._pages(path, shape, query, "page")

    def _pages[T](
        self, path: str, shape: type[Page[T]], query: Mapping[str, Any], cursor_name: str
    ) -> Iterator[Page[T]]:
        query, seen = {**query, "limit": 1000}, set()
        while True:
            try:
                page = msgspec.json.decode(self._get(path, query), type=shape)
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                raise MeterError(f"cannot read the reply to {path}: {error}") from None
            yield page
            cursor = page.next_page or page.last_id
            if not (page.next_page if page.has_more is None else page.has_more):
                return
            if not cursor or cursor in seen:
                raise MeterError(f"the reply to {path} says that there is more, but names no new page")
            seen.add(cursor)
            query = {**query, cursor_name: cursor}

    def _get(self, path: str, query: Mapping[str, Any]) -> bytes:
        url = f"{self._base_url}/v1/organizations/{path}?{urllib.parse.urlencode(query, doseq=True)}"
        headers = {"x-api-key": self._key, "anthropic-version": "2023-06-01"}
        if path.startswith("analytics/"):
            headers["anthropic-beta"] = "analytics-usage-cost-2026-08-24"
        wait = 0.0
        for attempt in range(TRIES):
            if attempt:
                sleep(wait)
            wait = 2**attempt / 2
            try:
                with self._opener.open(urllib.request.Request(url, headers=headers), timeout=TIMEOUT_SECONDS) as reply:
                    return _body_of(reply)
            except urllib.error.HTTPError as error:
                problem = _refusal(error)
                if error.code < 500 and error.code not in (408, 409, 429):
                    break
                if (asked := error.headers.get("retry-after", "")).isdecimal():
                    wait = min(float(asked), LONGEST_WAIT_SECONDS)
            except (OSError, ValueError, http.client.HTTPException) as error:
                cause = error.reason if isinstance(error, urllib.error.URLError) else error
                problem = str(getattr(cause, "strerror", None) or cause)
                if isinstance(cause, ValueError):  # A bad certificate or address stays bad.
                    break
        raise MeterError(f"cannot get {path} from {self._base_url}: {problem.replace(self._key, '...')[:300]}")


def _body_of(reply: http.client.HTTPResponse) -> bytes:
    if len(body := reply.read(MAX_PAGE_BYTES + 1)) > MAX_PAGE_BYTES:
        raise ValueError(f"the reply is over {MAX_PAGE_BYTES // 2**20} MB")
    return body + reply.read()  # This raises if the reply was cut short.


def _refusal(error: urllib.error.HTTPError) -> str:
    said = "a redirect, which meter does not follow with the key" if error.code < 400 else error.reason
    with error, contextlib.suppress(OSError, ValueError, LookupError, TypeError, http.client.HTTPException):
        said = msgspec.json.decode(error.read(2**16))["error"]["message"]
    advice = "; ANTHROPIC_ADMIN_KEY must be an admin key" * (error.code in (401, 403))
    return f"it answered {error.code} ({said}){advice}"
