"""The invented company whose calls the demo shows. Its history and its live traffic both come from here."""

from dataclasses import dataclass
from functools import cached_property
from random import Random

from meter.billing import keys

CUSTOMERS = {"Larkspur Legal": "20", "Tidewater Freight": "15", "Quarry Books": "25"}
"""With their markups, in percent."""

BUSIEST_MODEL = "claude-sonnet-4-5"
"""The one that storms hit. It is an alias, so its errors and its answers carry different names."""
UNPRICED_MODEL = "claude-demo-preview"


@dataclass(frozen=True)
class Workload:
    key: str
    feature: str
    model: str
    per_hour: float
    """Calls in an average hour of the history."""
    prompt_tokens: int
    output_tokens: int
    cached_tokens: int = 0
    cache_ttl: str = "5m"
    customers: tuple[str, ...] = ("",)
    office_hours: bool = True
    thinks: bool = False
    uses_tools: bool = False
    streams: bool = True

    @property
    def secret(self) -> str:
        return f"sk-demo-{self.key}".ljust(48, "0")

    @cached_property
    def fingerprint(self) -> str:
        return keys.digest(self.secret.encode())[: keys.FINGERPRINT_LENGTH]

    def draw(self, random: Random) -> Draw:
        prompt, output = (
            round(n * random.lognormvariate(-0.1, 0.45)) for n in (self.prompt_tokens, self.output_tokens)
        )
        pace = 0.4 if "haiku" in self.model else 1.6 if "opus" in self.model else 1
        return Draw(
            customer=random.choices(self.customers, range(len(self.customers), 0, -1))[0],
            tags={"feature": self.feature, "env": "staging" if random.random() < 0.08 else "production"},
            prompt_tokens=prompt,
            output_tokens=output,
            max_tokens=round(self.output_tokens * 2.6),
            wait_seconds=pace * random.lognormvariate(-0.3, 0.4),
            write_seconds=pace * output / random.uniform(70, 110),
            leaves_early=self.streams and random.random() < 0.006,
        )


@dataclass(frozen=True)
class Draw:
    """What varies from one call to the next."""

    customer: str
    tags: dict[str, str]
    prompt_tokens: int
    output_tokens: int
    max_tokens: int
    wait_seconds: float
    write_seconds: float
    leaves_early: bool


_ALL = tuple(CUSTOMERS)
CHAT = Workload("support-chat", "answer", BUSIEST_MODEL, 60, 700, 260, 6_000, customers=_ALL)
RUNAWAY = Workload(
    "contract-review", "redline", "claude-opus-5-5", 9, 9_000, 900, 12_000, "1h", customers=_ALL[:1], thinks=True
)
WORKLOADS = (
    CHAT,
    RUNAWAY,
    Workload("support-chat", "triage", "claude-haiku-4-5", 30, 500, 30, customers=_ALL, streams=False),
    Workload(
        "platform-team", "coding-agent", "claude-sonnet-5-6", 30, 1_500, 600, 40_000, thinks=True, uses_tools=True
    ),
    Workload("search-index", "summarise", "claude-haiku-4-5", 25, 3_500, 150, customers=_ALL[1:], office_hours=False),
    Workload("research-team", "evaluate", "claude-opus-5-5", 3, 5_000, 1_200, thinks=True),
    Workload("research-team", "try-new-model", UNPRICED_MODEL, 0.1, 2_000, 400),
)
