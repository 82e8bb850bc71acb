"""Register the fused ops with `tensorrt.plugin`, each in two forms. A node's `aot` attribute chooses between them.

The ahead-of-time form embeds PTX in the engine, which then needs no Python. The just-in-time form launches the same
PTX from Python. TensorRT reads each callback's signature and annotations, so they are built per op.
"""

import collections
import importlib
import inspect
import threading
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from trtfuse.errors import Error, Unsupported, one_line

from .launch.driver import current_device, launch_op
from .launch.gpu import require_gpu
from .ops.base import DOMAIN, Operand, PluginOp
from .ops.catalog import OPS

_DTYPES = {"FLOAT": "float32", "HALF": "float16", "BF16": "bfloat16", "INT32": "int32", "INT64": "int64"}
_registered: set[str] = set()  # TensorRT refuses a second registration
_lock = threading.Lock()
_failures: collections.deque[str] = collections.deque(maxlen=8)


def register_plugins(op_types: Iterable[str] | None = None) -> None:
    """Register trtfuse's plugins with full TensorRT. A second call does no harm.

    Call this before your own TensorRT code parses a fused file, or loads an engine that was built with `jit`.

    Args:
        op_types: The plugins to register, such as `["SkipNorm"]`. The default is all of them.

    Raises:
        Unsupported: Full TensorRT is not installed.
    """
    plugins = {op_type: op for op_type, op in OPS.items() if isinstance(op, PluginOp)}
    try:
        trtp = importlib.import_module("tensorrt.plugin")
    except ImportError:
        raise Unsupported("plugins need full TensorRT; install trtfuse's `tensorrt` extra") from None
    with _lock:
        for op_type in plugins if op_types is None else op_types:
            if op_type not in plugins:
                raise Error(f"this version of trtfuse has no plugin {op_type!r}")
            if op_type not in _registered:
                _register(trtp, plugins[op_type])
                _registered.add(op_type)


def take_plugin_failures() -> list[str]:
    """Return and clear the exceptions of the plugins' callbacks. TensorRT only prints them."""
    failures = list(dict.fromkeys(_failures))
    _failures.clear()
    return failures


def _register(trtp: Any, op: PluginOp) -> None:
    count, plugin_id = len(op.inputs), f"{DOMAIN}::{op.op_type}"

    def describe(*descs: Any, **attrs: Any) -> tuple[Any, ...]:
        # The types pass through as TensorRT's own, and the sizes as its symbols.
        results = op.results([Operand(tuple(desc.shape_expr), desc.dtype) for desc in descs], attrs)
        return tuple(trtp.from_shape_expr(result.shape, result.dtype) for result in results)

    def ahead_of_time(*arguments: Any) -> tuple[str, str, Any, Any]:
        from .launch.ptx import compile_kernel

        inputs, attrs = [*map(_symbolic, arguments[:count])], dict(zip(op.attributes, arguments[count:]))
        arch = require_gpu(0).arch  # the builder's
        launch = op.launch(inputs, attrs, arch)
        kernel = compile_kernel(op, inputs, attrs, launch, arch)
        parameters = trtp.KernelLaunchParams(*launch.grid, block_x=kernel.threads, shared_mem=kernel.shared)
        scalars = tuple(trtp.SymInt32(size) for size in launch.scalars.values())
        return kernel.name, kernel.ptx, parameters, trtp.SymIntExprs.from_tuple(scalars)

    def just_in_time(*arguments: Any, stream: int) -> None:
        tensors, attrs, outputs = arguments[:count], dict(zip(op.attributes, arguments[count:])), arguments[-1]
        inputs = [Operand(tuple(tensor.shape), _DTYPES[tensor.dtype.name]) for tensor in tensors]
        pointers = [tensor.data_ptr for tensor in (*tensors, *outputs)]
        launch_op(op, inputs, attrs, pointers, stream, require_gpu(current_device()).arch)

    descs = dict.fromkeys(op.inputs, trtp.TensorDesc) | op.attributes
    outputs = types.GenericAlias(tuple, (trtp.TensorDesc,) * len(op.outputs))
    kernel_and_launch = types.GenericAlias(tuple, (str, str, trtp.KernelLaunchParams, trtp.SymExprs))
    trtp.register(plugin_id)(_callback(op, describe, descs, (), outputs))
    trtp.aot_impl(plugin_id)(_callback(op, ahead_of_time, descs, ("outputs", "tactic"), kernel_and_launch))
    tensors = dict.fromkeys(op.inputs, trtp.Tensor) | op.attributes
    trtp.impl(plugin_id)(_callback(op, just_in_time, tensors, ("outputs", "stream"), None))


def _callback(
    op: PluginOp, function: Callable[..., Any], typed: Mapping[str, Any], plain: Sequence[str], result: Any
) -> Any:
    """Wrap `function` in the signature that TensorRT inspects, and record its exceptions."""

    def callback(*arguments: Any, **keywords: Any) -> Any:
        try:
            return function(*arguments, **keywords)
        except Exception as error:
            _failures.append(f"plugin {op.op_type} raised {type(error).__name__}: {one_line(error)}")
            raise

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [inspect.Parameter(name, kind, annotation=annotation) for name, annotation in typed.items()]
    parameters += [inspect.Parameter(name, kind) for name in plain]
    callback.__signature__ = inspect.Signature(parameters, return_annotation=result)  # type: ignore[attr-defined]
    return callback


def _symbolic(desc: Any) -> Operand:
    """Static sizes as ints, since kernels take widths as constants, and dynamic ones as symbols."""
    sizes = (size if size >= 0 else symbol for size, symbol in zip(desc.shape, desc.shape_expr))
    return Operand(tuple(sizes), _DTYPES[desc.dtype.name])
