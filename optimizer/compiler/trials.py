"""The inputs that a result is tested on: the user's, and generated ones that differ from the probes'."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from trtfuse.passes.ir.signature import BATCH, SEQ, Pattern, Signature

from ..errors import Error
from .samples import Feed

_SIZES: tuple[tuple[int, int, Pattern], ...] = (
    (4, 19, "right"),
    (1, 1, "right"),
    (3, 10, "wide"),
    (3, 23, "left"),
    (4, 17, "holes"),
)
_WORDS = {"right": "right padding", "wide": "spare columns", "left": "left padding", "holes": "holes"}


class Trial(NamedTuple):
    label: str
    feed: Feed  # the source's inputs
    real: np.ndarray | None  # bool [batch, seq]
    optional: bool = False  # whether to skip it if the source itself cannot run it


def generated(
    signature: Signature, shortest: int, longest: int | None, packed: bool, extra: Sequence[tuple[int, int]] = ()
) -> Iterator[Trial]:
    stride = shortest if shortest > 16 else 0  # a model that cannot take a handful of positions
    sizes = [(batch, seq + stride, pattern) for batch, seq, pattern in _SIZES]
    sizes += [(2 if longest <= 256 else 1, longest, "right")] if longest else []
    sizes += [(batch, seq, "right") for batch, seq in extra]
    has_mask = any(spec.role != "data" for spec in signature.inputs)
    for seed, (batch, seq, pattern) in enumerate(sizes, 100):
        if pattern in ("left", "holes") and (packed or not has_mask):
            continue
        axes = signature.sizes(batch, seq)
        feed = signature.feed(axes, pattern, seed)
        shape = "x".join(str(axes[axis]) for axis in (BATCH, SEQ) if axis in axes) or "the static shape"
        label = f"{shape} with {_WORDS[pattern]}" if has_mask else shape
        yield Trial(label, feed, signature.real(feed), seq == 1 or bool(stride))


def sampled(signature: Signature, samples: Sequence[Feed], packed: bool) -> Iterator[Trial]:
    for number, feed in enumerate(samples, 1):
        real = signature.real(feed)
        if packed and real is not None and (real[:, 1:] > real[:, :-1]).any():
            raise Error(f"sample batch {number} has left padding or holes, and varlen packed needs right padding")
        yield Trial(f"sample batch {number}", feed, real)
