"""Progress bars. They go to standard error if that is a terminal, and are cleared at the end."""

import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from rich.progress import Progress

T = TypeVar("T")


def progress_bar() -> "Progress":
    # Rich takes longer to import than a small check takes to run, so it waits until here.
    from rich import progress
    from rich.console import Console

    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        disable=not (sys.stderr and sys.stderr.isatty()),
    )


def with_progress_bar(items: Iterable[T], description: str) -> Iterator[T]:
    with progress_bar() as bar:
        yield from bar.track(items, description=description)
