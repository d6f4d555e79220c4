"""The `meter` command. Each command's module is imported only when it is used, to keep start-up short."""

import gc
import importlib
import io
import sys
from functools import cache
from types import ModuleType
from typing import Any

import click

from meter import __version__
from meter.errors import BadInput, MeterError
from meter.garbage import uncollected

# A command's name, and the module in this package that has it under that name.
COMMANDS = {
    "serve": "serve",
    "report": "reports",
    "requests": "reports",
    "show": "reports",
    "prices": "prices",
    "reprice": "reprice",
    "keys": "accounts",
    "customers": "accounts",
    "budgets": "accounts",
    "statement": "statement",
    "export": "export",
    "reconcile": "reconcile",
    "check": "upkeep",
    "prune": "upkeep",
    "backup": "upkeep",
    "move": "upkeep",
    "journal": "upkeep",
    "demo": "demo",
    "run": "run",
    "inspect": "inspect",
}


@cache
def _load(module: str) -> ModuleType:
    """What is imported lives until exit, and searching it for garbage would take a third of a short command."""
    with uncollected():
        loaded = importlib.import_module(f"meter.cli.{module}")
        gc.freeze()
    return loaded


class _Meter(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = getattr(_load(COMMANDS[cmd_name]), cmd_name)
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (MeterError, OSError) as error:
            failure = click.ClickException("".join(char if char.isprintable() else " " for char in str(error)))
            failure.exit_code = 2 if isinstance(error, BadInput) else 1  # type: ignore[misc]
            raise failure from None


@click.group("meter", cls=_Meter, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, message="meter %(version)s")
def main() -> None:
    """Relay calls to Anthropic's API untouched, and put each one on the books."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
