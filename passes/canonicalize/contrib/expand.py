"""ONNX Runtime's fused ops, which TensorRT cannot load  ->  standard ops, which our passes then fuse again.

This runs before the graph is probed, since no shape is known past an op that is not standard.
"""

from collections.abc import Callable

import numpy as np
import onnx_graphsurgeon as gs
from onnx import TensorProto

from ...analysis.views import transpose
from ...ir.declined import Declined
from ...ir.graph import Graph
from ...ir.probe import Probe
from ...ir.traversal import Level, Levels, optional_input
from .attention import attention, multi_head_attention, relative_position_bias
from .rotary import group_query_attention, rotary_embedding

_Rule = Callable[[Graph, gs.Node], list[gs.Tensor | None]]  # returns the node's outputs, with None for any it omits
_FAMILIES = {"Attention": "FusedAttention", "Norm": "SkipNorm", "Rotary": "Rotary"}  # by a word in the op's name
_SIZE = 4  # of every dynamic axis, in the temporary probe that supplies ranks and types


def expand_contrib(graph: Graph) -> None:
    nodes = [node for node in graph.nodes() if _rule(node)]
    if not nodes or any(tensor.dtype is None or tensor.shape is None for tensor in graph.inputs):
        return
    feed = [(t, np.ones([dim if isinstance(dim, int) else _SIZE for dim in t.shape], t.dtype)) for t in graph.inputs]
    levels = Levels((tensor, Level.ACTIVATION if value.dtype.kind == "f" else Level.IDS) for tensor, value in feed)
    graph.levels, graph.probes = levels, [Probe(feed, levels, graph.operations)]
    for node in nodes:
        graph.rewrite([node], _expand, next((f for word, f in _FAMILIES.items() if word in node.op), "FullyConnected"))
    graph.probes = []


def _rule(node: gs.Node) -> _Rule | None:
    is_contrib = node.domain == "com.microsoft" or (not node.domain and node.op == "SimplifiedLayerNormalization")
    return _RULES.get(node.op) if is_contrib else None


def _expand(graph: Graph, node: gs.Node) -> None:
    advice = "start from the export that ONNX Runtime was given"
    try:
        results = _RULES[node.op](graph, node)
    except Declined as declined:
        raise Declined(f"it is ONNX Runtime's {node.op} and {declined.cause}", advice) from None
    except (KeyError, IndexError, ValueError):
        raise Declined(f"it lacks an input or attribute of ONNX Runtime's {node.op}", advice) from None
    results += [None] * len(node.outputs)
    if any(
        new is None and old.name and (old.outputs or graph.is_output(old)) for old, new in zip(node.outputs, results)
    ):
        raise Declined(f"it is ONNX Runtime's {node.op}, and its statistics or its cache are read", advice)
    for old, new in zip(node.outputs, results):
        if old.name and new is not None:
            graph.replace(old, new)


def _plus(graph: Graph, x: gs.Tensor, bias: gs.Tensor | None) -> gs.Tensor:
    return x if bias is None else graph.add("Add", x, bias)


def _gelu(graph: Graph, node: gs.Node) -> list[gs.Tensor | None]:
    form = "tanh" if node.op == "FastGelu" else "none"
    return [graph.add("Gelu", _plus(graph, node.inputs[0], optional_input(node, 1)), approximate=form)]


def _quick_gelu(graph: Graph, node: gs.Node) -> list[gs.Tensor | None]:
    x = node.inputs[0]
    return [graph.add("Mul", x, graph.add("Sigmoid", graph.scaled(x, node.attrs.get("alpha", 1.702))))]


def _fused_matmul(graph: Graph, node: gs.Node) -> list[gs.Tensor | None]:
    def operand(x: gs.Tensor, name: str) -> gs.Tensor:
        order = list(range(graph.rank(x)))
        if node.attrs.get(f"transBatch{name}"):
            order = [*order[1:-1], 0, order[-1]]
        return transpose(graph, x, [*order[:-2], *order[:-3:-1]] if node.attrs.get(f"trans{name}") else order)

    return [graph.scaled(graph.add("MatMul", *map(operand, node.inputs, "AB")), node.attrs.get("alpha", 1))]


def _fused_gemm(graph: Graph, node: gs.Node) -> list[gs.Tensor | None]:
    if (activation := node.attrs["activation"]) not in ("Relu", "Tanh", "Sigmoid"):
        raise Declined(f"ends in {activation}")
    attrs = {name: value for name, value in node.attrs.items() if not name.startswith("activation")}
    return [graph.add(activation, graph.add("Gemm", *node.inputs, **attrs))]


def _rms_norm(graph: Graph, node: gs.Node) -> list[gs.Tensor | None]:
    attrs = {"axis": node.attrs.get("axis", -1), "epsilon": node.attrs.get("epsilon", 1e-5)}
    return [graph.add("RMSNormalization", *node.inputs, **attrs)]


def _skip_norm(graph: Graph, node: gs.Node) -> list[gs.Tensor | None]:
    x, skip, gamma = node.inputs[:3]
    rms = node.op == "SkipSimplifiedLayerNormalization"
    bias, beta = (optional_input(node, 3), None) if rms else (optional_input(node, 4), optional_input(node, 3))
    # The op adds its bias to the sum. Attach it to the term that comes from a projection, which can absorb it.
    x, skip = sorted((x, skip), key=lambda term: not any(writer.op == "MatMul" for writer in term.inputs))
    total = graph.add("Add", _plus(graph, x, bias), skip)
    weights, epsilon = [gamma] if beta is None else [gamma, beta], node.attrs.get("epsilon", 1e-12)
    normed = graph.add("RMSNormalization" if rms else "LayerNormalization", total, *weights, axis=-1, epsilon=epsilon)
    return [normed, None, None, total]


def _embed_norm(graph: Graph, node: gs.Node) -> list[gs.Tensor | None]:
    add = graph.add
    ids, segments, words, places, segment_table, gamma, beta, mask, positions = (
        optional_input(node, i) for i in range(9)
    )
    if positions is None:
        positions = add("Range", 0, add("Squeeze", add("Shape", ids, start=1, end=2), [0]), 1)
    total = add("Add", add("Gather", words, ids), add("Gather", places, positions))
    total = total if segments is None else add("Add", total, add("Gather", segment_table, segments))
    lengths = None
    if mask is not None:
        lengths = add("ReduceSum", add("Cast", add("Equal", mask, np.int32(1)), to=TensorProto.INT32), [1], keepdims=0)
    return [
        add("LayerNormalization", total, gamma, beta, axis=-1, epsilon=node.attrs.get("epsilon", 1e-12)),
        lengths,
        total,
    ]


_RULES: dict[str, _Rule] = {
    "Attention": attention,
    "BiasGelu": _gelu,
    "EmbedLayerNormalization": _embed_norm,
    "FastGelu": _gelu,
    "FusedGemm": _fused_gemm,
    "FusedMatMul": _fused_matmul,
    "Gelu": _gelu,
    "GroupQueryAttention": group_query_attention,
    "MultiHeadAttention": multi_head_attention,
    "QuickGelu": _quick_gelu,
    "RelativePositionBias": relative_position_bias,
    "RotaryEmbedding": rotary_embedding,
    "SimplifiedLayerNormalization": _rms_norm,
    "SkipLayerNormalization": _skip_norm,
    "SkipSimplifiedLayerNormalization": _skip_norm,
    "TransposeMatMul": _fused_matmul,
}
