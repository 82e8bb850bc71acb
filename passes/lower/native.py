"""Fused ops  ->  standard ops only, spelled as TensorRT's own fusions expect. This is the native target.

Any op can be lowered by inlining its ONNX body. Those with a kernel have spellings that TensorRT runs faster.
"""

import functools

import numpy as np
import onnx_graphsurgeon as gs

from trtfuse.plugins.ops.attention import FusedAttention
from trtfuse.plugins.ops.base import DOMAIN, FusedOp, Role
from trtfuse.plugins.ops.catalog import fused_op
from trtfuse.plugins.ops.norm_base import NormOp
from trtfuse.plugins.ops.rotary import Rotary

from ..ir.graph import Graph
from .native_attention import lower_attention
from .native_packed_attention import lower_packed_attention, suits_packed_attention
from .native_rotary import lower_rotary


def lower(graph: Graph, packed_attention: bool = False) -> None:
    """With `packed_attention`, the result may contain `TRT_Attention`, which only TensorRT can run."""
    nodes = [node for node in graph.nodes() if node.domain == DOMAIN]
    graph.rewrite(nodes, functools.partial(_lower, packed_attention=packed_attention))


def _lower(graph: Graph, node: gs.Node, packed_attention: bool) -> None:
    op = fused_op(node.domain, node.op)
    assert op is not None
    if packed_attention and suits_packed_attention(graph, node):
        results = [lower_packed_attention(graph, node)]
    elif isinstance(op, FusedAttention):
        results = [lower_attention(graph, node, op)]
    elif isinstance(op, Rotary):
        results = [lower_rotary(graph, node, op)]
    elif isinstance(op, NormOp):
        results = _norm(graph, node, op)
    else:
        results = _inline(graph, node, op)
    for old, new in zip(node.outputs, results):
        graph.replace(old, new)


def _norm(graph: Graph, node: gs.Node, op: NormOp) -> list[gs.Tensor]:
    """TensorRT's LayerNorm takes its statistics in fp32. An RMSNorm is cast up, since it squares its input."""
    given = op.bind(node.inputs)
    weights = [given[name] for name in op.weights]
    terms = [given[name] for name in op.inputs_with(Role.ROWS)]
    for ids, table in zip(op.inputs_with(Role.IDS), op.inputs_with(Role.TABLE)):
        terms.append(graph.add("Gather", given[table], given[ids], axis=0))
    widest = max(map(graph.dtype, terms), key=lambda dtype: dtype.itemsize)
    total = functools.reduce(lambda a, b: graph.add("Add", a, b), [_as(graph, term, widest) for term in terms])
    inside = widest if widest == graph.dtype(weights[0]) and not op.rms else np.dtype(np.float32)
    norm = "RMSNormalization" if op.rms else "LayerNormalization"
    inputs = [_as(graph, x, inside) for x in (total, *weights)]
    normed = graph.add(norm, *inputs, axis=-1, epsilon=node.attrs["epsilon"])
    return [_as(graph, new, graph.dtype(old)) for new, old in zip((normed, total), node.outputs)]


def _as(graph: Graph, tensor: gs.Tensor, dtype: np.dtype) -> gs.Tensor:
    return tensor if graph.dtype(tensor) == dtype else graph.cast(tensor, dtype)


def _inline(graph: Graph, node: gs.Node, op: FusedOp) -> list[gs.Tensor]:
    tensors = op.bind(node.inputs)
    graph.inline(op.function().node, tensors, **node.attrs)
    return [tensors[name] for name in op.outputs]
