"""The Triton kernels. Each takes its op's inputs, then int32 scalars, then its outputs, which is TensorRT's order.

A pointer that a variant lacks is passed as None, and the code that reads it is compiled away.
"""

import importlib
from typing import Any


def find_kernel(path: str) -> Any:
    """The Triton function that a `Launch` names, such as "norms.skip_norm"."""
    module, function = path.split(".")
    return getattr(importlib.import_module(f".{module}", __name__), function)
