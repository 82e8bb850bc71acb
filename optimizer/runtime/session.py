"""`load`: one interface over an engine, ONNX Runtime and the kernels."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from ..errors import Error
from ..onnx_model.read import Model
from .backends import open_backend
from .backends.base import Backend
from .bucketing import Planner
from .buffers import Buffer, check_buffers
from .outputs import Outputs
from .request import read_request


def load(model: Model, runtime: str | None = None, device: int | None = None) -> "Session":
    """An engine runs in TensorRT. An ONNX model runs in ONNX Runtime, or with `runtime="kernels"` in our kernels.

    `device` is the number of the GPU. The default is the first one, and for the kernels PyTorch's current one.
    """
    return Session(open_backend(model, runtime, device=device))


class Session:
    """Made by `load`. Several threads may call `run` at once. `docs/runtime.md` has the forms that inputs may take."""

    def __init__(self, backend: Backend) -> None:
        self._backend: Backend | None = backend
        self._interface = interface = backend.metadata.interface
        self._planner = Planner(interface, backend.profiles)
        self.inputs = [tensor.name for tensor in interface.inputs]
        self.outputs = [tensor.name for tensor in interface.outputs]
        self.runs_on = backend.on

    def run(self, inputs: Mapping[str, Any], out: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Every output by name. Those in `out` are written into the caller's buffers, which are given back."""
        if (backend := self._backend) is None:
            raise Error("the session is closed")
        out = out or {}
        if not isinstance(inputs, Mapping) or not isinstance(out, Mapping):
            raise Error(f"inputs and out map names to arrays; the model takes {', '.join(self.inputs)}")
        shared = {
            name: Buffer.of(value, f"input {name!r}")
            for name, value in inputs.items()
            if not isinstance(value, np.ndarray) and hasattr(value, "__dlpack__")
        }
        request = read_request(self._interface, {**inputs, **{name: buffer.read() for name, buffer in shared.items()}})
        buffers = {}
        if out:
            expected = {spec.name: (spec.dtype, request.shape(spec)) for spec in self._interface.outputs}
            buffers = check_buffers(out, expected, _memory(inputs, shared), backend.device)
        # A GPU buffer of the exact size can be computed into, which a bucket's spare rows would prevent.
        in_place = backend.computes_in_place and any(buffer.device is not None for buffer in buffers.values())
        parts = self._planner.split_request(request, rounds=backend.replays and not in_place)
        outputs = Outputs(request, parts, buffers, backend)
        for part in parts:
            outputs.add(part, backend.run(part.feed(request), outputs.direct_buffers(part), part.profile))
        results = outputs.finish()
        return {name: out[name] if name in out else results[name] for name in self.outputs}

    def close(self) -> None:
        """Free the GPU's memory now, and not when the session is collected."""
        backend, self._backend = self._backend, None
        if backend:
            backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _memory(inputs: Mapping[str, Any], shared: Mapping[str, Buffer]) -> dict[str, list[Buffer]]:
    """What each input occupies, which no output may overlap."""
    memory = {}
    for name, value in inputs.items():
        arrays = value if isinstance(value, list | tuple) else [value]
        memory[name] = [shared[name]] if name in shared else [Buffer(x) for x in arrays if isinstance(x, np.ndarray)]
    return memory
