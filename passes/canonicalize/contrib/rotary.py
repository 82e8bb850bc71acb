"""ONNX Runtime's RotaryEmbedding and GroupQueryAttention  ->  plain ops. Each rule returns its node's outputs."""

import numpy as np
import onnx_graphsurgeon as gs
from onnx import TensorProto

from ...analysis.views import BY_HEAD, transpose
from ...ir.declined import Declined
from ...ir.graph import Graph
from ...ir.traversal import Level, optional_input
from ..heads import cap_scores, holds_a_past, repeat_heads, rotate
from .attention import count_to, cut_columns, keys_ahead

_FIRST_UNSUPPORTED_INPUT = 11  # attention sinks, a quantized cache, and others that only decoding uses


def rotary_embedding(graph: Graph, node: gs.Node) -> list[gs.Tensor | None]:
    x, positions, cos, sin = node.inputs
    if node.attrs.get("is_packed_batching"):
        raise Declined("takes a packed batch")
    shape, pairs = graph.probes[0].shape(x), graph.probes[0].shape(cos)[-1]
    rotary_size, heads = node.attrs.get("rotary_embedding_dim"), node.attrs.get("num_heads")
    head_size = shape[-1] if len(shape) == 4 else shape[-1] // heads if rotary_size else 2 * pairs
    if graph.rank(positions) < 2:
        positions = _counted_from(graph, positions, graph.add("Shape", x, start=-2, end=-1))
    cos, sin = (graph.add("Gather", table, positions) for table in (cos, sin))
    return [rotate(graph, x, cos, sin, head_size, rotary_size or head_size, bool(node.attrs.get("interleaved")))]


def group_query_attention(graph: Graph, node: gs.Node) -> list[gs.Tensor | None]:
    """The op on a whole prompt. A sequence is its first `seqlens_k + 1` tokens, wherever a mask has its padding."""
    add, attrs = graph.add, node.attrs
    if holds_a_past(graph, optional_input(node, 3)):
        raise Declined("has a key-value cache")
    if attrs.get("smooth_softmax", 0) > 0 or any(tensor.name for tensor in node.inputs[_FIRST_UNSUPPORTED_INPUT:]):
        raise Declined("has a smooth softmax, or an input after `attention_bias`")
    heads, kv_heads, qkv = attrs["num_heads"], attrs["kv_num_heads"], list(node.inputs[:3])
    dtype, width = graph.dtype(qkv[0]), graph.probes[0].shape(qkv[0])[-1]
    head_size = width // heads if qkv[1].name else width // (heads + 2 * kv_heads)
    if not qkv[1].name:
        qkv = cut_columns(graph, qkv[0], [count * head_size for count in (heads, kv_heads, kv_heads)])
    length = add("Shape", qkv[0], start=1, end=2)
    if attrs.get("do_rotary"):
        first = optional_input(node, 9)
        positions = _counted_from(graph, graph.constant([0]) if first is None else first, length)
        cos, sin = (add("Gather", table, positions) for table in node.inputs[7:9])
        rotary_size, interleaved = 2 * graph.probes[0].shape(cos)[-1], bool(attrs.get("rotary_interleaved"))
        qkv[:2] = (rotate(graph, x, cos, sin, head_size, rotary_size, interleaved) for x in qkv[:2])

    q, k, v = (transpose(graph, add("Reshape", x, [0, 0, -1, head_size]), BY_HEAD) for x in qkv)
    product = add("MatMul", q, transpose(graph, repeat_heads(graph, k, heads), (0, 1, 3, 2)))
    scores = add("Mul", product, graph.constant(attrs.get("scale") or head_size**-0.5, dtype))
    scores = cap_scores(graph, scores, attrs.get("softcap", 0))
    if (bias := optional_input(node, 10)) is not None:
        scores = add("Add", scores, bias)
    lowest = graph.constant(np.finfo(np.float32).min if dtype == np.float32 else -np.inf, dtype)
    weights = add("Softmax", add("Where", _visible(graph, node, length), scores, lowest), axis=-1)
    context = add("MatMul", weights, repeat_heads(graph, v, heads))
    return [add("Reshape", transpose(graph, context, BY_HEAD), [0, 0, -1])]


def _counted_from(graph: Graph, start: gs.Tensor, length: gs.Tensor) -> gs.Tensor:
    """[1, length]: the positions from the first element of `start` on."""
    first = graph.add("Gather", graph.add("Reshape", start, [-1]), 0)
    return graph.add("Unsqueeze", graph.add("Add", count_to(graph, length), first), [0])


def _visible(graph: Graph, node: gs.Node, length: gs.Tensor) -> gs.Tensor:
    """bool [batch, 1, queries or 1, keys]"""
    add, (last_key, total) = graph.add, node.inputs[5:7]
    # Where `total_sequence_length` is the mask's length, reading it shows that the mask is as long as the ids.
    keys = add("Cast", total, to=TensorProto.INT64) if graph.levels.of(total) == Level.SHAPE else length
    last_key = add("Reshape", add("Cast", last_key, to=TensorProto.INT64), [-1, 1, 1, 1])
    visible, ahead = add("LessOrEqual", count_to(graph, keys), last_key), keys_ahead(graph, length, length)
    if node.attrs.get("causal", 1):
        visible = add("And", visible, add("LessOrEqual", ahead, 0))
    if (window := node.attrs.get("local_window_size", -1)) > 0:  # it counts the query's own position
        visible = add("And", visible, add("Greater", ahead, -window))
    return visible
