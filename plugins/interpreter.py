"""Run a kernel on NumPy arrays in Triton's interpreter.

Triton settles on interpreting or compiling when it is imported, so the interpreter lives in a child process.
"""

import atexit
import importlib.util
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from trtfuse.plugins.arguments import by_parameter, triton_type
from trtfuse.plugins.errors import Error, Unsupported, one_line
from trtfuse.plugins.op import Attributes, Launch, Operand, PluginOp

_ARCH = 90  # whose tiles are used
_lock = threading.Lock()
_children: dict[int, subprocess.Popen[bytes]] = {}  # by the id of the parent, which a fork changes


def interpret(
    op: PluginOp, arrays: Sequence[np.ndarray], attrs: Attributes, launch: Launch | None = None
) -> list[np.ndarray]:
    inputs = [Operand(array.shape, array.dtype.name) for array in arrays]
    request = op, list(arrays), op.results(inputs, attrs), launch or op.launch(inputs, attrs, _ARCH)
    with _lock:
        child = _children.get(os.getpid()) or _start()
        assert child.stdin and child.stdout
        try:
            pickle.dump(request, child.stdin)
            child.stdin.flush()
            reply = pickle.load(child.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            reply = "its process died"
            _stop()
        except BaseException:  # the reply that is under way would answer the next request
            _stop()
            raise
    if isinstance(reply, str):
        raise Error(f"Triton's interpreter failed on {op.op_type}: {reply}")
    return reply


def _start() -> subprocess.Popen[bytes]:
    if importlib.util.find_spec("triton") is None:
        raise Unsupported("the kernels need Triton; install trtfuse's `kernels` extra")
    command, environment = [sys.executable, "-P", "-m", __name__], os.environ | {"TRITON_INTERPRET": "1"}
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    _children[os.getpid()] = subprocess.Popen(command, env=environment, **pipes)
    return _children[os.getpid()]


@atexit.register
def _stop() -> None:
    if child := _children.pop(os.getpid(), None):
        child.kill()
        child.communicate()


def _run(op: PluginOp, arrays: list[np.ndarray], results: list[Operand], launch: Launch) -> list[np.ndarray]:
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle

    from trtfuse.plugins.kernels import KERNELS

    def pointer(array: np.ndarray) -> Any:  # the interpreter's own way to a pointer needs PyTorch
        kind = tl.str_to_ty(f"*{triton_type(array.dtype.name)}", None)
        return tl.tensor(TensorHandle(np.array([array.ctypes.data], np.uint64), kind), kind)

    outputs = [np.full(result.shape, np.nan, result.dtype) for result in results]  # so that a missed element shows
    tensors = [*(np.ascontiguousarray(array) for array in arrays), *outputs]
    values = dict(zip((*op.inputs, *op.outputs), map(pointer, tensors))) | launch.scalars | launch.constants
    kernel = KERNELS[launch.kernel]
    with np.errstate(all="ignore"):
        kernel[launch.grid](**by_parameter(kernel.arg_names, values))
    return outputs


def _round_to_nearest() -> None:
    """The interpreter cuts fp32 down to bf16, where a GPU rounds."""
    from triton.runtime import interpreter

    convert = interpreter._convert_float

    def rounded(data: np.ndarray, source: Any, target: Any, mode: Any) -> np.ndarray:
        if source.is_fp32() and target.is_bf16():
            return data.astype(ml_dtypes.bfloat16).view(np.uint16)
        if source.is_bf16() and target.is_fp32():
            return data.view(ml_dtypes.bfloat16).astype(np.float32).view(np.uint32)
        return convert(data, source, target, mode)

    interpreter._convert_float = rounded


def _serve() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    _round_to_nearest()
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        request = pickle.load(sys.stdin.buffer)
        try:
            reply: object = _run(*request)
        except Exception as error:
            reply = one_line(error)
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    _serve()
