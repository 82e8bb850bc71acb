"""Tabulate what depends only on the head and on the distance `key - query`. One row then stands for a whole bias."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import onnx_graphsurgeon as gs

from ..ir.symbolic.polynomial import Polynomial
from .element import Value

_FARTHEST = 1 << 20  # no sequence is longer


@dataclass(frozen=True)
class Grid:
    """The variables of an attention bias's last three axes, and the distances to tabulate."""

    head: Polynomial
    query: Polynomial
    key: Polynomial
    heads: int
    distances: np.ndarray
    beyond: int = 0  # if not 0, it stands for all the distances from this one outward, and tabulates none

    def table(self, value: Value) -> np.ndarray | None:
        """[heads or 1, distances or 1], or None if the value depends on anything else."""
        if value.is_constant:
            return np.array([[value.low]])
        return self.tabulate(value.exact) if isinstance(value.exact, Polynomial) else value.exact

    def tabulate(self, polynomial: Polynomial) -> np.ndarray | None:
        if (slope := self._slope(polynomial)) and self.beyond:
            return None
        total = slope * self.distances[None] if slope else np.zeros((1, 1), np.int64)
        for monomial, factor in (polynomial - (self.key - self.query) * slope).terms.items():
            term = np.array([[factor]])
            for symbol in monomial:
                table = np.arange(self.heads)[:, None] if symbol == self.head.symbol else symbol.table
                if table is None:
                    return None
                term = term * table
            total = total + term
        return total

    def narrowed(self, value: Value) -> Value:
        """The value with the bounds that it has at the distances `beyond`."""
        exact = value.exact
        if not self.beyond or not isinstance(exact, Polynomial) or not (slope := self._slope(exact)):
            return value
        nearest = exact - (self.key - self.query - self.beyond) * slope
        if slope * self.beyond > 0:
            return replace(value, low=max(value.low, nearest.lowest))
        return replace(value, high=min(value.high, nearest.highest))

    def _slope(self, polynomial: Polynomial) -> int:
        return polynomial.terms.get((self.key.symbol,), 0) if self.key.symbol else 0


def reach_to_tabulate(nodes: Iterable[gs.Node], longest: int) -> int:
    """The farthest distance within the longest length, any constant that could be a window, and any stored mask."""
    reach = longest - 1
    for node in nodes:
        for tensor in node.inputs:
            if isinstance(tensor, gs.Constant) and tensor.values.size == 1 and tensor.values.dtype.kind in "if":
                value = abs(float(tensor.values.item()))
                if value < _FARTHEST and (tensor.values.dtype.kind == "i" or node.op.startswith(("Less", "Greater"))):
                    reach = max(reach, int(value) + 2)
            elif isinstance(tensor, gs.Constant) and len(tensor.shape) > 1 and tensor.shape[-1] == tensor.shape[-2]:
                reach = max(reach, tensor.shape[-1] - 1)
    return reach


def distances_to_tabulate(reach: int) -> np.ndarray:
    """Every distance up to `reach`, and then some far ones."""
    far = np.unique(np.geomspace(reach + 1, 2 * max(reach, _FARTHEST), 64).round().astype(np.int64))
    return np.concatenate([-far[::-1], np.arange(-reach, reach + 1), far])
