"""The caller's memory, on the host or on a GPU."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trtfuse.plugins.launch.driver import copy, use_device

from ..errors import Error, InvalidInput, one_line
from . import dlpack


@dataclass(frozen=True, eq=False)
class Buffer:
    layout: np.ndarray = field(repr=False)  # on a GPU, only its address, shape and type may be read
    device: int | None = None

    @classmethod
    def of(cls, array: Any, what: str) -> "Buffer":
        if isinstance(array, np.ndarray):
            return cls(array)
        if not hasattr(array, "__dlpack__"):
            raise InvalidInput(f"{what} is a {type(array).__name__}, and must be a NumPy array or support DLPack")
        try:
            kind, index = array.__dlpack_device__()
            if kind in (dlpack.CPU, dlpack.PINNED):
                return cls(dlpack.layout_of(array, stream=None))
            if kind not in (dlpack.CUDA, dlpack.MANAGED):
                raise TypeError(f"device type {int(kind)} is neither the CPU nor a CUDA GPU")
            with use_device(index):  # PyTorch shares only the current GPU's tensors
                return cls(dlpack.layout_of(array, dlpack.DEFAULT_STREAM), index)  # the backends wait for that one
        except (TypeError, BufferError, RuntimeError, ValueError) as error:
            raise InvalidInput(f"{what} cannot be shared through DLPack: {one_line(error, 200)}") from None

    @property
    def address(self) -> int:
        return int(self.layout.ctypes.data)

    def rows(self, start: int, stop: int) -> "Buffer":
        return Buffer(self.layout[start:stop], self.device)

    def read(self) -> np.ndarray:
        """The content as a host array, which may be strided."""
        layout = self.layout
        if self.device is None:
            return layout
        if not layout.size:
            return np.empty(layout.shape, layout.dtype)
        reaches = [(size - 1) * stride for size, stride in zip(layout.shape, layout.strides)]
        low = self.address + sum(min(0, reach) for reach in reaches)
        high = self.address + sum(max(0, reach) for reach in reaches) + layout.itemsize
        span = np.empty(high - low, np.uint8)
        with use_device(self.device):
            copy(span.ctypes.data, low, span.nbytes)
        return np.ndarray(layout.shape, layout.dtype, span, self.address - low, layout.strides)

    def fill(self, value: np.ndarray) -> None:
        if value.shape != self.layout.shape:  # the buffer was checked, so the model declares a wrong shape
            raise Error(f"a buffer has shape {list(self.layout.shape)}, and its output has {list(value.shape)}")
        if self.device is None:
            self.layout[...] = value
            return
        source = np.asarray(value, self.layout.dtype, order="C")
        with use_device(self.device):
            copy(self.address, source.ctypes.data, source.nbytes)


def check_buffers(
    out: Mapping[str, Any],
    expected: Mapping[str, tuple[str, tuple[int, ...] | None]],
    inputs: Mapping[str, list[Buffer]],
    device: int | None,
) -> dict[str, Buffer]:
    """Check the caller's output buffers. `expected` has each output's type, and its shape if known."""
    buffers = {}
    for name, given in out.items():
        if name not in expected:
            raise InvalidInput(f"out names {name!r}, and the outputs are {', '.join(expected)}")
        what, (dtype, shape) = f"out[{name!r}]", expected[name]
        buffers[name] = buffer = Buffer.of(given, what)
        layout = buffer.layout
        if buffer.device not in (None, device):
            writes = "to the host only" if device is None else f"to the host or GPU {device}"
            raise InvalidInput(f"{what} is on device GPU {buffer.device}, and this session writes {writes}")
        if layout.dtype != np.dtype(dtype):
            raise InvalidInput(f"{what} has dtype {layout.dtype}, and the output is {dtype}")
        if shape is not None and layout.shape != shape:
            raise InvalidInput(f"{what} has shape {list(layout.shape)}, and the output has {list(shape)}")
        if not layout.flags.writeable:
            raise InvalidInput(f"{what} is read-only, and must be writable")
        if not (layout.flags.c_contiguous and layout.flags.aligned):
            raise InvalidInput(f"{what} is strided or misaligned, and must be C-contiguous")
    others = [(f"input {name!r}", buffer) for name, some in inputs.items() for buffer in some]
    written = [(f"out[{name!r}]", buffer) for name, buffer in buffers.items()]
    for (first, a), (second, b) in (*itertools.combinations(written, 2), *itertools.product(written, others)):
        if a.device == b.device and np.shares_memory(a.layout, b.layout):
            raise InvalidInput(f"{first} overlaps {second}; give it memory of its own")
    return buffers
