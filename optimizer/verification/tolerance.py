"""How far a result may be from its source."""

from typing import NamedTuple

import numpy as np

# The largest error that passes, as a fraction of the source's range in the same tensor.
TOLERANCE = {"fp32": 1e-4, "fp16": 2e-2, "bf16": 1e-1}
# One outlier feature can be so large that a whole row of zeros passes that test. It cannot pass this one.
MIN_COSINE = 0.9
FILL = 5e3  # masks fill with twice this or more
MIN_WIDTH = 16  # the cosine of a narrower row, such as a few logits, means little
_GAP = 4  # a fill is at least this many times the values beside it


class Distance(NamedTuple):
    error: float
    cosine: float  # the lowest of any row
    is_zero: bool = False
    is_integer: bool = False  # the error is then the share of wrong elements

    def fault(self, tolerance: float) -> str | None:
        """What is wrong, in words, or None if the distance is within the limits."""
        limits = f"(limits: error {tolerance:g}, cosine {MIN_COSINE:g})"
        if np.isnan(self.error):
            return f"is not finite {limits}"
        if self.error <= tolerance and self.cosine >= MIN_COSINE:
            return None
        if self.is_integer:
            return f"has wrong integers, an error of {self.error:.2g} {limits}"
        if self.is_zero:
            return f"has zeros where the source has values {limits}"
        return f"is off by {self.error:.2g} of its range, with a lowest row cosine of {self.cosine:.4f} {limits}"


def value_range(values: np.ndarray) -> float:
    """The largest magnitude, not counting a fill: values far beyond the rest that are huge, or all one number."""
    magnitudes = abs(values[np.isfinite(values)])
    peak = magnitudes.max(initial=0)
    for is_fill in (magnitudes >= FILL, magnitudes == peak):
        if (count := np.count_nonzero(is_fill)) and (peak >= FILL or count > 1):
            rest = magnitudes[~is_fill].max(initial=0)
            if 0 < _GAP * rest <= magnitudes[is_fill].min():
                return float(rest)
    return float(peak)


def distance(want: np.ndarray, got: np.ndarray, peak: float | None = None) -> Distance:
    """The distance between two arrays of the same shape. `peak` is the range, if it is not that of `want`.

    A fill is measured against itself, an infinity must be matched, and a NaN in `want` is not compared.
    """
    want, got = want.astype(np.float64, copy=False), got.astype(np.float64, copy=False)
    if not (finite := np.isfinite(want)).all():
        if not np.all((np.sign(want) * np.nan_to_num(got) >= FILL)[np.isinf(want)]):
            return Distance(1, 1)
        want, got = np.where(finite, want, 0), np.where(finite, got, 0)
    if not np.isfinite(got).all():
        return Distance(np.nan, 1)
    peak = (value_range(want) if peak is None else peak) or 1
    magnitudes = abs(want)
    error = float((abs(got - want) / np.maximum(magnitudes, peak)).max(initial=0))
    if not want.ndim or want.shape[-1] < MIN_WIDTH:
        return Distance(error, 1, not got.any())
    if (is_fill := magnitudes > peak).any():
        want, got = np.where(is_fill, 0, want), np.where(is_fill, 0, got)
    lengths, others = (np.sqrt(np.einsum("...i,...i", x, x)) for x in (want, got))
    counts = lengths > 1e-4 * peak
    cosines = np.einsum("...i,...i", want, got)[counts] / np.maximum(lengths * others, 1e-300)[counts]
    return Distance(error, float(cosines.min(initial=1)), bool((others[counts] == 0).any()))


def share_wrong(want: np.ndarray, got: np.ndarray, is_half: bool) -> Distance:
    """For integers. Half precision may flip a few that come from a threshold, and fp32 may not."""
    share = float(np.mean(want != got)) if want.size else 0.0
    return Distance(share if is_half else float(share > 0), 1, is_integer=True)
