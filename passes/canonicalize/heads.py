"""Plain ops for what the rotary and attention ops of ONNX and of ONNX Runtime do to heads."""

import onnx_graphsurgeon as gs

from ..analysis.views import BY_HEAD, transpose
from ..ir.graph import Graph


def rotate(
    graph: Graph, x: gs.Tensor, cos: gs.Tensor, sin: gs.Tensor, head_size: int, rotary_size: int, interleaved: bool
) -> gs.Tensor:
    """`x` is [batch, seq, width] or [batch, heads, seq, head_size]. `cos` and `sin` are [batch or 1, seq, pairs]."""
    add, is_flat, half = graph.add, graph.rank(x) == 3, rotary_size // 2
    by_token = add("Reshape", x, [0, 0, -1, head_size]) if is_flat else transpose(graph, x, BY_HEAD)
    if graph.static_size(cos) > half:
        cos, sin = (add("Slice", table, [0], [half], [-1]) for table in (cos, sin))
    cos, sin = (add("Unsqueeze", table, [2]) for table in (cos, sin))
    if interleaved:
        first, second = (add("Slice", by_token, [start], [rotary_size], [-1], [2]) for start in (0, 1))
    else:
        first, second = (add("Slice", by_token, [start], [start + half], [-1]) for start in (0, half))
    parts = [
        add("Sub", add("Mul", first, cos), add("Mul", second, sin)),
        add("Add", add("Mul", first, sin), add("Mul", second, cos)),
    ]
    if interleaved:
        pairs = add("Concat", *(add("Unsqueeze", part, [-1]) for part in parts), axis=-1)
        parts = [add("Reshape", pairs, [0, 0, 0, rotary_size])]
    if rotary_size < head_size:
        parts.append(add("Slice", by_token, [rotary_size], [head_size], [-1]))
    turned = add("Concat", *parts, axis=-1) if len(parts) > 1 else parts[0]
    return add("Reshape", turned, [0, 0, -1]) if is_flat else transpose(graph, turned, BY_HEAD)


def repeat_heads(graph: Graph, x: gs.Tensor, heads: int) -> gs.Tensor:
    """[batch, kv_heads, seq, head_size] to [batch, heads, seq, head_size]. The pass `share-kv` undoes it."""
    kv_heads = graph.static_size(x, 1)
    if kv_heads == heads:
        return x
    return graph.add("Gather", x, [head * kv_heads // heads for head in range(heads)], axis=1)


def cap_scores(graph: Graph, scores: gs.Tensor, softcap: float) -> gs.Tensor:
    if softcap <= 0:
        return scores
    cap = graph.constant(softcap, graph.dtype(scores))
    return graph.add("Mul", graph.add("Tanh", graph.add("Div", scores, cap)), cap)


def holds_a_past(graph: Graph, cache: gs.Tensor | None) -> bool:
    """Whether an op's cache input is given, and is not empty."""
    return cache is not None and 0 not in graph.shape(cache)


def rotary_limit(graph: Graph) -> int | None:
    """The fewest rows in the table of a rotary op. ONNX Runtime takes no longer sequence, whatever its positions."""
    tables = (node.inputs[2] for node in graph.nodes() if node.op == "RotaryEmbedding")  # cos or sin, by its domain
    return min((len(x.values) for x in tables if isinstance(x, gs.Constant) and x.values.ndim == 2), default=None)
