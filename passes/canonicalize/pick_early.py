"""pick(token_wise(x))  ->  token_wise(pick(x)), where a pooler reads one token of each sequence and nothing else.

So the last layer's output projection, norms and FFN run on [batch, hidden].
"""

import onnx_graphsurgeon as gs

from ..analysis.tokens import PackedRewrite, Pick, Tokens, pick_of, token_wise
from ..analysis.views import transpose
from ..ir.dims import reshape
from ..ir.graph import Graph
from ..ir.identity import IdentityMap, IdentitySet
from ..ir.traversal import LAYOUTS, readers


def pick_early(graph: Graph) -> None:
    graph.rewrite(graph.nodes("Gather", "Slice"), _sink)


def _sink(graph: Graph, node: gs.Node) -> None:
    if (pick := pick_of(graph, node)) is None:
        return
    region, plans = IdentitySet([node]), []  # nodes of which only the picked rows are read, last first
    for other in reversed(graph.nodes()):
        outputs = other.outputs
        read_by = IdentitySet(reader for tensor in outputs for reader in readers(tensor))
        is_inside = read_by and read_by <= region and not any(map(graph.is_output, outputs))
        if is_inside and graph.is_activation(outputs[0]) and (plan := token_wise(graph, other)):
            region.add(other)
            plans.append((other, plan))
    if any(other.op not in LAYOUTS for other, _ in plans):
        graph.replace(node.outputs[0], reshape(graph, _picked(graph, node, pick, plans), graph.shape(node.outputs[0])))


def _picked(graph: Graph, node: gs.Node, pick: Pick, plans: list[tuple[gs.Node, PackedRewrite]]) -> gs.Tensor:
    """Rebuild the region on the picked rows. They form a packed tensor, so the packed rewrites apply."""
    rows: IdentityMap[gs.Tensor, gs.Tensor] = IdentityMap()

    def row(tensor: gs.Tensor, tokens: Tokens) -> gs.Tensor:
        if tensor in rows:
            return rows[tensor]
        taken = graph.add("Gather", tensor, pick.column, axis=tokens.seq)
        order = [axis - (axis > tokens.seq) for axis in tokens.order if axis != tokens.seq]
        return transpose(graph, taken, order)

    for other, plan in reversed(plans):
        graph.scope = other.name
        results = plan.build([row(tensor, tokens) if tokens else tensor for tensor, tokens in plan.reads])
        rows.update(zip(other.outputs, results))
    return row(node.inputs[0], pick.source)
