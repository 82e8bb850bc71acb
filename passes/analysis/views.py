"""Chains of Reshape, Transpose, Split, Slice and the like  ->  the little that they do in all.

An index tensor is pushed through the chain, so its spelling does not matter.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from ..ir.graph import Graph
from ..ir.probe import Probe, Shape
from ..ir.traversal import LAYOUTS, Level, producer

SWAP = (1, 0, 2)  # between [seq, batch, hidden] and [batch, seq, hidden]

BY_HEAD = (0, 2, 1, 3)  # between [batch, seq, heads, head_size] and [batch, heads, seq, head_size]


class View(NamedTuple):
    """A tensor's rows are those of `base`, under SWAP if `swapped`, cut down to `columns` unless that is None."""

    base: gs.Tensor
    swapped: bool = False
    columns: np.ndarray | None = None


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
