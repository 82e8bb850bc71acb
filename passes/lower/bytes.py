"""uint8 masks and what is computed from them  ->  int32, since TensorRT takes uint8 only at a network's edges."""

import numpy as np
import onnx_graphsurgeon as gs
from onnx import TensorProto

from ..ir.declined import Declined
from ..ir.graph import Graph
from ..ir.identity import IdentityMap
from ..ir.traversal import COMPARISONS, LAYOUTS, is_op

_WRAPPING = ("Add", "Mul", "Sub")
_OPS = (*LAYOUTS, *_WRAPPING, *COMPARISONS, "Cast", "Concat", "Expand", "GatherND", "Max", "Min", "Tile", "Where")
_INT32 = np.dtype(np.int32)


def has_bytes(graph: Graph) -> bool:
    return any(_is_byte(graph, tensor) for node in graph.nodes(*_OPS) for tensor in (*node.inputs, *node.outputs))


def widen_bytes(graph: Graph) -> None:
    wide: IdentityMap[gs.Tensor, gs.Tensor] = IdentityMap()
    swaps = []
    for node in graph.nodes(*_OPS):
        reads_bytes = any(_is_byte(graph, tensor) for tensor in node.inputs)
        writes_bytes = _is_byte(graph, node.outputs[0])
        is_at_an_edge = is_op(node, "Cast") and node.inputs[0] not in wide and not writes_bytes
        if is_at_an_edge or not (reads_bytes or writes_bytes):
            continue
        graph.scope = node.name
        inputs = [wide.get(x) or graph.cast(x, _INT32) if _is_byte(graph, x) else x for x in node.inputs]
        results = graph.clone(node, inputs, **({"to": TensorProto.INT32} if node.op == "Cast" and writes_bytes else {}))
        for old, new in zip(node.outputs, results):
            if writes_bytes:
                if node.op in _WRAPPING or (node.op == "Cast" and graph.dtype(node.inputs[0]).kind != "b"):
                    new = _wrapped(graph, new)
                wide[old], new = new, graph.cast(new, np.dtype(np.uint8))  # it stays only for an output
            swaps.append((old, new))
    for old, new in swaps:
        graph.replace(old, new)


def _wrapped(graph: Graph, tensor: gs.Tensor) -> gs.Tensor:
    """The tensor modulo 256. The second step is for a runtime that keeps the sign of a negative number."""
    for _ in range(2):
        shifted = graph.add("Add", tensor, np.int32(256))
        tensor = graph.add("Sub", shifted, graph.add("Mul", graph.add("Div", shifted, np.int32(256)), np.int32(256)))
    return tensor


def _is_byte(graph: Graph, tensor: gs.Tensor) -> bool:
    """A quantizer's bytes are left alone."""
    try:
        if not tensor.name or graph.is_activation(tensor) or graph.dtype(tensor) != np.uint8:
            return False
    except Declined:
        return False
    is_stored = isinstance(tensor, gs.Constant)
    return not (is_stored and any(graph.is_activation(reader.outputs[0]) for reader in tensor.outputs))
