"""The `trtfuse` command."""

import io
import os
import signal
import sys
from collections.abc import Sequence

from ..errors import Error
from .commands import app
from .console import say, stop_logging


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command. It always ends by raising SystemExit."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # by default, ONNX Runtime reports each model to its makers
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # unwind, to remove partial files
    try:
        app(arguments, prog_name="trtfuse")
    except Error as error:
        say(f"error: {error}", stderr=True)
        sys.exit(error.exit_status)
    except (MemoryError, OSError) as error:
        say(f"error: {error if isinstance(error, OSError) else 'out of memory'}", stderr=True)
        sys.exit(Error.exit_status)
    finally:
        signal.signal(signal.SIGTERM, before)
        stop_logging()
