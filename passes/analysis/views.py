"""Work out the net effect of a chain of layout ops, such as Reshape, Transpose, Split and Slice.

A tensor of indices is run through the chain, so it does not matter how the chain is spelled.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from ..ir.graph import Graph
from ..ir.probe import Probe, Shape
from ..ir.traversal import LAYOUTS, Level, is_op, producer
from .sizes import follows_the_sizes

SWAP = (1, 0, 2)  # between [seq, batch, hidden] and [batch, seq, hidden]

BY_HEAD = (0, 2, 1, 3)  # between [batch, seq, heads, head_size] and [batch, heads, seq, head_size]


class View(NamedTuple):
    """A tensor seen as the rows of `base`: transposed by SWAP if `swapped`, and cut to `columns` if given."""

    base: gs.Tensor
    swapped: bool = False
    columns: np.ndarray | None = None


def is_layout(graph: Graph, node: gs.Node) -> bool:
    """Whether the node only rearranges an activation, in a way that depends on shapes alone."""
    if node.op not in LAYOUTS or node.domain or not graph.is_activation(node.inputs[0]):
        return False
    if node.op in ("Gather", "Slice"):
        return all(follows_the_sizes(graph, tensor) for tensor in node.inputs[1:])
    return all(graph.levels.of(tensor) <= Level.SHAPE for tensor in node.inputs[1:])


def is_move(graph: Graph, node: gs.Node) -> bool:
    """Like `is_layout`, but the node may also repeat an activation's elements, or join several activations."""
    if is_op(node, "Expand", "Tile"):
        return graph.is_activation(node.inputs[0]) and graph.levels.of(node.inputs[1]) <= Level.SHAPE
    if is_op(node, "Concat"):
        return all(map(graph.is_activation, node.inputs))
    return is_layout(graph, node)


def indices(probe: Probe, tensor: gs.Tensor) -> np.ndarray:
    """An array of the tensor's shape in which each element is its own flat index."""
    shape = probe.shape(tensor)
    return np.arange(math.prod(shape)).reshape(shape)


def push(probe: Probe, start: gs.Tensor, end: gs.Tensor) -> np.ndarray:
    """For each element of `end`, its flat index in `start`."""
    return probe.evaluate([end], [(start, indices(probe, start))])[0]


def views(graph: Graph, end: gs.Tensor) -> Iterator[View]:
    """Yield each way to see `end` as a view of an earlier tensor, starting with the earliest."""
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
    """The elements that `end` has for each row of `base`, or 0 if its leading axes do not count those rows."""
    rows = math.prod(base[:-1])
    return next((math.prod(end[axis:]) for axis in range(len(end)) if math.prod(end[:axis]) == rows), 0)


def transpose(graph: Graph, tensor: gs.Tensor, perm: Sequence[int]) -> gs.Tensor:
    return tensor if list(perm) == sorted(perm) else graph.add("Transpose", tensor, perm=list(perm))


def is_run(columns: np.ndarray) -> bool:
    """Whether the columns are consecutive."""
    return bool(np.all(np.diff(columns) == 1))


def select_columns(graph: Graph, tensor: gs.Tensor, columns: np.ndarray) -> gs.Tensor:
    if is_run(columns):
        return graph.add("Slice", tensor, [int(columns[0])], [int(columns[-1]) + 1], [-1])
    return graph.add("Gather", tensor, columns.astype(np.int64), axis=-1)
