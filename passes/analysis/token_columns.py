"""See a tensor of any layout as [batch, seq, width], given the elements that another tensor takes from it."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from ..ir.dims import reshape
from ..ir.graph import Graph
from ..ir.symbolic.sizes import Sizes, exact_quotient
from .views import indices, select_columns, transpose


class TokenColumns(NamedTuple):
    """Some columns of each token's own row in `tensor`."""

    tensor: gs.Tensor
    order: tuple[int, ...]  # the permutation that puts the batch and sequence axes first
    shape: Sizes  # [batch, seq, width]. The batch is 1 if all sequences share the rows.
    columns: np.ndarray

    @property
    def width(self) -> int:
        assert isinstance(self.shape[-1], int)
        return self.shape[-1]

    def rows(self, graph: Graph) -> gs.Tensor:
        return reshape(graph, transpose(graph, self.tensor, self.order), self.shape)

    def build(self, graph: Graph) -> gs.Tensor:
        """[batch, seq, columns]"""
        is_whole = np.array_equal(self.columns, np.arange(self.width))
        return self.rows(graph) if is_whole else select_columns(graph, self.rows(graph), self.columns)


def token_columns(
    graph: Graph, tensor: gs.Tensor, taken: Sequence[np.ndarray], like: gs.Tensor, may_be_shared: bool = False
) -> TokenColumns | None:
    """None unless each token takes the same columns of its own row.

    `taken` holds flat indices into `tensor`, as [batch, seq, columns], for the first probes. `like` has those batch
    and sequence axes.
    """
    batch, seq = graph.shape(like)[:2]
    for is_shared in (False, True) if may_be_shared else (False,):
        lead = (1 if is_shared else batch, seq)
        width = exact_quotient(math.prod(graph.shape(tensor)), math.prod(lead))
        if not isinstance(width, int) or not width:
            continue
        for order in _orders(graph.rank(tensor)):
            rows = [
                indices(probe, tensor).transpose(order).reshape(-1, found.shape[1], width)
                for probe, found in zip(graph.probes, taken)
            ]
            columns = np.searchsorted(rows[0][0, 0], taken[0][0, 0]).clip(max=width - 1)
            if all(np.all(own[..., columns] == found) for own, found in zip(rows, taken)):
                return TokenColumns(tensor, order, (*lead, width), columns)
    return None


def _orders(rank: int) -> Iterator[tuple[int, ...]]:
    """The axes as they are, and with each one or two of them moved to the front."""
    for count in range(3):
        for front in itertools.permutations(range(rank), count):
            yield (*front, *(axis for axis in range(rank) if axis not in front))
