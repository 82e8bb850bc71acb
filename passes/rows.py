"""The indices that move rows between padded and packed form. They are computed once and serve every layer."""

from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs
from onnx import TensorProto

from trtfuse.passes.graph import Graph


@dataclass(frozen=True)
class Rows:
    cu_seqlens: gs.Tensor
    max_seqlen: gs.Tensor
    real: gs.Tensor  # bool [batch, seq]
    source: gs.Tensor  # [batch, seq]: the packed row of each place, or any valid row where it is padding
    place: gs.Tensor  # [tokens]: the flat place of each packed row, or any valid place for a spare row

    def pad(self, graph: Graph, packed: gs.Tensor) -> gs.Tensor:
        """[tokens, ...] to [batch, seq, ...]. Padding repeats some real row."""
        return graph.add("Gather", packed, self.source, axis=0)

    def pack(self, graph: Graph, padded: gs.Tensor, rest: tuple[int, ...]) -> gs.Tensor:
        return graph.add("Gather", graph.add("Reshape", padded, [-1, *rest]), self.place, axis=0)


def rows_from_lengths(graph: Graph, cu_seqlens: gs.Tensor, max_seqlen: gs.Tensor, per_token: gs.Tensor) -> Rows:
    """Uses no op whose shape depends on data, so TensorRT-RTX can build it."""
    add = graph.add
    cu = add("Cast", cu_seqlens, to=TensorProto.INT64)
    starts, ends = add("Slice", cu, [0], [-1]), add("Slice", cu, [1], [np.iinfo(np.int32).max])
    longest, tokens, batch = (add("Squeeze", add("Shape", x, end=1), [0]) for x in (max_seqlen, per_token, starts))
    rows = add("Add", add("Unsqueeze", starts, [1]), add("Range", 0, longest, 1))
    real = add("Less", rows, add("Unsqueeze", ends, [1]))

    token = add("Range", 0, tokens, 1)
    ended = add("Cast", add("GreaterOrEqual", add("Unsqueeze", token, [1]), ends), to=TensorProto.INT32)
    count = add("Cast", add("ReduceSum", ended, [1], keepdims=0), to=TensorProto.INT64)
    sequence = add("Min", count, add("Sub", batch, 1))
    column = add("Min", add("Sub", token, add("Gather", starts, sequence, axis=0)), add("Sub", longest, 1))
    place = add("Add", add("Mul", sequence, longest), column)
    return Rows(cu_seqlens, max_seqlen, real, add("Where", real, rows, 0), place)


def rows_from_mask(graph: Graph, mask: gs.Tensor) -> Rows:
    """From an int32 [batch, seq] mask of 0 and 1, with padding anywhere."""
    add, zero = graph.add, np.int32(0)
    flat = add("Reshape", mask, [-1])
    # With no real token at all, every row is kept as a spare one: there must be a row for `source` to name.
    kept = add("Or", add("Greater", flat, zero), add("Equal", add("ReduceSum", flat), zero))
    place = add("Reshape", add("NonZero", kept), [-1])
    source = add("Max", add("Sub", add("CumSum", flat, zero), np.int32(1)), zero)
    ends = add("CumSum", add("ReduceSum", mask, [1], keepdims=0), zero)
    cu_seqlens = add("Concat", np.zeros(1, np.int32), ends, axis=0)
    max_seqlen = add("Gather", mask, 0, axis=0)  # any int32 vector as long as the padded length
    return Rows(cu_seqlens, max_seqlen, add("Greater", mask, zero), add("Reshape", source, add("Shape", mask)), place)
