"""Run a fused graph with no GPU: the kernels in Triton's interpreter, and the other nodes in NumPy."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from trtfuse.passes.ir.evaluate import Operation, Operations
from trtfuse.passes.ir.serde import CAPTURES
from trtfuse.plugins.launch.interpreter import interpret
from trtfuse.plugins.ops.base import PluginOp

from ...errors import RunFailed, Unsupported, one_line
from ...formats.metadata import Metadata
from ...onnx_model.cpu_runner import Arrays
from ...onnx_model.half_emulation import widened
from ...onnx_model.light_model import LightModel
from ...onnx_model.normalize import import_graph
from ..buffers import Buffer
from .base import Backend, deliver


def load_steps(model: LightModel) -> tuple[gs.Graph, list[tuple[gs.Node, Operation]]]:
    graph, operations = import_graph(model), Operations()
    steps = [(node, operations.of(node)) for node in graph.nodes]
    for node, operation in steps:
        if not operation.is_known:
            raise Unsupported(f"runtime kernels cannot run {node.op} node {node.name!r}; use runtime onnxruntime")
    return graph, steps


def run_in_numpy(node: gs.Node, operation: Operation, arrays: Sequence[np.ndarray | None]) -> list[np.ndarray]:
    """Half precision is computed in fp32 and then rounded, as a GPU does."""
    floats = [a.dtype for a in arrays if isinstance(a, np.ndarray) and widened(a.ravel()[:0]).dtype == np.float32]
    half = floats[0] if floats and floats[0] != np.float32 else None
    try:
        if half is None or node.op in ("Cast", "CastLike") or CAPTURES in node.attrs:
            return operation.run(arrays)
        results = operation.run([None if array is None else widened(array) for array in arrays])
    except Exception as error:  # the evaluator raises whatever NumPy does
        raise RunFailed(f"{node.op} node {node.name!r} fails: {one_line(error)}") from None
    with np.errstate(over="ignore"):
        return [result.astype(half) if result.dtype == np.float32 else result for result in results]


class InterpretedKernels(Backend):
    ran, on, is_slow = "kernels", "Triton's interpreter on the CPU", True

    def __init__(self, model: LightModel, metadata: Metadata) -> None:
        super().__init__(metadata)
        self._graph, self._steps = load_steps(model.detached())

    def run(self, feed: Arrays, out: Mapping[str, Buffer], profile: int = 0) -> dict[str, np.ndarray]:
        values = dict(feed)

        def read(tensor: gs.Tensor) -> np.ndarray:
            return tensor.values if isinstance(tensor, gs.Constant) else values[tensor.name]

        for node, operation in self._steps:
            if isinstance(operation.fused, PluginOp):
                results = interpret(operation.fused, [*map(read, node.inputs)], node.attrs)
            else:
                results = run_in_numpy(node, operation, [read(t) if t.name else None for t in node.inputs])
            values.update(zip((tensor.name for tensor in node.outputs), results))
        return deliver({tensor.name: np.array(read(tensor)) for tensor in self._graph.outputs}, out)
