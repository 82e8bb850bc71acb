"""Turn a user's input into the array that the model takes. Values are converted, never reinterpreted."""

from typing import Any

import numpy as np

from ..errors import InvalidInput, one_line
from .interface import TensorSpec


def as_array(name: str, given: Any) -> np.ndarray:
    try:
        return np.asarray(given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InvalidInput(f"input {name!r} is not an array of one shape: {one_line(error, 150)}") from None


def as_input(spec: TensorSpec, given: Any) -> np.ndarray:
    """Convert `given` to the input's type, and check that its values are in range."""
    array, wanted = as_array(spec.name, given), np.dtype(spec.dtype)
    if array.size and array.dtype.kind not in "iub":
        is_float = array.dtype.kind == "f" or array.dtype.name == "bfloat16"
        if not is_float or wanted.kind in "iub":
            raise InvalidInput(f"input {spec.name!r} holds {array.dtype.name}, and the model takes {wanted.name}")
    limit = None if spec.takes_any_id else spec.limit
    if array.size and (limit or (wanted.kind in "iub" and array.dtype != wanted)):
        least, most = (0, 1) if wanted.kind == "b" or limit else (np.iinfo(wanted).min, np.iinfo(wanted).max)
        most = limit - 1 if limit else most
        for value in (array.item(array.argmin()), array.item(array.argmax())):  # min and max cost 4x on a short input
            if not least <= value <= most:
                raise InvalidInput(f"input {spec.name!r} holds {value}, and the allowed range is {least} to {most}")
    return np.asarray(array, wanted, order="C")


def read_sizes(spec: TensorSpec, shape: tuple[int, ...], sizes: dict[str, int]) -> None:
    """Check a shape against its input's, and against the axis sizes in `sizes`. New axes are added to it."""
    if spec.shape is None:
        return
    fits = len(shape) == len(spec.shape)
    for axis, size in zip(spec.shape, shape):
        expected = sizes.get(axis, size) if isinstance(axis, str) else axis
        fits = fits and expected in (size, None)
    if not fits:
        known = [sizes.get(axis, axis) if isinstance(axis, str) else axis for axis in spec.shape]
        shown = ", ".join("any" if size is None else str(size) for size in known)
        raise InvalidInput(f"input {spec.name!r} has shape {list(shape)}, and must have [{shown}]")
    for axis, size in zip(spec.shape, shape):
        if isinstance(axis, str) and sizes.setdefault(axis, size) != size:
            raise InvalidInput(f"input {spec.name!r} has shape {list(shape)}, and its {axis} axes must be equal")
