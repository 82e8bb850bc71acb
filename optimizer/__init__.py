"""Turn a transformer's ONNX file into a fused, padding-free, verified TensorRT engine.

The names in `__all__` are the public interface. Every module below this package is internal.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

from .errors import BuildFailed, CheckFailed, Error, InvalidInput, RunFailed, Unsupported

if TYPE_CHECKING:
    from trtfuse.plugins.register import register_plugins

    from .api import build, explain, optimize, verify
    from .counts import check
    from .formats.report import Report
    from .result import Result
    from .runtime.session import Session, load
    from .serving.repository import deploy

__all__ = [
    "BuildFailed",
    "CheckFailed",
    "Error",
    "InvalidInput",
    "Report",
    "Result",
    "RunFailed",
    "Session",
    "Unsupported",
    "build",
    "check",
    "deploy",
    "explain",
    "load",
    "optimize",
    "register_plugins",
    "verify",
]

# By default, ONNX Runtime reports each model to its makers. It reads this variable once, when it starts.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Imported on first use, so that `trtfuse --help` and the child processes start at once.
_HOMES = {
    **dict.fromkeys(("build", "explain", "optimize", "verify"), "api"),
    **dict.fromkeys(("Session", "load"), "runtime.session"),
    "Report": "formats.report",
    "Result": "result",
    "check": "counts",
    "deploy": "serving.repository",
    "register_plugins": "plugins.register",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'trtfuse' has no attribute {name!r}")
    return getattr(importlib.import_module(f"trtfuse.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
