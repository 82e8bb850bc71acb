"""`load`: one interface over an engine, ONNX Runtime and the kernels."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from trtfuse.interface import TOKENS, Tensor
from trtfuse.plugins.errors import Error
from trtfuse.profiles import axis_ranges
from trtfuse.runtimes import open_backend
from trtfuse.runtimes.backend import Backend
from trtfuse.runtimes.buffers import Buffer, check_buffers
from trtfuse.runtimes.parts import Part, free_axes_of, plan
from trtfuse.runtimes.requests import Request, read_request
from trtfuse.source import Model


def load(model: Model, runtime: str | None = None) -> "Session":
    """An engine runs in TensorRT. An ONNX model runs in ONNX Runtime, or with `runtime="kernels"` in our kernels."""
    return Session(open_backend(model, runtime))


class Session:
    """Made by `load`. Several threads may call `run` at once. `docs/runtime.md` has the forms that inputs may take."""

    def __init__(self, backend: Backend) -> None:
        self._backend: Backend | None = backend
        self._interface = interface = backend.metadata.interface
        self._profiles = [axis_ranges(profile, interface) for profile in backend.profiles]
        self._free, self._specs = free_axes_of(interface), {tensor.name: tensor for tensor in interface.outputs}
        self.inputs = [tensor.name for tensor in interface.inputs]
        self.outputs = [tensor.name for tensor in interface.outputs]
        self.runs_on = backend.on

    def run(self, inputs: Mapping[str, Any], out: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Every output by name. Those in `out` are written into the caller's buffers, which are given back."""
        if (backend := self._backend) is None:
            raise Error("the session is closed")
        if not isinstance(inputs, Mapping) or not isinstance(out or {}, Mapping):
            raise Error(f"inputs and out map names to arrays; the model takes {', '.join(self.inputs)}")
        shared = {
            name: Buffer.of(value, f"input {name!r}") for name, value in inputs.items() if hasattr(value, "__dlpack__")
        }
        request = read_request(self._interface, {**inputs, **{name: buffer.read() for name, buffer in shared.items()}})
        specs, out = self._specs, out or {}
        shapes = {name: request.shape(spec) for name, spec in specs.items()} if out else {}
        expected = {name: (specs[name].dtype, shape) for name, shape in shapes.items()}
        buffers = check_buffers(out, expected, _memory(inputs, shared) if out else {}, backend.device)
        # A GPU buffer of the exact size can be computed into, which a bucket's spare rows would prevent.
        rounds = backend.replays and all(b.device is None for b in buffers.values())
        parts = plan(request, self._profiles, self._free, rounds)

        # No buffer is written while another's shape is still unchecked.
        is_settled = all(shapes[name] is not None for name in buffers)
        direct = {
            n: b for n, b in buffers.items() if is_settled and _is_direct(specs[n], request, parts, backend.replays)
        }
        pieces = [backend.run(part.feed(request), _windows(direct, specs, part, parts), part.profile) for part in parts]
        results = {name: _joined(specs[name], request, parts, pieces) for name in specs if name not in direct}
        for name in buffers.keys() & results.keys():
            if shapes[name] is None and buffers[name].layout.shape != results[name].shape:
                given, wanted = list(buffers[name].layout.shape), list(results[name].shape)
                raise Error(f"out[{name!r}] has shape {given}, and the output has {wanted}")
        for name, value in results.items():
            if name not in buffers:
                results[name] = request.present(name, value)
            elif request.is_padded_again(name) and buffers[name].device is None:
                request.present(name, value, into=buffers[name].layout)
            else:
                buffers[name].fill(request.present(name, value) if request.is_padded_again(name) else value)
        return {name: out[name] if name in out else results[name] for name in specs}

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
    rows = {name: value for name, value in inputs.items() if isinstance(value, list | tuple)}
    ragged = {name: [Buffer(row) for row in value if isinstance(row, np.ndarray)] for name, value in rows.items()}
    return ragged | {name: [buffer] for name, buffer in shared.items()}


def _is_direct(output: Tensor, request: Request, parts: list[Part], takes_first_rows: bool) -> bool:
    """Whether each part's result is a run of the buffer's rows, as it stands."""
    if request.is_padded_again(output.name) or not all(part.sizes.get(TOKENS, 1) for part in parts):
        return False
    if len(parts) == 1 and parts[0].rounded == parts[0].sizes == request.sizes:
        return True
    lead, *rest = output.shape or [None]
    if lead not in ("batch", TOKENS) or sum(part.sizes[str(lead)] for part in parts) != request.sizes[str(lead)]:
        return False
    axes = [axis for axis in (*rest, *([] if takes_first_rows else [lead])) if isinstance(axis, str)]
    return all(part.rounded[axis] == part.sizes[axis] for part in parts for axis in axes)


def _windows(
    direct: Mapping[str, Buffer], specs: Mapping[str, Tensor], part: Part, parts: list[Part]
) -> Mapping[str, Buffer]:
    if len(parts) == 1:
        return direct
    leads = {name: str((specs[name].shape or [])[0]) for name in direct}
    return {
        name: direct[name].rows(part.starts[axis], part.starts[axis] + part.sizes[axis]) for name, axis in leads.items()
    }


def _joined(output: Tensor, request: Request, parts: list[Part], pieces: list[dict[str, np.ndarray]]) -> np.ndarray:
    values = [part.trim(output, piece[output.name]) for part, piece in zip(parts, pieces)]
    if len(parts) == 1 and parts[0].sizes == request.sizes:
        return values[0]
    index, axis = next((i, str(size)) for i, size in enumerate(output.shape or ()) if size in ("batch", TOKENS))
    if spare := request.sizes[axis] - sum(part.sizes[axis] for part in parts):  # the caller's own spare rows
        values.append(np.zeros((spare, *values[0].shape[1:]), values[0].dtype))
    return np.concatenate(values, index)
