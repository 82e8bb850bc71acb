"""The loss of a result in 8 bits: the length of a row's error over the length of the row, as a root mean square.

A loss of 0.1 is a cosine of 0.995. Unlike a cosine, it also sees a wrong magnitude.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from ..onnx_model.cpu_runner import Arrays
from .outputs import Expected
from .tolerance import FILL, MIN_WIDTH

LIMIT = 0.1
WORST_SEQUENCE = 3  # times the limit


class Limit(NamedTuple):
    mean: float
    worst: float  # of any one sequence

    @staticmethod
    def of(mean: float, worst: float = np.inf) -> "Limit":
        return Limit(mean, min(worst, WORST_SEQUENCE * mean))

    @property
    def cosine(self) -> float:
        """The lowest that a row can have at the worst loss."""
        return max(0, 1 - self.worst**2) ** 0.5


class Loss(NamedTuple):
    mean: float
    worst: float  # of any one sequence
    mean_cosine: float | None  # None if no output is wide enough to have one
    lowest_cosine: float | None  # of any one sequence, as a mean over its rows
    output: str  # the one with the highest mean

    def fault(self, limit: Limit) -> str | None:
        """What is wrong, in words, or None if the loss is within the limit."""
        if not np.isfinite(self.mean):
            return f"output {self.output!r} is not finite"
        if self.mean > limit.mean:
            cosine = "" if self.mean_cosine is None else f", a mean cosine of {self.mean_cosine:.4f},"
            return f"output {self.output!r} has a loss of {self.mean:.2g} (limit {limit.mean:.2g}){cosine}"
        if self.worst > limit.worst:
            return f"one sequence has a loss of {self.worst:.2g} (limit {limit.worst:.2g})"
        if self.lowest_cosine is not None and limit.cosine > max(0, self.lowest_cosine):
            return f"one sequence has a cosine of {self.lowest_cosine:.4f} (limit {limit.cosine:.4f})"
        return None


class LossMeter:
    """Adds up the loss over several batches."""

    def __init__(self) -> None:
        self._rows: dict[str, list[np.ndarray]] = defaultdict(list)  # by output: [4, rows] of each batch
        self._wide: set[str] = set()
        self._sequences = 0

    def add(self, expected: Expected, actual: Arrays, has_spare_rows: bool = False) -> None:
        for name, sequence, want, got in expected.rows(actual, has_spare_rows):
            is_fill = (
                np.isnan(want) | ((abs(want) >= FILL) & (want < 0) & (got <= -FILL)) | (np.isinf(want) & (want == got))
            )
            want, got = np.where(is_fill, 0, want), np.where(is_fill, 0, got)
            with np.errstate(all="ignore"):
                squares = [np.einsum("ij,ij->i", x, x) for x in (got - want, want, got)]
            self._rows[name].append(np.stack([sequence + self._sequences, *squares]))
            self._wide |= {name} if want.shape[1] >= MIN_WIDTH else set()
            self._sequences += sequence.max() + 1

    def loss(self) -> Loss | None:
        """None if no row was defined."""
        losses = [self._of_output(name) for name in self._rows]
        if not losses:
            return None
        highest = max(losses, key=lambda loss: loss.mean)
        means = [loss.mean_cosine for loss in losses if loss.mean_cosine is not None]
        lowest = [loss.lowest_cosine for loss in losses if loss.lowest_cosine is not None]
        worst = max(loss.worst for loss in losses)
        return Loss(highest.mean, worst, min(means, default=None), min(lowest, default=None), highest.output)

    def _of_output(self, name: str) -> Loss:
        sequence, errors, wanted, found = np.concatenate(self._rows[name], axis=1)
        if not np.isfinite(errors).all():
            return Loss(np.inf, np.inf, None, None, name)
        index = np.unique(sequence, return_inverse=True)[1]

        def by_sequence(values: np.ndarray) -> np.ndarray:
            return np.bincount(index, values) / np.bincount(index)

        # A few logits may all lie near 0, so they are measured against the usual length of a row.
        usual = wanted.mean() or 1
        losses = by_sequence(errors / (np.maximum(wanted, 1e-4 * usual) if name in self._wide else usual))
        mean, worst = float(np.sqrt(losses.mean())), float(np.sqrt(losses.max()))
        if name not in self._wide:
            return Loss(mean, worst, None, None, name)
        lengths = np.sqrt(wanted * found)
        cosines = by_sequence(np.where(errors > 0, (wanted + found - errors) / 2 / np.maximum(lengths, 1e-300), 1))
        return Loss(mean, worst, float(cosines.mean()), float(cosines.min()), name)
