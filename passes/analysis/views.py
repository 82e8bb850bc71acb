"""Work out the net effect of a chain of layout ops, such as Reshape, Transpose, Split and Slice.

A tensor of indices is run through the chain, so it does not matter how the chain is spelled.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from ..ir.graph import Graph
from ..ir.probe import Probe
from ..ir.symbolic.sizes import Sizes, is_polynomial
from ..ir.traversal import LAYOUTS, RESHAPES, Level, is_op, producer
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
        is_by_sizes = all(follows_the_sizes(graph, tensor) for tensor in node.inputs[1:])
    else:
        is_by_sizes = all(graph.levels.of(tensor) <= Level.SHAPE for tensor in node.inputs[1:])
    return is_by_sizes and _probes_show_it(graph, node)


def _probes_show_it(graph: Graph, node: gs.Node) -> bool:
    """Whether the node moves elements by one rule at all sizes, which the short probes then show.

    A cut to 32 rows has two rules. Every 32nd row is a single row at those probes, which no op can put out of order.
    """
    x = node.inputs[0]
    own, shown = graph.shape(x), map(max, *(probe.shape(x) for probe in graph.probes[:2]))
    if any(not is_polynomial(size) and probed < 2 for size, probed in zip(own, shown)):
        return False
    made = [size for output in node.outputs for size in graph.shape(output) if size not in own]
    return node.op in RESHAPES or all(map(is_polynomial, made))


def is_move(graph: Graph, node: gs.Node) -> bool:
    """Like `is_layout`, but the node may also repeat an activation's elements, or join several activations."""
    if is_op(node, "Expand", "Tile"):
        is_by_sizes = graph.levels.of(node.inputs[1]) <= Level.SHAPE
        return graph.is_activation(node.inputs[0]) and is_by_sizes and _probes_show_it(graph, node)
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
    before, after = graph.shape(base), graph.shape(end)
    same_size = math.prod(before) == math.prod(after)
    base_width, width = (before[-1], _row_width(before, after)) if before and after else (0, 0)
    same_rows = width and isinstance(base_width, int)
    if not (same_size or same_rows) or not all(math.prod(probe.shape(end)) for probe in graph.probes[:2]):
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


def _row_width(base: Sizes, end: Sizes) -> int:
    """The static number of elements that `end` has for each row of `base`, or 0 if its leading axes count no rows."""
    rows = math.prod(base[:-1])
    width = next((math.prod(end[axis:]) for axis in range(len(end)) if math.prod(end[:axis]) == rows), 0)
    return width if isinstance(width, int) else 0


def transpose(graph: Graph, tensor: gs.Tensor, perm: Sequence[int]) -> gs.Tensor:
    return tensor if list(perm) == sorted(perm) else graph.add("Transpose", tensor, perm=list(perm))


def is_run(columns: np.ndarray) -> bool:
    """Whether the columns are consecutive."""
    return bool(np.all(np.diff(columns) == 1))


def select_columns(graph: Graph, tensor: gs.Tensor, columns: np.ndarray) -> gs.Tensor:
    if is_run(columns):
        return graph.add("Slice", tensor, [int(columns[0])], [int(columns[-1]) + 1], [-1])
    return graph.add("Gather", tensor, columns.astype(np.int64), axis=-1)
