"""Shape(activation)  ->  the same sizes, taken from the graph's inputs.

An activation whose shape is read cannot be fused away, and masks computed from it cannot be shared between layers.
"""

import onnx_graphsurgeon as gs

from ..ir.dims import shape_tensor
from ..ir.graph import Graph


def resolve_shape_reads(graph: Graph) -> None:
    graph.rewrite(graph.nodes("Shape", "Size"), _resolve)


def _resolve(graph: Graph, node: gs.Node) -> None:
    (sizes,) = node.outputs
    resolved = shape_tensor(graph, tuple(tuple(probe.value(sizes).ravel().tolist()) for probe in graph.probes))
    graph.replace(sizes, graph.add("Squeeze", resolved) if node.op == "Size" else resolved)
