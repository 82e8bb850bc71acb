"""A chain of Reshape, Transpose, Split and Slice  ->  the fewest ops that have the same effect."""

import onnx_graphsurgeon as gs

from ..analysis.views import BY_HEAD, SWAP, is_layout, is_run, select_columns, transpose, views
from ..ir.dims import reshape
from ..ir.graph import Graph
from ..ir.traversal import LAYOUTS, producer, readers


def collapse_layouts(graph: Graph) -> None:
    graph.rewrite(graph.nodes(*LAYOUTS), _collapse)
    graph.rewrite(graph.nodes("Transpose"), _join_transposes)


def _join_transposes(graph: Graph, node: gs.Node) -> None:
    if (first := producer(node.inputs[0], "Transpose")) is not None and "perm" in first.attrs and "perm" in node.attrs:
        perm = [first.attrs["perm"][axis] for axis in node.attrs["perm"]]
        graph.replace(node.outputs[0], transpose(graph, first.inputs[0], perm))


def _collapse(graph: Graph, node: gs.Node) -> None:
    for end in node.outputs:
        is_read = graph.is_output(end) or not all(is_layout(graph, reader) for reader in readers(end))
        if is_read and graph.rank(end) == 4 and _split_heads_last(graph, end):
            continue
        while is_read and not (view := next(views(graph, end), None)):  # try a shorter part of the chain
            is_read = (writer := producer(end)) is not None and is_layout(graph, writer)
            end = writer.inputs[0] if writer is not None else end
        if is_read and view:
            tensor = transpose(graph, view.base, SWAP) if view.swapped else view.base
            if view.columns is not None:
                tensor = select_columns(graph, tensor, view.columns)
            graph.replace(end, reshape(graph, tensor, graph.shape(end)))


def _split_heads_last(graph: Graph, end: gs.Tensor) -> bool:
    """Cut Q, K or V from a merged projection before heads are split. The reverse crashes TensorRT-RTX."""
    if not is_layout(graph, end.inputs[0]):
        return False
    by_token = graph.add("Transpose", end, perm=list(BY_HEAD))
    view = next(views(graph, by_token), None)
    if view is None or view.swapped or view.columns is None or not is_run(view.columns) or graph.rank(view.base) != 3:
        return False
    own = reshape(graph, select_columns(graph, view.base, view.columns), graph.shape(by_token))
    graph.replace(end, transpose(graph, own, BY_HEAD))
    return True
