"""A progress bar that shows only in a terminal or a notebook."""

import contextlib
from collections.abc import Callable, Iterator

from gradice.core.text import escape_unprintable

Report = Callable[[str, float], None]


@contextlib.contextmanager
def show_progress(enabled: bool) -> Iterator[Report]:
    """Yields a function that takes what is being done, and the fraction of all the work that is complete."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    console = Console(stderr=True)
    columns = BarColumn(), TaskProgressColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    is_interactive = console.is_terminal or console.is_jupyter
    with Progress(*columns, console=console, transient=True, disable=not (enabled and is_interactive)) as bar:
        task = bar.add_task("", total=1.0)
        yield lambda doing, fraction: bar.update(task, description=escape_unprintable(doing), completed=fraction)
