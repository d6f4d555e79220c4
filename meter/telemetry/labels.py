"""Label values that callers cannot multiply."""

from collections.abc import Iterable

from meter.ledger.call import Call
from meter.pricing.table import PriceTable

OTHER = "other"
NONE = "none"

MAX_NAMED_KEYS = 500
MAX_UNNAMED_KEYS = 200
MAX_NEW_MODELS = 20
MAX_MODEL_SPELLINGS = 200
MAX_NEW_WORDS = 20
MAX_KEY_MODEL_PAIRS = 2000


class Capped:
    """Values known in advance, and the first `room` others that are admitted."""

    def __init__(self, room: int, known: Iterable[str] = ()) -> None:
        self._values = set(known)
        self._most = len(self._values) + room

    def label(self, value: str, admit: bool = True) -> str:
        if value not in self._values:
            if not admit or len(self._values) >= self._most:
                return OTHER
            self._values.add(value)
        return value


class Labels:
    """`accepted` says that the upstream answered the call, which vouches for its key and its model."""

    def __init__(self, prices: PriceTable) -> None:
        self._name_of = prices.name_of
        self._named_keys, self._unnamed_keys = Capped(MAX_NAMED_KEYS), Capped(MAX_UNNAMED_KEYS)
        self._new_models = Capped(MAX_NEW_MODELS)
        self._answered_by: dict[str, str] = {}

    def key(self, fingerprint: str, name: str | None, accepted: bool) -> str:
        if name:
            return self._named_keys.label(name)
        return self._unnamed_keys.label(fingerprint, accepted) if fingerprint else NONE

    def models(self, call: Call, accepted: bool) -> tuple[str, str]:
        """The model that answered and the one asked for. Each stands in where the other is missing."""
        answered = call.model and (self._name_of(call.model) or self._new_models.label(call.model, accepted))
        if not (typed := call.requested_model):
            return answered or NONE, answered or NONE
        asked = self._name_of(typed) or self._answered_by.get(typed)
        if asked is None:
            asked = answered or self._new_models.label(typed, admit=False)
            # So that a 529 on an alias that the table lacks falls in the series of that alias's answers.
            if accepted and answered and len(self._answered_by) < MAX_MODEL_SPELLINGS:
                self._answered_by[typed] = answered
        return answered or asked, asked
