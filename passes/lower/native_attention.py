"""FusedAttention  ->  ONNX Attention where TensorRT has a fused kernel for it, and plain ops where it has none.

Found with TensorRT-RTX 1.7: Attention builds only in half precision, with two heads or more, and with head sizes that
are multiples of 8, from 16 up. It rejects `is_causal` beside a mask, and crashes when Q and K are one tensor. ONNX
Runtime wants the mask's last two axes in full, so the mask passes through an Expand, which `build` takes out again for
TensorRT.
"""

import functools

import numpy as np
import onnx_graphsurgeon as gs
from onnx import TensorProto

from trtfuse.plugins.ops.attention import LOWEST_BIAS, FusedAttention

from ..analysis.row_indices import Rows
from ..ir.graph import Graph

_LOWEST_FP16 = -3e4  # leaves room for a score to be added


def lower_attention(graph: Graph, node: gs.Node, op: FusedAttention) -> gs.Tensor:
    add, attrs, given = graph.add, node.attrs, op.bind(node.inputs)
    heads, head_size, dtype = attrs["heads"], attrs["head_size"], graph.dtype(given["q"])
    rows = packed_rows(graph, given) if op.padding == "Packed" else None
    padded = {x: rows.pad(given[x]) if rows else given[x] for x in "qkv"}
    real = rows.real if rows else add("Cast", given["mask"], to=TensorProto.BOOL) if op.padding else None

    def by_head(x: str) -> gs.Tensor:
        tensor = own_columns(graph, padded[x], attrs[f"{x}_offset"], heads * head_size, given[x])
        return add("Transpose", add("Reshape", tensor, [0, 0, heads, head_size]), perm=[0, 2, 1, 3])

    q, k, v = map(by_head, "qkv")
    # Taking both lengths from the mask, where they are equal, lets all layers share one mask.
    keys = add("Shape", padded["k"] if real is None else real, start=1, end=2)
    is_square = rows or [s[1] for s in graph.shapes(given["q"])] == [s[1] for s in graph.shapes(given["k"])]
    queries = keys if is_square else add("Shape", padded["q"], start=1, end=2)
    lowest = _LOWEST_FP16 if dtype == np.float16 else LOWEST_BIAS
    has_kernel = dtype != np.float32 and q is not k and heads > 1 and attrs["scale"] > 0

    if has_kernel and is_square and not op.bias and attrs["before"] < 0 and attrs["after"] == 0:
        # Packed rows are padded on the right, where no real query looks.
        context = _causal_attention(graph, (q, k, v), None if rows else real, head_size, attrs["scale"], dtype)
    elif has_kernel:
        mask = _mask(graph, node, given, real, queries, keys, dtype, lowest)
        masks = [] if mask is None else [add("Expand", mask, add("Concat", [1, 1], queries, keys, axis=0))]
        spare = spare_columns(head_size)
        context = add("Attention", *(_widened(graph, x, spare) for x in (q, k, v)), *masks, scale=attrs["scale"])
        context = add("Slice", context, [0], [head_size], [-1]) if spare else context
    else:
        product = add("MatMul", q, add("Transpose", k, perm=[0, 1, 3, 2]))
        scores = add("Mul", product, graph.constant(attrs["scale"], dtype))
        if (mask := _mask(graph, node, given, real, queries, keys, dtype, lowest)) is not None:
            scores = add("Add", scores, mask) if op.bias else add("Where", mask, scores, graph.constant(lowest, dtype))
        context = add("MatMul", add("Softmax", scores, axis=-1), v)
    context = add("Transpose", context, perm=[0, 2, 1, 3])
    return rows.pack(context, (heads * head_size,)) if rows else add("Reshape", context, [0, 0, heads * head_size])


def packed_rows(graph: Graph, given: dict[str, gs.Tensor]) -> Rows:
    """Row indices that take the token count from the model's first packed input, so all layers share them."""
    inputs = (tensor for tensor in graph.inputs if graph.packing and tensor.name in graph.packing.orders)
    return Rows(graph, given["cu_seqlens"], given["max_seqlen"], next(inputs, given["q"]))


def own_columns(graph: Graph, tensor: gs.Tensor, start: int, width: int, like: gs.Tensor) -> gs.Tensor:
    """Slice Q, K or V out of a projection that has the width of `like`, and may hold all three."""
    if graph.probes[0].shape(like)[-1] == width:
        return tensor
    return graph.add("Slice", tensor, [start], [start + width], [-1])


def spare_columns(head_size: int) -> int:
    """The columns to add to a head, to reach a size that TensorRT's fused kernels take."""
    return max(16 - head_size, -head_size % 8)


def _widened(graph: Graph, heads: gs.Tensor, spare: int, *fill: gs.Constant) -> gs.Tensor:
    return graph.add("Pad", heads, [0] * 7 + [spare], *fill) if spare else heads


def _causal_attention(
    graph: Graph, qkv: tuple[gs.Tensor, ...], real: gs.Tensor | None, head_size: int, scale: float, dtype: np.dtype
) -> gs.Tensor:
    """Causal attention with `is_causal`, which avoids a [batch, 1, seq, seq] mask.

    The product itself hides padded keys. Each head gets one more column, which is 1 in Q, and in K is 0 for a real
    key and far below any score for a padded one.
    """
    add, (q, k, v) = graph.add, qkv
    if real is None:
        spare = spare_columns(head_size)
        q, k = _widened(graph, q, spare), _widened(graph, k, spare)
    else:
        spare = 1 + spare_columns(head_size + 1)
        hides = np.zeros(head_size + spare, dtype)
        hides[head_size] = _LOWEST_FP16
        q = _widened(graph, add("Mul", q, graph.constant(scale, dtype)), spare, graph.constant(1, dtype))
        by_key = add("Where", add("Unsqueeze", real, [1, 3]), np.zeros((), dtype), hides)
        k, scale = add("Add", _widened(graph, k, spare), by_key), 1.0
    context = add("Attention", q, k, _widened(graph, v, spare), scale=scale, is_causal=1)
    return add("Slice", context, [0], [head_size], [-1]) if spare else context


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
    """The mask for ONNX's Attention: boolean, or a bias of type `dtype` if the op has a bias. None if not needed."""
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
