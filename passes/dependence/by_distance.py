"""Tabulate what depends only on the head and on the distance `key - query`. One row then stands for a whole bias."""

from dataclasses import dataclass

import numpy as np

from .element import Value
from .polynomial import Polynomial


@dataclass(frozen=True)
class Grid:
    """The variables of an attention bias's last three axes, and the distances to tabulate."""

    head: Polynomial
    query: Polynomial
    key: Polynomial
    heads: int
    distances: np.ndarray

    def table(self, value: Value) -> np.ndarray | None:
        """[heads or 1, distances or 1], or None if the value depends on anything else."""
        if value.is_constant:
            return np.array([[value.low]])
        return self.tabulate(value.exact) if isinstance(value.exact, Polynomial) else value.exact

    def tabulate(self, polynomial: Polynomial) -> np.ndarray | None:
        slope = polynomial.terms.get((self.key.symbol,), 0) if self.key.symbol else 0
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
