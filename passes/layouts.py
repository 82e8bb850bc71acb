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
from trtfuse.passes.probe import Probe
from trtfuse.passes.sizes import reshape

SWAP = (1, 0, 2)  # between [seq, batch, hidden] and [batch, seq, hidden]


class View(NamedTuple):
    """A tensor's rows are those of `base`, under SWAP if `swapped`, cut down to `columns` unless that is None."""

    base: gs.Tensor
    swapped: bool = False
    columns: np.ndarray | None = None


def collapse_layouts(graph: Graph) -> None:
    graph.rewrite(graph.nodes(*LAYOUTS), _collapse)


def _collapse(graph: Graph, node: gs.Node) -> None:
    for end in node.outputs:
        is_read = graph.is_output(end) or not all(is_layout(graph, reader) for reader in readers(end))
        if is_read and (view := next(views(graph, end), None)):
            tensor = transpose(graph, view.base, SWAP) if view.swapped else view.base
            if view.columns is not None:
                tensor = select_columns(graph, tensor, view.columns)
            graph.replace(end, reshape(graph, tensor, graph.shapes(end)))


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
    same_rows = len({(a[-1:], b[-1:]) for a, b in pairs}) == 1 and all(
        a and b and math.prod(a[:-1]) == math.prod(b[:-1]) for a, b in pairs
    )
    if not (same_size or same_rows) or not math.prod(pairs[0][1]):
        return None
    pushed = [(indices(probe, base), push(probe, base, end)) for probe in graph.probes[:2]]
    for swapped in (False, True) if graph.rank(base) == 3 else (False,):
        trials = [(start.transpose(SWAP) if swapped else start, found) for start, found in pushed]
        if same_size and all(np.array_equal(start.ravel(), found.ravel()) for start, found in trials):
            return View(base, swapped)
        if same_rows:
            columns = pushed[0][1].ravel()[: pairs[0][1][-1]] % pairs[0][0][-1]
            if all(np.array_equal(start[..., columns].ravel(), found.ravel()) for start, found in trials):
                return View(base, swapped, columns)
    return None


def transpose(graph: Graph, tensor: gs.Tensor, perm: Sequence[int]) -> gs.Tensor:
    return tensor if list(perm) == sorted(perm) else graph.add("Transpose", tensor, perm=list(perm))


def is_run(columns: np.ndarray) -> bool:
    return bool(np.all(np.diff(columns) == 1))


def select_columns(graph: Graph, tensor: gs.Tensor, columns: np.ndarray) -> gs.Tensor:
    if is_run(columns):
        return graph.add("Slice", tensor, [int(columns[0])], [int(columns[-1]) + 1], [-1])
    return graph.add("Gather", tensor, columns.astype(np.int64), axis=-1)
