"""How relays and clouds respell Anthropic's model ids."""

import re
from collections.abc import Iterator

_WRAPPING = re.compile(
    r"(?:[\w.-]+/)*(?:[a-z-]+\.)?(?:anthropic\.)?(claude-.+?)(?:-v\d+(?::\d+)?)?(?:@(\d{8}))?(?::thinking|:beta)?"
)
_VERSION_FIRST = re.compile(r"claude-(\d+(?:-\d)?)-([a-z]+)")
_DATE = re.compile(r"-20\d\d(-?)(?:0[1-9]|1[0-2])\1[0-3]\d$")


def spellings(model: str) -> Iterator[str]:
    """The whole ids that `model` may stand for, the most exact first."""
    yield from (names := respellings(model))
    yield from (_DATE.sub("", name) for name in names)


def respellings(model: str) -> list[str]:
    """Those that keep its date, if it has one."""
    names = [model.lower()]
    if wrapped := _WRAPPING.fullmatch(names[0]):
        bare = wrapped[1].replace(".", "-") + (f"-{wrapped[2]}" if wrapped[2] else "")
        names += [bare, _VERSION_FIRST.sub(r"claude-\2-\1", bare)]
    return names
