"""Assemble a call's outputs from its parts, in the caller's form. Each is copied at most once on the host."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..errors import InvalidInput
from ..formats.interface import TOKENS, TensorSpec
from .backends.base import Backend
from .bucketing import Part
from .buffers import Buffer
from .request import Request


class Outputs:
    """`buffers` are the caller's own. Their shapes are already checked wherever they are known in advance."""

    def __init__(self, request: Request, parts: list[Part], buffers: Mapping[str, Buffer], backend: Backend) -> None:
        self._request, self._parts, self._buffers, self._must_copy = request, parts, buffers, backend.lends_results
        self._specs = {spec.name: spec for spec in request.interface.outputs}
        self._is_whole = len(parts) == 1 and parts[0].sizes == request.sizes
        self._arrays: dict[str, np.ndarray] = {}
        self._unchecked = [name for name in buffers if request.shape(self._specs[name]) is None]
        # No buffer is written while another's shape is still unchecked.
        self._direct = [] if self._unchecked else [name for name in buffers if self._is_direct(name, backend.replays)]

    def direct_buffers(self, part: Part) -> dict[str, Buffer]:
        """The buffers that the backend writes this part's results into directly."""
        buffers = {name: self._buffers[name] for name in self._direct}
        if len(self._parts) > 1:
            for name in buffers:
                _, axis = _split_axis(self._specs[name])
                buffers[name] = buffers[name].rows(part.starts[axis], part.starts[axis] + part.sizes[axis])
        return buffers

    def add(self, part: Part, results: Mapping[str, np.ndarray]) -> None:
        values = {name: part.trim(self._specs[name], value) for name, value in results.items()}
        for name in self._unchecked:
            given, wanted = list(self._buffers[name].layout.shape), list(values[name].shape)
            if given != wanted:
                raise InvalidInput(f"out[{name!r}] has shape {given}, and the output has {wanted}")
        for name, value in values.items():
            if self._request.is_padded_again(name):
                padded = self._array(name, self._request.padded_shape(name, value.shape), value.dtype)
                self._request.pad_again(name, value, padded, part.starts["batch"], part.sizes["batch"])
            elif not self._is_whole:
                self._join(name, part, value)
            else:
                self._arrays[name] = value.copy() if self._must_copy and name not in self._buffers else value

    def finish(self) -> dict[str, Any]:
        """Fill the buffers that are still empty, and return the other outputs."""
        results = {}
        for name, array in self._arrays.items():
            if name not in self._buffers:
                results[name] = self._request.present(name, array) if self._request.is_ragged else array
            elif array is not self._buffers[name].layout:
                self._buffers[name].fill(array)
        return results

    def _array(self, name: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """The whole output, on the host."""
        if name not in self._arrays:
            buffer = self._buffers.get(name)
            self._arrays[name] = buffer.layout if buffer and buffer.device is None else np.empty(shape, dtype)
        return self._arrays[name]

    def _join(self, name: str, part: Part, value: np.ndarray) -> None:
        index, axis = _split_axis(self._specs[name])
        shape = (*value.shape[:index], self._request.sizes[axis], *value.shape[index + 1 :])
        rows = self._array(name, shape, value.dtype).swapaxes(0, index)
        stop = part.starts[axis] + part.sizes[axis]
        rows[part.starts[axis] : stop] = value.swapaxes(0, index)
        if part is self._parts[-1]:
            rows[stop:] = 0  # the caller's own spare rows

    def _is_direct(self, name: str, takes_first_rows: bool) -> bool:
        """Whether each part's result is exactly a range of the buffer's rows."""
        request, parts = self._request, self._parts
        if request.is_padded_again(name) or not all(part.sizes.get(TOKENS, 1) for part in parts):
            return False
        if self._is_whole and parts[0].rounded == request.sizes:
            return True
        lead, *rest = self._specs[name].shape or [None]
        if lead not in ("batch", TOKENS) or sum(part.sizes[str(lead)] for part in parts) != request.sizes[str(lead)]:
            return False
        axes = [axis for axis in (*rest, *([] if takes_first_rows else [lead])) if isinstance(axis, str)]
        return all(part.rounded[axis] == part.sizes[axis] for part in parts for axis in axes)


def _split_axis(output: TensorSpec) -> tuple[int, str]:
    """The index and name of the axis along which an output's parts are joined."""
    return next((index, str(size)) for index, size in enumerate(output.shape or ()) if size in ("batch", TOKENS))
