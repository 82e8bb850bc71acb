"""Run a kernel on NumPy arrays in Triton's interpreter.

Triton chooses between interpreting and compiling when it is imported, so the interpreter lives in a child process.
"""

import atexit
import dataclasses
import functools
import importlib.util
import os
import threading
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import ml_dtypes
import numpy as np

from trtfuse.errors import Error, Unsupported
from trtfuse.processes import Worker, WorkerFailed, child_command

from ..ops.base import Attributes, Launch, Operand, PluginOp
from .arguments import by_parameter, triton_type

_ARCH = 90  # the interpreter uses this architecture's tile sizes
_lock = threading.Lock()
_workers: dict[int, Worker] = {}  # by process id, so that a fork starts its own worker


def interpret(
    op: PluginOp, arrays: Sequence[np.ndarray], attrs: Attributes, launch: Launch | None = None
) -> list[np.ndarray]:
    inputs = [Operand(array.shape, array.dtype.name) for array in arrays]
    request = op, list(arrays), op.results(inputs, attrs), launch or op.launch(inputs, attrs, _ARCH)
    with _lock:
        try:
            return _worker().ask(*request)
        except WorkerFailed as error:
            raise Error(f"Triton's interpreter failed on {op.op_type}: {error}") from None


def _worker() -> Worker:
    if os.getpid() not in _workers or not _workers[os.getpid()].is_alive:
        if importlib.util.find_spec("triton") is None:
            raise Unsupported("the kernels need Triton; install trtfuse's `kernels` extra")
        _workers[os.getpid()] = Worker(child_command(f"{__name__}:_run"), {"TRITON_INTERPRET": "1"})
    return _workers[os.getpid()]


@atexit.register
def _stop() -> None:
    if worker := _workers.pop(os.getpid(), None):
        worker.stop()


def _run(op: PluginOp, arrays: list[np.ndarray], results: list[Operand], launch: Launch) -> list[np.ndarray]:
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle

    from ..kernels import find_kernel

    _round_to_nearest()
    _skip_idle_work()

    def pointer(array: np.ndarray) -> Any:  # the interpreter's own way to a pointer needs PyTorch
        kind = tl.str_to_ty(f"*{triton_type(array.dtype.name)}", None)
        return tl.tensor(TensorHandle(np.array([array.ctypes.data], np.uint64), kind), kind)

    outputs = [np.full(result.shape, np.nan, result.dtype) for result in results]  # so that a missed element shows
    tensors = [*(np.ascontiguousarray(array) for array in arrays), *outputs]
    values = dict(zip((*op.inputs, *op.outputs), map(pointer, tensors))) | launch.scalars | launch.constants
    kernel = find_kernel(launch.kernel)
    with np.errstate(all="ignore"):
        kernel[launch.grid](**by_parameter(kernel.arg_names, values))
    return outputs


@functools.cache
def _round_to_nearest() -> None:
    """Patch the interpreter, which truncates fp32 to bf16 where a GPU rounds.

    This replaces a private function, which is why `pyproject.toml` has an upper bound on Triton.
    """
    from triton.runtime import interpreter

    convert = interpreter._convert_float

    def rounded(data: np.ndarray, source: Any, target: Any, mode: Any) -> np.ndarray:
        if source.is_fp32() and target.is_bf16():
            return data.astype(ml_dtypes.bfloat16).view(np.uint16)
        if source.is_bf16() and target.is_fp32():
            return data.view(ml_dtypes.bfloat16).astype(np.float32).view(np.uint32)
        return convert(data, source, target, mode)

    interpreter._convert_float = rounded


@functools.cache
def _skip_idle_work() -> None:
    """Turn off two steps of the interpreter that change no result and take most of its time."""
    from triton.runtime import interpreter

    # It tests each integer operation for overflow, and then drops the answer, since its `debug` option is off.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # It swaps NumPy versions into `triton.language` at every call of a jit function, and undoes that after a launch.
    # This process only interprets, so they can stay.
    patch_language = interpreter._patch_lang

    @functools.cache
    def patch_for_good(function: Any) -> SimpleNamespace:
        patch_language(function)
        return SimpleNamespace(restore=lambda: None)

    interpreter._patch_lang = patch_for_good
