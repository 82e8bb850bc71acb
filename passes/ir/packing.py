"""How a source's padded inputs become the inputs of its packed model."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from .signature import Padding

CU_SEQLENS, MAX_SEQLEN = "cu_seqlens", "max_seqlen"


@dataclass(frozen=True)
class Packing:
    padding: Padding
    orders: dict[str, list[int]]  # for each per-token input, the permutation to [batch, seq, ...]
    dropped: str | None  # the name of the mask input, or None if a pad id marks the padding

    def pack(self, feed: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        real = self.padding.real(feed[self.padding.input])
        packed = {name: value for name, value in feed.items() if name != self.dropped}
        packed |= {name: feed[name].transpose(order)[real] for name, order in self.orders.items()}
        lengths = real.sum(1)
        packed[CU_SEQLENS] = np.concatenate([[0], lengths.cumsum()]).astype(np.int32)
        packed[MAX_SEQLEN] = np.zeros(max(1, lengths.max()), np.int32)
        return packed
