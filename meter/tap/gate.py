"""Who may call, and what: keys, tenants' limits and budgets."""

import asyncio
import hmac
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from time import monotonic
from typing import Any

from meter.billing import budgets, keys, ownership
from meter.billing.directory import Directory
from meter.ledger.books import Books
from meter.ledger.call import Call
from meter.ledger.database import Unavailable
from meter.ledger.times import day_of
from meter.pricing.charge import most_it_can_cost
from meter.tap import headers
from meter.tap.refusal import Refusal
from meter.tap.routes import Route
from meter.wire.request import Ask

DATABASE_WAIT_SECONDS = 8
BOOKING_DELAY_SECONDS = 2
"""How long to allow for a call that has just ended to reach the ledger."""


class Gate:
    def __init__(self, books: Books, directory: Directory, issued_only: bool) -> None:
        self._books, self._directory, self._issued_only = books, directory, issued_only
        # SQLite has one writer, and threads that queue for it by sleeping are slower than a real queue.
        self._threads = ThreadPoolExecutor(1 if books.ledger.is_sqlite else 4, "gate")
        self._last_settled: dict[str, float] = {}

    def identify(self, call: Call, fields: headers.Fields) -> None:
        """Set the call's key and the key's own customer, or refuse a key that is not admitted."""
        known = self._directory.known
        for secret in headers.credentials(fields):
            digest, fingerprint, hint = _marks_of(secret)
            key = known.keys.get(fingerprint)
            if self._issued_only and not (key and hmac.compare_digest(key.secret_hash or "", digest)):
                continue
            familiar = key is not None or fingerprint in known.budgeted_keys
            if familiar or not call.key:
                call.key, call.key_hint = fingerprint, hint
                call.customer = key.customer or "" if key else ""
            if familiar:
                return
        if self._issued_only:
            if known.version is None:
                raise Refusal(503, "the keys cannot be loaded, because the database is unreachable", retry_after=5)
            raise Refusal(401, "this key is not one that meter issued, or it was revoked")

    def has_budget(self, call: Call) -> bool:
        known = self._directory.known
        return call.key in known.budgeted_keys or call.customer in known.budgeted_customers

    async def check_route(self, call: Call, route: Route, method: str) -> None:
        if not route.open_to_tenants:
            raise Refusal(403, "this key reaches only messages, count_tokens, chat completions, models and its batches")
        if route.batch_id is None:
            return
        owner = await self._once_booked(bool, ownership.batch_owner, route.batch_id)
        if owner is None or owner[0] != call.key:
            raise Refusal(404, "this key has no such batch")
        if method == "DELETE" and not (owner[1] or await self._is_collected_soon(route.batch_id)):
            raise Refusal(409, "a batch cannot be deleted until its results are charged; fetch them first")

    async def check_containers(self, call: Call, ids: set[str]) -> None:
        if not await self._once_booked(bool, ownership.owns_containers, call.key, ids):
            raise Refusal(403, "this key may use only the containers that its own calls made")

    async def hold_money(self, call: Call, asks: list[Ask], batch: bool) -> None:
        most = 0
        for ask in (attempt for first in asks for attempt in (first, *first.fallbacks)):
            if (cost := most_it_can_cost(self._books.prices, ask, day_of(call.started_at), batch)) is None:
                cause = f"the model {ask.model!r} has no price" if ask.model else "the request names no model"
                raise Refusal(403, f"{cause}, so it cannot be counted against a budget")
            most += cost
        subjects = (call.key, call.customer)

        def is_final(blocking: budgets.Standing | None) -> bool:
            # A hold may belong to a call that has just ended here, and is about to be released.
            since = monotonic() - max(self._last_settled.get(subject, -1e9) for subject in subjects)
            return blocking is None or blocking.is_spent or blocking.unpriced > 0 or since > BOOKING_DELAY_SECONDS

        if blocking := await self._once_booked(is_final, budgets.admit, call, most):
            which = f"this {blocking.scope}'s " + (
                "credit" if blocking.per == "total" else f"budget for the {blocking.per}"
            )
            if blocking.is_spent:
                raise Refusal(402, f"{which} is spent")
            if blocking.unpriced:
                raise Refusal(403, f"{which} cannot be checked until an earlier call, which had no price, is repriced")
            raise Refusal(429, f"what is left of {which} is held for calls that are still open", retry_after=2)

    def note_settled(self, call: Call) -> None:
        known = self._directory.known
        for subject, budgeted in ((call.key, known.budgeted_keys), (call.customer, known.budgeted_customers)):
            if subject in budgeted:
                self._last_settled[subject] = monotonic()

    async def ask_ledger[T](self, question: Callable[..., T], *arguments: Any) -> T:
        try:
            async with asyncio.timeout(DATABASE_WAIT_SECONDS):
                loop = asyncio.get_running_loop()
                return await loop.run_in_executor(self._threads, question, self._books.ledger, *arguments)
        except Unavailable, TimeoutError:
            raise Refusal(503, "this call needs the database, which is unreachable", retry_after=5) from None

    async def _is_collected_soon(self, batch_id: str) -> bool:
        owner = await self._once_booked(lambda owner: bool(owner and owner[1]), ownership.batch_owner, batch_id)
        return bool(owner and owner[1])

    async def _once_booked[T](self, is_final: Callable[[T], bool], question: Callable[..., T], *arguments: Any) -> T:
        """Ask again for a moment, since the answer may hang on a call that is still in the journal."""
        deadline = monotonic() + BOOKING_DELAY_SECONDS
        while not is_final(answer := await self.ask_ledger(question, *arguments)) and monotonic() < deadline:
            await asyncio.sleep(0.15)
        return answer


@lru_cache(512)
def _marks_of(secret: bytes) -> tuple[str, str, str | None]:
    digest = keys.digest(secret)
    return digest, digest[: keys.FINGERPRINT_LENGTH], keys.hint(secret)
