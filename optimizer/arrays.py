"""Turn a user's input into the array that the model takes. Values are converted, never reinterpreted."""

from typing import Any

import numpy as np

from trtfuse.interface import Tensor
from trtfuse.plugins.errors import Error, one_line


def as_input(spec: Tensor, given: Any) -> np.ndarray:
    try:
        array = np.asarray(given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise Error(f"input {spec.name!r} is not an array of one shape: {one_line(error, 150)}") from None
    wanted = np.dtype(spec.dtype)
    is_float = array.dtype.kind == "f" or array.dtype.name == "bfloat16"
    if array.size and not (array.dtype.kind in "iub" or (is_float and wanted.kind not in "iub")):
        raise Error(f"input {spec.name!r} holds {array.dtype.name}, and the model takes {wanted.name}")
    if array.size and (spec.limit or (wanted.kind in "iub" and array.dtype != wanted)):
        least, most = (0, 1) if wanted.kind == "b" or spec.limit else (np.iinfo(wanted).min, np.iinfo(wanted).max)
        most = spec.limit - 1 if spec.limit else most
        for value in (array.min(), array.max()):
            if not least <= int(value) <= most:
                raise Error(f"input {spec.name!r} holds {value}, and the allowed range is {least} to {most}")
    return np.asarray(array, wanted, order="C")


def read_sizes(spec: Tensor, shape: tuple[int, ...], sizes: dict[str, int]) -> None:
    """Hold a shape to its input's, and to the axes in `sizes`, which gains the new ones."""
    if spec.shape is None:
        return
    expected = [sizes.get(size, size) if isinstance(size, str) else size for size in spec.shape]
    if len(shape) != len(expected) or any(
        isinstance(want, int) and want != size for want, size in zip(expected, shape)
    ):
        shown = ", ".join("any" if size is None else str(size) for size in expected)
        raise Error(f"input {spec.name!r} has shape {list(shape)}, and must have [{shown}]")
    for axis, size in zip(spec.shape, shape):
        if isinstance(axis, str) and sizes.setdefault(axis, size) != size:
            raise Error(f"input {spec.name!r} has shape {list(shape)}, and its {axis} axes must be equal")
