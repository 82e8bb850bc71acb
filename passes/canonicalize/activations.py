"""An activation that no projection absorbed  ->  its one canonical spelling."""

import onnx_graphsurgeon as gs

from ..analysis.activations import activation_after, activation_functions
from ..ir.graph import Graph


def canonical_activations(graph: Graph) -> None:
    graph.rewrite([node for node in graph.nodes() if graph.is_activation(node.outputs[0])], _respell)


def _respell(graph: Graph, node: gs.Node) -> None:
    for z in node.outputs:
        if z.name and (found := activation_after(graph, z)):
            if any(reader.outputs[0] is found[1] and reader.op == found[0] for reader in z.outputs):
                continue  # it has that spelling already
            tensors = {"z": z}
            graph.inline(activation_functions()[found[0]].node, tensors)
            graph.replace(found[1], tensors["out"])
