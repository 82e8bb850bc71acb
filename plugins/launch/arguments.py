"""Match a launch's values to a kernel's parameters, for both the compiler and the interpreter."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from trtfuse.errors import Unsupported

_TYPES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16", "int32": "i32", "int64": "i64"}


def triton_type(dtype: str) -> str:
    if dtype not in _TYPES:
        raise Unsupported(f"the kernels take {', '.join(_TYPES)}, not {dtype}")
    return _TYPES[dtype]


def by_parameter(parameters: Sequence[str], values: Mapping[str, Any]) -> dict[str, Any]:
    """The value of each parameter. `ids0`, `ids1`, ... go to `ids` as a tuple, and a missing value is None."""

    def numbered(parameter: str) -> tuple[Any, ...] | None:
        return tuple(value for name, value in values.items() if re.fullmatch(rf"{parameter}\d+", name)) or None

    return {name: values[name] if name in values else numbered(name) for name in parameters}
