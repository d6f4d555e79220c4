"""A running count on the terminal, for jobs that go through many calls."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from functools import partial


@contextlib.contextmanager
def counting(
    what: str, total: Callable[[], int] | None = None, hidden: bool = False
) -> Iterator[Callable[[int], None]]:
    """Yields a function that adds to the count. Shows nothing unless standard error is a terminal."""
    if hidden or not sys.stderr.isatty():
        yield lambda more: None
        return
    # Imported here, as it would add to the start of every scripted run.
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn

    columns = (SpinnerColumn(), "{task.completed:,} {task.description}", TimeElapsedColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
        yield partial(progress.advance, progress.add_task(f"of {total():,} {what}" if total else what, total=None))
