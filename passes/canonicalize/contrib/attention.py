"""ONNX Runtime's attention ops  ->  products and a softmax. Each rule returns its node's outputs."""

import numpy as np
import onnx_graphsurgeon as gs

from ...ir.declined import Declined
from ...ir.graph import Graph
from ...ir.traversal import optional_input
from ..heads import holds_a_past


def attention(graph: Graph, node: gs.Node) -> list[gs.Tensor | None]:
    x, weight, bias, mask, past, added = (optional_input(node, index) for index in range(6))
    if past is not None or node.attrs.get("do_rotary"):
        raise Declined("has a key-value cache or rotary embeddings")
    merged = graph.add("MatMul", x, weight)
    merged = merged if bias is None else graph.add("Add", merged, bias)
    widths = node.attrs.get("qkv_hidden_sizes") or [graph.probes[0].shape(merged)[-1] // 3] * 3
    return [_attend(graph, node, cut_columns(graph, merged, widths), mask, added)]


def multi_head_attention(graph: Graph, node: gs.Node) -> list[gs.Tensor | None]:
    *operands, bias, mask, added, past = (optional_input(node, index) for index in range(7))
    qkv = [x for x in operands if x is not None and graph.rank(x) == 3]
    if holds_a_past(graph, past) or len(qkv) < 3:
        raise Declined("has a key-value cache or operands that are split by head")
    if bias is not None:
        biases = cut_columns(graph, bias, [graph.probes[0].shape(x)[-1] for x in qkv])
        qkv = [graph.add("Add", x, own) for x, own in zip(qkv, biases)]
    return [_attend(graph, node, qkv, mask, added)]


def relative_position_bias(graph: Graph, node: gs.Node) -> list[gs.Tensor | None]:
    """Near distances have a bucket each, and farther ones share buckets that widen up to `max_distance`."""
    add, (table, queries, keys), reach = graph.add, node.inputs, node.attrs["max_distance"]
    ahead, count = np.arange(-reach, reach + 1), graph.probes[0].shape(table)[0]
    if node.attrs.get("is_bidirectional"):
        count //= 2
        first, distance = count * (ahead > 0), abs(ahead)
    else:
        first, distance = 0 * ahead, np.maximum(-ahead, 0)
    exact = count // 2
    ratio = np.log(np.maximum(distance, 1, dtype=np.float32) / exact) / np.log(np.float32(reach / exact))
    far = np.minimum(exact + (ratio * (count - exact)).astype(int), count - 1)
    by_distance = add("Gather", table, first + np.where(distance < exact, distance, far))
    column = add("Add", add("Clip", keys_ahead(graph, queries, keys), -reach, reach), reach)
    return [add("Unsqueeze", add("Transpose", add("Gather", by_distance, column), perm=[2, 0, 1]), [0])]


def cut_columns(graph: Graph, tensor: gs.Tensor, widths: list[int]) -> list[gs.Tensor]:
    ends = np.cumsum(widths).tolist()
    return [graph.add("Slice", tensor, [end - width], [end], [-1]) for end, width in zip(ends, widths)]


def count_to(graph: Graph, size: gs.Tensor) -> gs.Tensor:
    return graph.add("Range", 0, graph.add("Reshape", size, graph.constant([], "int64")), 1)


def keys_ahead(graph: Graph, queries: gs.Tensor, keys: gs.Tensor) -> gs.Tensor:
    """[queries, keys]: the position of each key minus that of each query."""
    return graph.add("Sub", count_to(graph, keys), graph.add("Unsqueeze", count_to(graph, queries), [1]))


def _attend(
    graph: Graph, node: gs.Node, qkv: list[gs.Tensor], mask: gs.Tensor | None, added: gs.Tensor | None
) -> gs.Tensor:
    add, heads, dtype = graph.add, node.attrs["num_heads"], graph.dtype(qkv[0])
    queries, keys = (add("Shape", x, start=1, end=2) for x in qkv[:2])
    orders = ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
    q, k, v = (add("Transpose", add("Reshape", x, [0, 0, heads, -1]), perm=perm) for x, perm in zip(qkv, orders))
    scale = node.attrs.get("scale") or graph.probes[0].shape(q)[-1] ** -0.5
    scores = add("Mul", add("MatMul", q, k), graph.constant(scale, dtype))
    scores = scores if added is None else add("Add", scores, added)
    if mask is not None:
        hidden = _hidden(graph, mask, keys, batch=graph.probes[0].shape(q)[0])
        fill = graph.constant(node.attrs.get("mask_filter_value", -1e4), dtype)
        scores = add("Add", scores, add("Where", hidden, fill, graph.constant(0, dtype)))
    if node.attrs.get("unidirectional"):
        scores = add(
            "Where", add("Greater", keys_ahead(graph, queries, keys), 0), graph.constant(np.finfo(dtype).min), scores
        )
    context = add("Transpose", add("MatMul", add("Softmax", scores, axis=-1), v), perm=[0, 2, 1, 3])
    return add("Reshape", context, [0, 0, -1])


def _hidden(graph: Graph, mask: gs.Tensor, keys: gs.Tensor, batch: int) -> gs.Tensor:
    """bool [batch, 1, queries or 1, keys]: the hidden keys, from lengths or from a mask of rank 2 or 3."""
    shape = graph.probes[0].shape(mask)
    if shape == (batch,):
        lengths = graph.add("Unsqueeze", graph.add("Cast", mask, to=7), [1, 2, 3])
        return graph.add("GreaterOrEqual", count_to(graph, keys), lengths)
    if len(shape) not in (2, 3):
        raise Declined("has a mask that is neither lengths nor of rank 2 or 3")
    return graph.add("Unsqueeze", graph.add("LessOrEqual", mask, np.int32(0)), [1, 2] if len(shape) == 2 else [1])
