"""What is computed from shapes, and is the same at every size  ->  a constant. An If on one  ->  its branch.

A head size that is read from a shape is folded, and `max(seq, 4096)` is not, though every probe may give 4096.
"""

import numpy as np
import onnx_graphsurgeon as gs
from onnx import numpy_helper

from ..analysis.sizes import small_elements
from ..dependence.tracer import Tracer
from ..ir.graph import Graph
from ..ir.serde import CAPTURES, subgraphs
from ..ir.traversal import Level, is_op


def fold_sizes(graph: Graph) -> None:
    tracer = Tracer(graph)
    graph.rewrite(graph.nodes(), lambda graph, node: _fold(graph, node, tracer))


def _fold(graph: Graph, node: gs.Node, tracer: Tracer) -> None:
    if is_op(node, "If") and isinstance(node.inputs[0], gs.Constant):
        _take_branch(graph, node)
    elif (constants := graph.folded(node)) is not None:
        for old, new in zip(node.outputs, constants):
            graph.replace(old, new)
    elif len(node.outputs) == 1 and graph.levels.of(tensor := node.outputs[0]) == Level.SHAPE:
        values = small_elements(tracer, tensor)
        if values is not None and all(value.is_constant for value in values):
            array = np.array([value.low for value in values], graph.dtype(tensor)).reshape(
                graph.probes[0].shape(tensor)
            )
            graph.replace(tensor, graph.constant(array))


def _take_branch(graph: Graph, node: gs.Node) -> None:
    branch = node.attrs["then_branch" if node.inputs[0].values.item() else "else_branch"]
    if any(inner.domain or any(subgraphs(inner)) for inner in branch.node):
        return
    tensors = dict(zip(node.attrs.get(CAPTURES, []), node.inputs[1:]))
    tensors |= {stored.name: graph.constant(numpy_helper.to_array(stored)) for stored in branch.initializer}
    graph.inline(branch.node, tensors)
    for old, result in zip(node.outputs, branch.output):
        graph.replace(old, tensors[result.name])
    graph.forget_shapes()
