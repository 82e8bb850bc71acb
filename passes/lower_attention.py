"""FusedAttention  ->  ONNX Attention where TensorRT has a fused kernel for it, and plain ops where it has none.

Found with TensorRT-RTX 1.7: Attention builds only in half precision and with head sizes that are multiples of 8,
from 16 up. It rejects `is_causal` beside a mask, and crashes when Q and K are one tensor. ONNX Runtime, which
verifies the result, wants the mask's last two axes in full.
"""

import functools

import numpy as np
import onnx_graphsurgeon as gs
from onnx import TensorProto

from trtfuse.passes.graph import Graph
from trtfuse.passes.rows import Rows
from trtfuse.plugins.attention import LOWEST_BIAS, FusedAttention

_LOWEST_FP16 = -3e4  # leaves room for a score to be added


def lower_attention(graph: Graph, node: gs.Node, op: FusedAttention) -> gs.Tensor:
    add, attrs, given = graph.add, node.attrs, dict(zip(op.inputs, node.inputs))
    heads, head_size, dtype = attrs["heads"], attrs["head_size"], graph.dtype(given["q"])
    rows = None
    if op.padding == "Packed":  # the first input tells how many tokens there are, so all layers share the indices
        rows = Rows(graph, given["cu_seqlens"], given["max_seqlen"], _per_token(graph, given["q"]))
    padded = {x: rows.pad(given[x]) if rows else given[x] for x in "qkv"}
    real = rows.real if rows else add("Cast", given["mask"], to=TensorProto.BOOL) if op.padding else None

    def by_head(x: str) -> gs.Tensor:
        start, tensor = attrs[f"{x}_offset"], padded[x]
        if graph.probes[0].shape(given[x])[-1] != heads * head_size:
            tensor = add("Slice", tensor, [start], [start + heads * head_size], [-1])
        return add("Transpose", add("Reshape", tensor, [0, 0, heads, head_size]), perm=[0, 2, 1, 3])

    q, k, v = map(by_head, "qkv")
    # Taking both lengths from the mask, where they are equal, lets all layers share one [batch, 1, seq, seq] mask.
    keys = add("Shape", padded["k"] if real is None else real, start=1, end=2)
    is_square = rows or [s[1] for s in graph.shapes(given["q"])] == [s[1] for s in graph.shapes(given["k"])]
    queries = keys if is_square else add("Shape", padded["q"], start=1, end=2)
    lowest = _LOWEST_FP16 if dtype == np.float16 else LOWEST_BIAS
    mask = _mask(graph, node, given, real, queries, keys, dtype, lowest)

    if dtype == np.float32 or q is k or attrs["scale"] <= 0:
        scores = add(
            "Mul", add("MatMul", q, add("Transpose", k, perm=[0, 1, 3, 2])), graph.constant(attrs["scale"], dtype)
        )
        if mask is not None:
            scores = add("Add", scores, mask) if op.bias else add("Where", mask, scores, graph.constant(lowest, dtype))
        context = add("MatMul", add("Softmax", scores, axis=-1), v)
    else:
        if spare := max(16 - head_size, -head_size % 8):
            q, k, v = (add("Pad", x, [0] * 7 + [spare]) for x in (q, k, v))
        masks = [] if mask is None else [add("Expand", mask, add("Concat", [1, 1], queries, keys, axis=0))]
        context = add("Attention", q, k, v, *masks, scale=attrs["scale"])
        context = add("Slice", context, [0], [head_size], [-1]) if spare else context
    context = add("Transpose", context, perm=[0, 2, 1, 3])
    return rows.pack(context, (heads * head_size,)) if rows else add("Reshape", context, [0, 0, heads * head_size])


def _per_token(graph: Graph, q: gs.Tensor) -> gs.Tensor:
    return next((tensor for tensor in graph.inputs if graph.packing and tensor.name in graph.packing.orders), q)


def _mask(
    graph: Graph,
    node: gs.Node,
    given: dict[str, gs.Tensor],
    real: gs.Tensor | None,
    queries: gs.Tensor,
    keys: gs.Tensor,
    dtype: np.dtype,
    lowest: float,
) -> gs.Tensor | None:
    """Boolean, or a bias of type `dtype` if the op has one."""
    add = graph.add
    query, key = (add("Range", 0, add("Squeeze", length, [0]), 1) for length in (queries, keys))
    ahead = add("Sub", key, add("Unsqueeze", query, [1]))
    conditions = [] if real is None else [add("Unsqueeze", real, [1, 2])]
    if node.attrs["before"] >= 0:
        conditions.append(add("GreaterOrEqual", ahead, -node.attrs["before"]))
    if node.attrs["after"] >= 0:
        conditions.append(add("LessOrEqual", ahead, node.attrs["after"]))
    visible = functools.reduce(lambda a, b: add("And", a, b), conditions) if conditions else None

    if "relative" in given:
        reach = given["relative"].shape[1] // 2
        column = add("Add", add("Max", add("Min", ahead, reach), -reach), reach)
        bias = add("Unsqueeze", add("Gather", given["relative"].values.astype(dtype), column, axis=1), [0])
    elif "bias" in given:
        bias = add("Max", given["bias"], np.float32(lowest))
        bias = bias if dtype == np.float32 else graph.cast(bias, dtype)
    elif visible is None:
        return None
    else:  # A query that sees no key would give NaN. Its result is unspecified, so it may as well see them all.
        sees = add("Greater", add("ReduceMax", add("Cast", visible, to=TensorProto.INT32), [-1]), np.int32(0))
        return add("Or", visible, add("Not", sees))
    return bias if visible is None else add("Where", visible, bias, graph.constant(lowest, dtype))
