"""op(Expand(x))  ->  Expand(op(x)), or just op(x). A pooler's mask then stays [batch, seq, 1]."""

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
    graph.replace(node.outputs[0], expand(graph, graph.clone(node, inputs)[0], graph.shape(node.outputs[0])))


def _sums_real_elements(graph: Graph, node: gs.Node, small: gs.Tensor) -> bool:
    axes, own, wide = optional_input(node, 1), graph.shape(small), graph.shape(node.inputs[0])
    if not isinstance(axes, gs.Constant) or not axes.values.size or len(own) != len(wide):
        return False
    return all(own[axis] == wide[axis] for axis in axes.values.ravel())
