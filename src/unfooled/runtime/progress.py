"""The one progress bar, shown on standard error when that is a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def bar(description: str, total: float | None, shown: bool = True) -> Iterator[Callable[..., None]]:
    """Yield a function that takes `advance=`, `total=` or `completed=`."""
    if not (shown and sys.stderr.isatty()):
        yield lambda **_: None
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import MofNCompleteColumn, Progress

    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task(escape(description), total=total)
        yield lambda **change: progress.update(task, **change)
