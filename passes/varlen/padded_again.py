"""Find the layers of a packed graph that still run on padded rows, and say why."""

import onnx_graphsurgeon as gs

from trtfuse.plugins.ops.base import Kind
from trtfuse.plugins.ops.catalog import fused_op

from ..analysis.tokens import PackedRewrite
from ..ir.declined import PaddedAgain
from ..ir.graph import Graph, origin
from ..ir.identity import IdentityMap, IdentitySet
from ..ir.traversal import ancestors, is_lookup, is_op, kind_of


def padded_again(graph: Graph, plans: IdentityMap[gs.Node, PackedRewrite]) -> list[PaddedAgain]:
    """The first nodes that take packed rows back to [batch, seq, ...], from the first projection to the last attention.

    `plans` has the nodes that are to be packed. The embedding and the head are no layers, and are left out.
    """
    blocks = [node for node in graph.nodes() if kind_of(node) is Kind.ATTENTION or _is_softmax_of_scores(graph, node)]
    in_layers, found = IdentitySet[gs.Tensor](), []
    for node in ancestors(block.outputs[0] for block in blocks):
        reads = [tensor for tensor in node.inputs if tensor in in_layers]
        if (reads or kind_of(node) is Kind.PROJECTION) and not is_lookup(node) and not is_op(node, "Shape", "Size"):
            in_layers.update(node.outputs)
            if node not in plans and any(tensor.inputs[0] in plans for tensor in reads):
                found.append(PaddedAgain(origin(node.name), _cause(node)))
    return list(dict.fromkeys(found))


def _is_softmax_of_scores(graph: Graph, node: gs.Node) -> bool:
    return is_op(node, "Softmax") and any(miss.node == origin(node.name) for miss in graph.missed)


def _cause(node: gs.Node) -> str:
    op = fused_op(node.domain, node.op)
    if op is None or op.kind is not Kind.ATTENTION:
        return f"its {node.op} is not known to treat each token alone"
    if "bias" in op.inputs:
        return "its mask is an explicit bias"
    if op.packed_variant and op.uses_distances(node.attrs):
        return "it depends on distances, which holes in a mask would change; varlen packed has no holes"
    return "it does not attend within each sequence under the model's padding mask"
