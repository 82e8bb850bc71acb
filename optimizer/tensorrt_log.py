"""TensorRT gives the reason for a failure only to its logger."""

from collections.abc import Callable
from typing import Any


def error_logger(trt: Any, report: Callable[[str], None]) -> Any:
    class Logger(trt.ILogger):
        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.ERROR):
                report(message)

    return Logger()
