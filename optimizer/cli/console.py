"""Write to the terminal. Names from a model are printed as plain text, never as markup or control codes."""

import contextlib
import functools
import logging
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.text import Text


def printable(text: str) -> str:
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def say(text: str = "", style: str = "", stderr: bool = False) -> None:
    # GitHub Actions runs any line that contains its legacy command marker.
    Console(stderr=stderr, soft_wrap=True).print(Text(printable(text).replace("##[", "## ["), style))


def say_rows(rows: Sequence[Sequence[str]]) -> None:
    """Print rows in aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    for row in rows:
        say("  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip())


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(f"{record.levelname.lower()}: {record.getMessage()}", "dim", stderr=True)


_LOG, _HANDLER = logging.getLogger("trtfuse"), _StderrHandler()


def log_to_stderr(verbose: bool) -> bool:
    """The callback of `--verbose`."""
    if verbose:
        _LOG.addHandler(_HANDLER)
        _LOG.setLevel(logging.DEBUG)
    return verbose


def stop_logging() -> None:
    if _HANDLER in _LOG.handlers:
        _LOG.removeHandler(_HANDLER)
        _LOG.setLevel(logging.NOTSET)


def has_terminal() -> bool:
    """Whether a bar can be drawn. FORCE_COLOR makes a log pass for a terminal, so the stream is asked too."""
    is_terminal = sys.stderr is not None and sys.stderr.isatty() and Console(stderr=True).is_interactive
    return is_terminal and _HANDLER not in _LOG.handlers


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int], None]]:
    """Yield a progress callback. The bar appears at the first call, after a download's own bar."""
    console = Console(stderr=True)
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    is_shown = console.is_terminal and _HANDLER not in _LOG.handlers  # the log would break up the bar
    bar = Progress(*columns, console=console, transient=True, disable=not is_shown)
    task = bar.add_task("", total=None)

    def show(what: str, done: int, total: int) -> None:
        bar.start()
        bar.update(task, description=printable(what), completed=done, total=total + 1)

    try:
        yield show
    finally:
        if is_shown:
            bar.stop()


@contextlib.contextmanager
def plain_warnings() -> Iterator[None]:
    """Show each warning once, as a line without Python's file and source."""
    say_once = functools.cache(lambda text: say(f"warning: {text}", stderr=True))
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: say_once(str(message))
        yield
