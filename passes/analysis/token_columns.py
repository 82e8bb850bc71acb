"""See a tensor of any layout as [batch, seq, width], given the elements that another tensor takes from it."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from ..ir.dims import reshape
from ..ir.graph import Graph, ProbedShapes
from .views import indices, select_columns, transpose


class TokenColumns(NamedTuple):
    """Some columns of each token's own row in `tensor`."""

    tensor: gs.Tensor
    order: tuple[int, ...]  # the permutation that puts the batch and sequence axes first
    shapes: ProbedShapes  # [batch, seq, width]. The batch is 1 if all sequences share the rows.
    columns: np.ndarray

    def rows(self, graph: Graph) -> gs.Tensor:
        return reshape(graph, transpose(graph, self.tensor, self.order), self.shapes)

    def build(self, graph: Graph) -> gs.Tensor:
        """[batch, seq, columns]"""
        is_whole = np.array_equal(self.columns, np.arange(self.shapes[0][-1]))
        return self.rows(graph) if is_whole else select_columns(graph, self.rows(graph), self.columns)


def token_columns(
    graph: Graph, tensor: gs.Tensor, taken: Sequence[np.ndarray], like: gs.Tensor, may_be_shared: bool = False
) -> TokenColumns | None:
    """None unless each token takes the same columns of its own row.

    `taken` holds flat indices into `tensor`, as [batch, seq, columns], for the first probes. `like` has those batch
    and sequence axes at every probe.
    """
    tokens = [shape[:2] for shape in graph.shapes(like)]
    sizes = [math.prod(shape) for shape in graph.shapes(tensor)]
    for leads in (tokens, [(1, seq) for _, seq in tokens]) if may_be_shared else (tokens,):
        width = sizes[0] // math.prod(leads[0])
        if not width or sizes != [math.prod(lead) * width for lead in leads]:
            continue
        shapes = tuple((*lead, width) for lead in leads)
        for order in _orders(graph.rank(tensor)):
            rows = [indices(p, tensor).transpose(order).reshape(s) for p, s in zip(graph.probes[: len(taken)], shapes)]
            columns = np.searchsorted(rows[0][0, 0], taken[0][0, 0]).clip(max=width - 1)
            if all(np.all(own[..., columns] == found) for own, found in zip(rows, taken)):
                return TokenColumns(tensor, order, shapes, columns)
    return None


def _orders(rank: int) -> Iterator[tuple[int, ...]]:
    """The axes as they are, and with each one or two of them moved to the front."""
    for count in range(3):
        for front in itertools.permutations(range(rank), count):
            yield (*front, *(axis for axis in range(rank) if axis not in front))
