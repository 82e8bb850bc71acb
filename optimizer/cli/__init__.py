"""The `trtfuse` command."""

import io
import signal
import sys
from collections.abc import Sequence

from ..errors import Error
from .commands import app
from .console import say, stop_logging


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command. It always ends by raising SystemExit."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    # These signals unwind the stack, which removes partial files. One that is ignored, as under nohup, stays so.
    endings = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    before = {ending: signal.getsignal(ending) for ending in endings if signal.getsignal(ending) != signal.SIG_IGN}
    for ending in before:
        signal.signal(ending, lambda number, _: sys.exit(128 + number))
    try:
        app(arguments, prog_name="trtfuse")
    except Error as error:
        say(f"error: {error}", stderr=True)
        sys.exit(error.exit_status)
    except (MemoryError, OSError) as error:
        say(f"error: {error if isinstance(error, OSError) else 'out of memory'}", stderr=True)
        sys.exit(Error.exit_status)
    finally:
        for ending, handler in before.items():
            signal.signal(ending, handler)
        stop_logging()
