"""How the commands print: tables and a progress line."""

import contextlib
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from codegen.plan.findings import printable

# Output that goes to a file or a pager has no width of its own, and tables are cramped in 80 columns.
_PIPED_WIDTH = 160


def console() -> Console:
    return Console(highlight=False, markup=False, emoji=False, width=None if Console().is_terminal else _PIPED_WIDTH)


@contextlib.contextmanager
def progress_line(first: str, animated: bool = True, shown: bool = True) -> Iterator[Callable[[str], None]]:
    """Gives a function that says what is being done. Nothing is drawn unless stderr is a terminal."""
    stderr = Console(stderr=True)
    columns = SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    hidden = not (stderr.is_terminal and shown)
    with Progress(*columns, console=stderr, transient=True, auto_refresh=animated, disable=hidden) as display:
        task = display.add_task(first, total=None)
        yield lambda doing: display.update(task, description=printable(doing), refresh=True)
