"""Remove padding: token-wise nodes and attention run on [tokens, ...], and rows are padded again for any other node.

The source's own glue stays in padded form, so positions come out as they did.
"""

from dataclasses import replace

import onnx_graphsurgeon as gs

from trtfuse.errors import Unsupported
from trtfuse.plugins.ops.attention import FusedAttention
from trtfuse.plugins.ops.base import DOMAIN
from trtfuse.plugins.ops.catalog import fused_op

from ..analysis.masks import padding_of
from ..analysis.padding_reach import first_reached
from ..analysis.tokens import PackedRewrite, token_wise, tokens_of
from ..ir.declined import Declined
from ..ir.graph import Graph
from ..ir.packing import CU_SEQLENS, MAX_SEQLEN, Packing
from ..ir.signature import BATCH, SEQ
from ..ir.traversal import ancestors
from .repack import Repacking


def obstacle(graph: Graph) -> str | None:
    """What plainly rules padding removal out."""
    axes, paddings = graph.signature.axes, graph.signature.paddings
    if BATCH not in axes or SEQ not in axes:
        return "its batch size or sequence length is static; export it with both dynamic"
    if len(axes) > 2 or len(paddings) > 1:
        return "its inputs hold more than one set of sequences"
    if not paddings:
        missed = next((miss for miss in graph.missed if miss.family == "FusedAttention"), None)
        if missed:
            return f"attention at node {missed.node!r} did not fuse: {missed.reason}"
        return "no attention block hides padding by a [batch, seq] mask; export it with its attention mask as an input"
    return None


def remove_padding(graph: Graph, packed_inputs: bool) -> None:
    try:
        if reason := obstacle(graph):
            raise Declined(reason)
        (padding,) = graph.signature.paddings
        nodes = [node for node in graph.nodes() if graph.is_activation(node.outputs[0])]
        work = Repacking(graph, padding, packing_of(graph) if packed_inputs else None)
        plans = _plans(graph, nodes, work)
    except Declined as reason:
        raise Unsupported(f"cannot remove padding from this model: {reason}") from None
    work.apply(nodes, plans)


def packing_of(graph: Graph) -> Packing:
    """How the inputs of a graph without an `obstacle` are packed."""
    (padding,) = graph.signature.paddings
    orders, dropped = {}, None
    for tensor, spec in zip(graph.inputs, graph.signature.inputs):
        tokens = tokens_of(graph, tensor)
        if tensor.name in (CU_SEQLENS, MAX_SEQLEN):
            raise Declined(f"it has an input named {tensor.name!r} already")
        if tensor.name == padding.input and spec.role == "mask":
            dropped = tensor.name
        elif tokens:
            orders[tensor.name] = tokens.order
        elif SEQ in spec.dims:
            raise Declined(f"input {tensor.name!r} grows with the sequence, but does not hold one row a token")
    if not orders:
        raise Declined("its mask is its only per-token input")
    return Packing(padding, orders, dropped)


def _plans(graph: Graph, nodes: list[gs.Node], work: Repacking) -> dict[int, PackedRewrite]:
    """By the node's id, for as many nodes as can run packed without changing a result."""
    plans = {id(node): plan for node in nodes if (plan := _attention(graph, node, work) or token_wise(graph, node))}
    culprit = first_reached(graph, work.padding, plans, work.packing is not None)
    if culprit:  # A pooler may fill padding with a value of its own, as one that takes a maximum does.
        fused = [node.outputs[0] for node in nodes if node.domain == DOMAIN and id(node) in plans]
        plans = {id(node): plans[id(node)] for node in ancestors(fused) if id(node) in plans}
        if first_reached(graph, work.padding, plans, work.packing is not None):
            raise Declined(f"padded positions reach a result through {culprit}; mask them there, or leave varlen off")
    return plans


def _attention(graph: Graph, node: gs.Node, work: Repacking) -> PackedRewrite | None:
    op = fused_op(node.domain, node.op)
    if not isinstance(op, FusedAttention) or op.padding != "Masked":
        return None
    reads = [(tensor, tokens_of(graph, tensor)) for tensor in node.inputs[:3]]
    # Closing a mask's holes keeps the order of tokens but not their distances, so such attention stays padded.
    by_distance = op.bias or node.attrs["before"] > 0 or node.attrs["after"] > 0
    if padding_of(graph, node.inputs[3]) != work.padding or (by_distance and work.packing is None):
        return None
    if not all(tokens and tokens.axes == (0, 1) for _, tokens in reads):
        return None

    def build(qkv: list[gs.Tensor]) -> list[gs.Tensor]:
        inputs = [*qkv, work.rows.cu_seqlens, work.rows.max_seqlen, *node.inputs[4:]]
        return graph.add_fused(replace(op, padding="Packed"), inputs, **node.attrs)

    return PackedRewrite(reads, build)
