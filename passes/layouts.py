"""Chains of Reshape, Transpose, Split, Slice and the like  ->  the little that they do in all.

An index tensor is pushed through the chain, so its spelling does not matter.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from trtfuse.passes.flow import LAYOUTS, Level, producer, readers
from trtfuse.passes.graph import Graph
from trtfuse.passes.probe import Probe, Shape
from trtfuse.passes.sizes import reshape

SWAP = (1, 0, 2)  # between [seq, batch, hidden] and [batch, seq, hidden]

BY_HEAD = (0, 2, 1, 3)  # between [batch, seq, heads, head_size] and [batch, heads, seq, head_size]


class View(NamedTuple):
    """A tensor's rows are those of `base`, under SWAP if `swapped`, cut down to `columns` unless that is None."""

    base: gs.Tensor
    swapped: bool = False
    columns: np.ndarray | None = None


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
        while is_read and not (view := next(views(graph, end), None)):  # then as much of the chain as is one
            is_read = (writer := producer(end)) is not None and is_layout(graph, writer)
            end = writer.inputs[0] if writer is not None else end
        if is_read and view:
            tensor = transpose(graph, view.base, SWAP) if view.swapped else view.base
            if view.columns is not None:
                tensor = select_columns(graph, tensor, view.columns)
            graph.replace(end, reshape(graph, tensor, graph.shapes(end)))


def _split_heads_last(graph: Graph, end: gs.Tensor) -> bool:
    """Q, K or V, cut from one projection after heads were split  ->  cut first. TensorRT-RTX crashes on the former."""
    if not is_layout(graph, end.inputs[0]):
        return False
    by_token = graph.add("Transpose", end, perm=list(BY_HEAD))
    view = next(views(graph, by_token), None)
    if view is None or view.swapped or view.columns is None or not is_run(view.columns) or graph.rank(view.base) != 3:
        return False
    own = reshape(graph, select_columns(graph, view.base, view.columns), graph.shapes(by_token))
    graph.replace(end, transpose(graph, own, BY_HEAD))
    return True


def is_layout(graph: Graph, node: gs.Node) -> bool:
    """Whether the node rearranges an activation in a way that only shapes decide."""
    if node.op not in LAYOUTS or node.domain or not graph.is_activation(node.inputs[0]):
        return False
    return all(graph.levels.of(tensor) <= Level.SHAPE for tensor in node.inputs[1:])


def indices(probe: Probe, tensor: gs.Tensor) -> np.ndarray:
    shape = probe.shape(tensor)
    return np.arange(math.prod(shape)).reshape(shape)


def push(probe: Probe, start: gs.Tensor, end: gs.Tensor) -> np.ndarray:
    """For each element of `end`, its flat index in `start`."""
    return probe.evaluate([end], [(start, indices(probe, start))])[0]


def views(graph: Graph, end: gs.Tensor) -> Iterator[View]:
    """Each way to see `end` as a view of an earlier tensor, the earliest first."""
    chain = [end]
    while (node := producer(chain[-1])) is not None and is_layout(graph, node):
        chain.append(node.inputs[0])
    for base in reversed(chain[1:]):
        if view := _view(graph, base, end):
            yield view


def _view(graph: Graph, base: gs.Tensor, end: gs.Tensor) -> View | None:
    pairs = list(zip(graph.shapes(base), graph.shapes(end)))
    same_size = all(math.prod(a) == math.prod(b) for a, b in pairs)
    widths = {(a[-1], _row_width(a, b)) if a and b else (0, 0) for a, b in pairs}
    base_width, width = widths.pop()
    same_rows = width and not widths
    if not (same_size or same_rows) or not math.prod(pairs[0][1]):
        return None
    pushed = [(indices(probe, base), push(probe, base, end)) for probe in graph.probes[:2]]
    for swapped in (False, True) if graph.rank(base) == 3 else (False,):
        trials = [(start.transpose(SWAP) if swapped else start, found) for start, found in pushed]
        if same_size and all(np.array_equal(start.ravel(), found.ravel()) for start, found in trials):
            return View(base, swapped)
        if same_rows:
            columns = pushed[0][1].ravel()[:width] % base_width
            if all(np.array_equal(start[..., columns].ravel(), found.ravel()) for start, found in trials):
                return View(base, swapped, columns)
    return None


def _row_width(base: Shape, end: Shape) -> int:
    """How many elements `end` has for each row of `base`, if its leading axes count those rows. Else 0."""
    rows = math.prod(base[:-1])
    return next((math.prod(end[axis:]) for axis in range(len(end)) if math.prod(end[:axis]) == rows), 0)


def transpose(graph: Graph, tensor: gs.Tensor, perm: Sequence[int]) -> gs.Tensor:
    return tensor if list(perm) == sorted(perm) else graph.add("Transpose", tensor, perm=list(perm))


def is_run(columns: np.ndarray) -> bool:
    return bool(np.all(np.diff(columns) == 1))


def select_columns(graph: Graph, tensor: gs.Tensor, columns: np.ndarray) -> gs.Tensor:
    if is_run(columns):
        return graph.add("Slice", tensor, [int(columns[0])], [int(columns[-1]) + 1], [-1])
    return graph.add("Gather", tensor, columns.astype(np.int64), axis=-1)
