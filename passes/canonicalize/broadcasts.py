"""op(Expand(x))  ->  Expand(op(x)), or just op(x). A pooler's mask then stays [batch, seq, 1]."""

import numpy as np
import onnx_graphsurgeon as gs

from ..ir.dims import expand
from ..ir.graph import Graph
from ..ir.traversal import ELEMENTWISE, optional_input, producer


def delay_broadcasts(graph: Graph) -> None:
    graph.rewrite(graph.nodes(*ELEMENTWISE, "ReduceSum"), _delay)


def _delay(graph: Graph, node: gs.Node) -> None:
    inputs = [wide.inputs[0] if (wide := producer(tensor, "Expand")) else tensor for tensor in node.inputs]
    if all(new is old for new, old in zip(inputs, node.inputs)):
        return
    if node.op == "ReduceSum" and not _sums_real_elements(graph, node, inputs[0]):
        return
    graph.replace(node.outputs[0], expand(graph, graph.clone(node, inputs)[0], graph.shapes(node.outputs[0])))


def _sums_real_elements(graph: Graph, node: gs.Node, small: gs.Tensor) -> bool:
    axes, pairs = optional_input(node, 1), list(zip(graph.shapes(small), graph.shapes(node.inputs[0])))
    if not isinstance(axes, gs.Constant) or not axes.values.size or graph.rank(small) != graph.rank(node.inputs[0]):
        return False
    return all(np.array_equal(np.take(own, axes.values), np.take(wide, axes.values)) for own, wide in pairs)
