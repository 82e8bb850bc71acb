"""A source's symmetric Q/DQ  ->  MatMul(DQ(Q(x)), DQ(codes)) for each projection, with the source's own scales.

Other quantizers stand between the nodes of a fusion, and TensorRT gains nothing from them. So a stored tensor that is
no projection's weight is dequantized once, and a rounding that feeds no projection is dropped.
"""

import numpy as np
import onnx_graphsurgeon as gs

from trtfuse.plugins.ops.quantized import FORMATS

from ..analysis.quantizers import Rounding, has_only_symmetric_quantizers, is_symmetric, rounding_of, stored_weight
from ..analysis.views import is_layout
from ..ir.graph import Graph
from ..ir.identity import ByIdentity, IdentitySet
from ..ir.traversal import Level, producer

_EXPANDED = ("int8", "uint8", "int32", "float8_e4m3fn")  # TensorRT has kernels of its own for 4-bit weights


def canonical_quantizers(graph: Graph) -> None:
    if not graph.nodes("DequantizeLinear") or not has_only_symmetric_quantizers(graph):
        return
    kept = IdentitySet(x for conv in graph.nodes("Conv") for x in conv.inputs[:2] if _is_dequantized(x))
    matrices: dict[ByIdentity, gs.Tensor] = {}  # layers may share a weight
    products = [node for node in graph.nodes("MatMul") if graph.is_activation(node.inputs[0])]
    graph.rewrite(products, lambda graph, node: _projection(graph, node, matrices, kept))
    others = [node for node in graph.nodes("DequantizeLinear") if node.outputs[0] not in kept]
    graph.rewrite([node for node in others if graph.levels.of(node.outputs[0]) == Level.CONSTANT], _dequantize)
    if matrices:
        graph.rewrite([node for node in others if node.inputs], _drop)


def _is_dequantized(tensor: gs.Tensor) -> bool:
    return (node := producer(tensor, "DequantizeLinear")) is not None and is_symmetric(node)


def _projection(
    graph: Graph, matmul: gs.Node, matrices: dict[ByIdentity, gs.Tensor], kept: IdentitySet[gs.Tensor]
) -> None:
    x, weight = matmul.inputs
    if (key := ByIdentity(weight)) not in matrices:
        if (stored := stored_weight(graph, weight)) is None:
            return
        matrices[key] = graph.add("DequantizeLinear", np.ascontiguousarray(stored.codes), stored.scales, axis=1)
    if rounding := _rounding_before(graph, x, kept):
        scale, zero = rounding.scale.values.reshape(()), np.zeros((), FORMATS[rounding.format].dtype)
        x = graph.add("DequantizeLinear", graph.add("QuantizeLinear", rounding.x, scale, zero), scale, zero)
    kept.update([x, matrices[key]])
    graph.replace(matmul.outputs[0], graph.add("MatMul", x, matrices[key]))


def _rounding_before(graph: Graph, tensor: gs.Tensor, kept: IdentitySet[gs.Tensor]) -> Rounding | None:
    """The nearest rounding, moved past any layout ops. It stays in `kept` for its other readers, such as a residual."""
    if rounding := rounding_of(tensor):
        kept.add(tensor)
        return rounding
    node = producer(tensor)
    if node is None or not is_layout(graph, node) or not (rounding := _rounding_before(graph, node.inputs[0], kept)):
        return None
    return rounding._replace(x=graph.clone(node, [rounding.x, *node.inputs[1:]])[node.outputs.index(tensor)])


def _dequantize(graph: Graph, node: gs.Node) -> None:
    if graph.dtype(node.inputs[0]).name in _EXPANDED and not node.attrs.get("block_size"):
        graph.replace(node.outputs[0], graph.constant(graph.fixed(node.outputs[0]), name=node.outputs[0].name))


def _drop(graph: Graph, node: gs.Node) -> None:
    if rounding := rounding_of(node.outputs[0]):
        graph.replace(node.outputs[0], rounding.x)
        graph.dropped_quantizers += 1
