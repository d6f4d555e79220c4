"""A running count on the terminal, for jobs that go through many calls."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn


@contextlib.contextmanager
def counting(what: str) -> Iterator[Callable[[int], None]]:
    """Yields a function that adds to the count. Shows nothing unless standard error is a terminal."""
    console = Console(stderr=True)
    columns = (SpinnerColumn(), "{task.completed:,} {task.description}", TimeElapsedColumn())
    with Progress(
        *columns, console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal
    ) as progress:
        yield partial(progress.advance, progress.add_task(what, total=None))
