"""Time whole commands, with their start-up, and read their peak memory."""

import os
import subprocess
import sys
import time
from typing import NamedTuple


class Cost(NamedTuple):
    seconds: float
    megabytes: float  # peak resident, with mapped files and the largest child


def cost(*arguments: object) -> Cost:
    """Of `python -m ...`. A child starts with its parent's peak, so the caller must stay small."""
    start = time.perf_counter()
    child = subprocess.Popen(
        [sys.executable, "-m", *map(str, arguments)], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    )
    errors = child.stderr.read() if child.stderr else b""
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit(f"{' '.join(map(str, arguments))} failed:\n{errors.decode()[-2000:]}")
    return Cost(time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6)
