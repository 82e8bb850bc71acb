"""pick(token_wise(x))  ->  token_wise(pick(x)), where a pooler reads one token of each sequence and nothing else.

So the last layer's output projection, norms and FFN run on [batch, hidden].
"""

import math
from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from trtfuse.passes.flow import LAYOUTS, readers
from trtfuse.passes.graph import Graph
from trtfuse.passes.layouts import indices, is_layout, push, transpose
from trtfuse.passes.sizes import reshape
from trtfuse.passes.tokens import Plan, Tokens, token_wise, tokens_of


class Pick(NamedTuple):
    source: Tokens
    column: int  # from the end, if negative


def pick_of(graph: Graph, node: gs.Node) -> Pick | None:
    """What the node takes, if that is the same token of every sequence, whole."""
    if node.op not in ("Gather", "Slice") or not is_layout(graph, node):
        return None
    source, (picked,) = tokens_of(graph, node.inputs[0]), node.outputs
    if source is None:
        return None
    pairs = zip(graph.shapes(node.inputs[0]), graph.shapes(picked))
    if any(math.prod(whole) != math.prod(part) * whole[source.seq] for whole, part in pairs):
        return None
    columns = None
    for probe in graph.probes[:3]:
        start, found = indices(probe, node.inputs[0]).transpose(source.order), push(probe, node.inputs[0], picked)
        length = start.shape[1]
        matches = {c for c in range(-length, length) if np.array_equal(start[:, c].ravel(), found.ravel())}
        columns = matches if columns is None else columns & matches
    return Pick(source, columns.pop()) if columns else None


def pick_early(graph: Graph) -> None:
    graph.rewrite(graph.nodes("Gather", "Slice"), _sink)


def _sink(graph: Graph, node: gs.Node) -> None:
    if (pick := pick_of(graph, node)) is None:
        return
    region, plans = {id(node)}, []  # the nodes of which only the picked rows are needed, last first
    for other in reversed(graph.nodes()):
        outputs = other.outputs
        read_by = {id(reader) for tensor in outputs for reader in readers(tensor)}
        is_inside = read_by and read_by <= region and not any(map(graph.is_output, outputs))
        if is_inside and graph.is_activation(outputs[0]) and (plan := token_wise(graph, other)):
            region.add(id(other))
            plans.append((other, plan))
    if any(other.op not in LAYOUTS for other, _ in plans):
        graph.replace(node.outputs[0], reshape(graph, _picked(graph, node, pick, plans), graph.shapes(node.outputs[0])))


def _picked(graph: Graph, node: gs.Node, pick: Pick, plans: list[tuple[gs.Node, Plan]]) -> gs.Tensor:
    """One row a sequence is a packed tensor too, so the plans for packing serve."""
    rows: dict[int, gs.Tensor] = {}

    def row(tensor: gs.Tensor, tokens: Tokens) -> gs.Tensor:
        if id(tensor) in rows:
            return rows[id(tensor)]
        taken = graph.add("Gather", tensor, pick.column, axis=tokens.seq)
        order = [axis - (axis > tokens.seq) for axis in tokens.order if axis != tokens.seq]
        return transpose(graph, taken, order)

    for other, plan in reversed(plans):
        graph.scope = other.name
        results = plan.build([row(tensor, tokens) if tokens else tensor for tensor, tokens in plan.reads])
        rows.update(zip(map(id, other.outputs), results))
    return row(node.inputs[0], pick.source)
