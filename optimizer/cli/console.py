"""Write to the terminal. Names from a model stay text: they are never markup or control codes."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.text import Text


def printable(text: str) -> str:
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def say(text: str = "", style: str = "", stderr: bool = False) -> None:
    # GitHub Actions takes a command from any line that holds its old marker.
    Console(stderr=stderr, soft_wrap=True).print(Text(printable(text).replace("##[", "## ["), style))


def say_rows(rows: Sequence[Sequence[str]]) -> None:
    """In columns."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    for row in rows:
        say("  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip())


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int], None]]:
    """It appears at the first call, so that a download's own bar comes before it."""
    console = Console(stderr=True)
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    task = bar.add_task("", total=None)

    def show(what: str, done: int, total: int) -> None:
        bar.start()
        bar.update(task, description=printable(what), completed=done, total=total + 1)

    try:
        yield show
    finally:
        if console.is_terminal:
            bar.stop()
