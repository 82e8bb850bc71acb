"""How far a result may be from its source."""

from typing import NamedTuple

import numpy as np

# The largest error that passes, as a fraction of the source's largest value in the same tensor.
TOLERANCE = {"fp32": 1e-4, "fp16": 2e-2, "bf16": 1e-1}
# One outlier feature can be so large that a whole row of zeros passes that test. It cannot pass this one.
MIN_COSINE = 0.9
_MIN_WIDTH = 16  # the cosine of a narrower row, such as a few logits, means little


class Distance(NamedTuple):
    error: float
    cosine: float  # the lowest of any row
    is_zero: bool = False

    def fault(self, precision: str) -> str | None:
        """What is wrong, in words, or None if the distance is within the limits."""
        limits = f"(limits: error {TOLERANCE[precision]:g}, cosine {MIN_COSINE:g})"
        if np.isnan(self.error):
            return f"is not finite {limits}"
        if self.error <= TOLERANCE[precision] and self.cosine >= MIN_COSINE:
            return None
        if self.is_zero:
            return f"has zeros where the source has values {limits}"
        return f"is off by {self.error:.2g} of its range, with a lowest row cosine of {self.cosine:.4f} {limits}"


def distance(want: np.ndarray, got: np.ndarray) -> Distance:
    """The distance between two arrays of the same shape, counting only where `want` is finite."""
    finite = np.isfinite(want)
    want, got = (np.where(finite, value, 0).astype(np.float64) for value in (want, got))
    if not np.isfinite(got).all():
        return Distance(np.nan, 1)
    peak = abs(want).max(initial=0)
    error = float(abs(got - want).max(initial=0) / (peak or 1))
    if not want.ndim or want.shape[-1] < _MIN_WIDTH:
        return Distance(error, 1, not got.any())
    lengths, others = np.linalg.norm(want, axis=-1), np.linalg.norm(got, axis=-1)
    counts = lengths > 1e-4 * peak
    cosines = (want * got).sum(-1)[counts] / np.maximum(lengths * others, 1e-300)[counts]
    return Distance(error, float(cosines.min(initial=1)), bool((others[counts] == 0).any()))
