"""Shape(activation)  ->  the same sizes, taken from the graph's inputs.

An activation whose shape is read cannot be fused away, and masks computed from it cannot be shared between layers.
"""

import math

import onnx_graphsurgeon as gs

from ..ir.declined import Declined
from ..ir.dims import as_product, shape_tensor, size_tensor
from ..ir.graph import Graph


def resolve_shape_reads(graph: Graph) -> None:
    graph.rewrite(graph.nodes("Shape", "Size"), _resolve)


def _resolve(graph: Graph, node: gs.Node) -> None:
    (sizes,) = node.outputs
    shape = graph.shape(node.inputs[0])[node.attrs.get("start", 0) : node.attrs.get("end")]
    if not all(map(as_product, shape)):  # the tracer knows more of such a size from its Shape than from arithmetic
        raise Declined("a size is no multiple of the batch and sequence lengths")
    if node.op == "Size":
        graph.replace(sizes, graph.add("Squeeze", size_tensor(graph, math.prod(shape))))
    else:
        graph.replace(sizes, shape_tensor(graph, shape))
