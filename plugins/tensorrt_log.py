"""A logger for TensorRT, which reports its reasons for failing and its memory needs nowhere else."""

from collections.abc import Callable
from typing import Any

Listener = Callable[[str], None]


def make_logger(trt: Any, on_error: Listener, on_info: Listener | None = None) -> Any:
    class Logger(trt.ILogger):
        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.ERROR):
                on_error(message)
            elif on_info and int(severity) == int(trt.ILogger.INFO):
                on_info(message)

    return Logger()
