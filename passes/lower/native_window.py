"""Cut a sequence into blocks of queries, each with the keys that its window reaches.

The blocks then go through attention as a batch of short sequences, so its mask and its time grow with the length and
not with its square. A sequence shorter than a block is one block of its own length.
"""

import numpy as np
import onnx_graphsurgeon as gs
from onnx import TensorProto

from ..ir.graph import Graph

_SMALLEST_BLOCK = 64
_LEAST_SAVING = 4  # blocks copy each key up to twice, so they must shrink the longest mask by this factor


def _block_size(before: int, after: int) -> int:
    return max(_SMALLEST_BLOCK, before + after)


def suits_blocks(before: int, after: int, longest: int) -> bool:
    return min(before, after) >= 0 and longest >= _LEAST_SAVING * (_block_size(before, after) + before + after)


class Blocks:
    """`length` is the padded length, as int64 [1]."""

    def __init__(self, graph: Graph, length: gs.Tensor, before: int, after: int) -> None:
        add, size = graph.add, _block_size(before, after)
        self._add, self._length = add, length
        self.query_count, self.key_count = add("Min", length, [size]), add("Min", length, [size + before + after])
        starts = add(
            "Unsqueeze", add("Mul", self._count_to(add("Div", add("Add", length, [size - 1]), [size])), size), [1]
        )
        first_key = add("Min", add("Max", add("Sub", starts, before), 0), add("Sub", length, self.key_count))
        # The position of each query and key, as [blocks, count]. The last block repeats the last query.
        self.queries = add("Min", add("Add", starts, self._count_to(self.query_count)), add("Sub", length, [1]))
        self.keys = add("Add", first_key, self._count_to(self.key_count))
        query, key = (add("Cast", positions, to=TensorProto.INT32) for positions in (self.queries, self.keys))
        ahead = add("Sub", add("Unsqueeze", key, [1]), add("Unsqueeze", query, [2]))
        self._band = add(
            "And", add("GreaterOrEqual", ahead, np.int32(-before)), add("LessOrEqual", ahead, np.int32(after))
        )

    def visible(self, real: gs.Tensor) -> gs.Tensor:
        """bool [batch * blocks, 1, queries, keys], from bool [batch, seq]."""
        add = self._add
        both = add("And", self._band, add("Unsqueeze", add("Gather", real, self.keys, axis=1), [2]))
        return add("Reshape", both, add("Concat", [-1, 1], self.query_count, self.key_count, axis=0))

    def join(self, context: gs.Tensor, batch: gs.Tensor, width: int) -> gs.Tensor:
        """[batch * blocks, queries, ...] to [batch, seq, width]."""
        joined = self._add("Reshape", context, self._add("Concat", batch, [-1, width], axis=0))
        return self._add("Slice", joined, [0], self._length, [1])

    def _count_to(self, size: gs.Tensor) -> gs.Tensor:
        return self._add("Range", 0, self._add("Squeeze", size, [0]), 1)
