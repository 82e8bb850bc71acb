"""Fused ops  ->  standard ops only, spelled as TensorRT's own fusions expect. This is the native target."""

import functools

import onnx_graphsurgeon as gs
from onnx import helper

from trtfuse.passes.graph import Graph
from trtfuse.passes.lower_attention import lower_attention
from trtfuse.plugins.attention import FusedAttention
from trtfuse.plugins.catalog import fused_op
from trtfuse.plugins.embed_norm import EmbedNorm
from trtfuse.plugins.norm import NormOp
from trtfuse.plugins.op import DOMAIN, FusedOp


def lower(graph: Graph) -> None:
    graph.rewrite([node for node in graph.nodes() if node.domain == DOMAIN], _lower)


def _lower(graph: Graph, node: gs.Node) -> None:
    op = fused_op(node.domain, node.op)
    assert op is not None
    if isinstance(op, FusedAttention):
        results = [lower_attention(graph, node, op)]
    else:
        results = _norm(graph, node, op) if isinstance(op, NormOp) else _inline(graph, node, op)
    for old, new in zip(node.outputs, results):
        graph.replace(old, new)


def _norm(graph: Graph, node: gs.Node, op: NormOp) -> list[gs.Tensor]:
    """No Casts: TensorRT's normalization layer takes its statistics in fp32 by itself."""
    terms, weights = node.inputs[: -len(op.weights)], node.inputs[-len(op.weights) :]
    if isinstance(op, EmbedNorm):
        terms = [graph.add("Gather", table, ids, axis=0) for ids, table in zip(terms, terms[op.tables :])]
    total = functools.reduce(lambda a, b: graph.add("Add", a, b), terms)
    norm = "RMSNormalization" if op.rms else "LayerNormalization"
    return [graph.add(norm, total, *weights, axis=-1, epsilon=node.attrs["epsilon"]), total]


def _inline(graph: Graph, node: gs.Node, op: FusedOp) -> list[gs.Tensor]:
    """The op's own body, less what adds nothing."""
    tensors = dict(zip(op.inputs, node.inputs))
    for step in op.function().node:
        inputs = [tensors[name] for name in step.input]
        adds_zero = step.op_type == "Add" and isinstance(inputs[1], gs.Constant) and not inputs[1].values.any()
        if step.op_type == "Identity" or adds_zero:
            tensors[step.output[0]] = inputs[0]
        else:
            attrs = {attribute.name: helper.get_attribute_value(attribute) for attribute in step.attribute}
            tensors[step.output[0]] = graph.add(step.op_type, *inputs, **attrs)
    return [tensors[name] for name in op.outputs]
