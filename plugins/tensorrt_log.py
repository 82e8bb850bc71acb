"""Loggers for TensorRT, which reports some failures, their reasons and its memory needs nowhere else."""

import contextlib
import functools
import logging
import threading
from collections.abc import Callable, Iterator
from typing import Any

logger = logging.getLogger(__name__)

Listener = Callable[[str], None]
_collecting: dict[int, list[str]] = {}  # by thread


def make_logger(trt: Any, on_error: Listener, on_remark: Listener | None = None) -> Any:
    """`on_remark` gets the warnings and the information."""

    class Logger(trt.ILogger):
        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.ERROR):
                on_error(message)
            elif on_remark and int(severity) <= int(trt.ILogger.INFO):
                on_remark(message)

    return Logger()


@functools.cache
def runtime_logger(trt: Any) -> Any:
    """The logger of every engine in this process. TensorRT registers the first that it gets, and may ignore others."""
    return make_logger(trt, _record)


@contextlib.contextmanager
def collecting_errors(errors: list[str]) -> Iterator[None]:
    """During the block, `errors` holds what `runtime_logger` has got from this thread and from TensorRT's own."""
    errors.clear()
    _collecting[threading.get_ident()] = errors
    try:
        yield
    finally:
        del _collecting[threading.get_ident()]


def _record(message: str) -> None:
    own = _collecting.get(threading.get_ident())
    # Nothing tells which engine one of TensorRT's own threads works for, so each call in progress gets its error.
    concerned = list(_collecting.values()) if own is None else [own]
    for errors in concerned:
        errors.append(message)
    if not concerned:
        logger.error("TensorRT: %s", message)
