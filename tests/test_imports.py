"""Imports point one way, and the packages that read and price a reply stay pure."""

import ast
import importlib.util
import re

import pytest

from tests.support import ROOT

LAYERS = (
    *("errors", "garbage", "output", "wire", "inspect", "pricing", "ledger", "billing"),
    *("telemetry", "tap", "admin", "server", "demo", "cli", "__main__"),
)
# A list of what is allowed, since one of I/O libraries could never be whole.
PURE = {
    *(
        "abc",
        "collections",
        "contextlib",
        "dataclasses",
        "decimal",
        "difflib",
        "enum",
        "fractions",
        "functools",
        "itertools",
    ),
    *("math", "msgspec", "re", "typing", "zlib"),
}
MAY_USE = {"wire": PURE, "pricing": {*PURE, "datetime", "pathlib", "tomllib"}}


def imports(source, package):
    """Full names, from anywhere in the module."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def forbidden(layer, source, package):
    allowed = {"__version__", *LAYERS[: LAYERS.index(layer) + 1]}
    for name in imports(source, package):
        library, *inside = name.split(".")
        if library == "meter":
            if not allowed.issuperset(inside[:1]):
                yield name
        elif library not in MAY_USE.get(layer, {library}):
            yield name


def test_imports_point_one_way():
    found = {}
    for path in set((ROOT / "meter").rglob("*.py")) - {ROOT / "meter/__init__.py"}:
        parts = path.relative_to(ROOT).with_suffix("").parts
        found.setdefault(parts[1], []).extend(forbidden(parts[1], path.read_text(), ".".join(parts[:-1])))
    assert found == {layer: [] for layer in LAYERS}


@pytest.mark.parametrize(
    ("layer", "source", "named"),
    [
        ("ledger", "from meter.tap.relay import Relay", ["meter.tap.relay.Relay"]),
        ("ledger", "def late():\n    import meter.cli", ["meter.cli"]),
        ("ledger", "from meter import output, admin", ["meter.admin"]),
        ("ledger", "from ..billing import keys\nfrom . import rows", ["meter.billing.keys"]),
        ("wire", "import re, socket, time", ["socket", "time"]),
        ("wire", "from aiohttp import web", ["aiohttp.web"]),
        ("pricing", "import sqlalchemy as sa\nimport meter.wire.usage", ["sqlalchemy"]),
    ],
)
def test_a_wrong_import_is_named(layer, source, named):
    assert list(forbidden(layer, source, f"meter.{layer}")) == named


def test_the_architecture_page_gives_the_same_order():
    packages = (ROOT / "docs/architecture.md").read_text().partition("## Packages")[2]
    assert (*re.findall(r"^\| `(\w+)` \|", packages, re.MULTILINE), "__main__") == LAYERS
