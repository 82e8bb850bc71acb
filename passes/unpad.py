"""Remove padding: token-wise nodes and attention run on [tokens, ...], and rows are padded again for any other node.

The source's own glue stays in padded form, so positions come out as they did.
"""

from dataclasses import replace

import numpy as np
import onnx_graphsurgeon as gs
from onnx import helper

from trtfuse.passes.attention import padding_of
from trtfuse.passes.declined import Declined
from trtfuse.passes.graph import Graph
from trtfuse.passes.layouts import transpose
from trtfuse.passes.masks import mask_tensor
from trtfuse.passes.packing import CU_SEQLENS, MAX_SEQLEN, Packing
from trtfuse.passes.padding_reach import first_reached
from trtfuse.passes.probing import input_levels, probe_at
from trtfuse.passes.rows import rows_from_lengths, rows_from_mask
from trtfuse.passes.signature import BATCH, SEQ, Padding
from trtfuse.passes.tokens import Plan, Tokens, token_wise, tokens_of
from trtfuse.plugins.attention import FusedAttention
from trtfuse.plugins.catalog import fused_op
from trtfuse.plugins.errors import Unsupported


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
        packing = packing_of(graph) if packed_inputs else None
        work = _Unpadding(graph, padding, packing)
        if culprit := first_reached(graph, padding, work.plans, packed_inputs):
            raise Declined(f"padded positions reach a result through {culprit}")
    except Declined as reason:
        raise Unsupported(f"cannot remove padding from this model: {reason}") from None
    work.apply()
    graph.rows = work.rows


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


class _Unpadding:
    """Everything that needs a probe is planned first, while the graph is still in padded form."""

    def __init__(self, graph: Graph, padding: Padding, packing: Packing | None) -> None:
        self.graph, self.padding, self.packing = graph, padding, packing
        self.nodes = [node for node in graph.nodes() if graph.is_activation(node.outputs[0])]
        self.plans = {id(n): plan for n in self.nodes if (plan := self._attention(n) or token_wise(graph, n))}
        ends = [*graph.inputs, *graph.outputs, *(tensor for node in self.nodes for tensor in node.outputs)]
        self.tokens = {id(tensor): tokens_of(graph, tensor) for tensor in ends}
        self.packed: dict[int, tuple[gs.Tensor, gs.Tensor]] = {}  # by the id of the padded form, which it holds too
        if packing is None:
            self.rows = rows_from_mask(graph, mask_tensor(graph, padding))
            return
        self.inputs = {t.name: t for t in graph.inputs if t.name != packing.dropped}
        for name in packing.orders:
            tokens = self._tokens(self.inputs[name])
            self.inputs[name] = gs.Variable(name, tokens.dtype, ["tokens", *tokens.rest])
        lengths = [gs.Variable(CU_SEQLENS, np.dtype("int32"), ["batch_plus_1"])]
        lengths.append(gs.Variable(MAX_SEQLEN, np.dtype("int32"), ["longest"]))
        self.rows = rows_from_lengths(graph, lengths[0], lengths[1], self.inputs[next(iter(packing.orders))])

    def _tokens(self, tensor: gs.Tensor) -> Tokens:
        tokens = self.tokens[id(tensor)]
        assert tokens is not None
        return tokens

    def _attention(self, node: gs.Node) -> Plan | None:
        graph, op = self.graph, fused_op(node.domain, node.op)
        if not isinstance(op, FusedAttention) or op.padding != "Masked":
            return None
        reads = [(tensor, tokens_of(graph, tensor)) for tensor in node.inputs[:3]]
        # Closing a mask's holes keeps the order of tokens but not their distances.
        by_distance = op.bias or node.attrs["before"] > 0 or node.attrs["after"] > 0
        if padding_of(graph, node.inputs[3]) != self.padding or (by_distance and self.packing is None):
            return None
        if not all(tokens and tokens.axes == (0, 1) for _, tokens in reads):
            return None

        def build(qkv: list[gs.Tensor]) -> list[gs.Tensor]:
            inputs = [*qkv, self.rows.cu_seqlens, self.rows.max_seqlen, *node.inputs[4:]]
            return graph.add_fused(replace(op, padding="Packed"), inputs, **node.attrs)

        return Plan(reads, build)

    def apply(self) -> None:
        graph, swaps = self.graph, []
        feeds = [{t.name: probe.value(t) for t in graph.inputs} for probe in graph.probes]
        if self.packing:
            swaps = [(old, self._padded_input(old)) for old in graph.inputs if self.inputs.get(old.name) is not old]
        for node in self.nodes:
            if plan := self.plans.get(id(node)):
                graph.scope = node.name
                results = plan.build(
                    [self._pack(tensor, tokens) if tokens else tensor for tensor, tokens in plan.reads]
                )
                for old, new in zip(node.outputs, results):
                    self.packed[id(old)] = old, new
                    swaps.append((old, self._pad(new, self._tokens(old), 0)))
        graph.scope = "trtfuse"
        if self.packing:
            graph.outputs = [self._pack(t, tokens) if (tokens := self.tokens[id(t)]) else t for t in graph.outputs]
        for old, new in swaps:
            graph.replace(old, new)
        if self.packing:
            graph.inputs = [*self.inputs.values(), self.rows.cu_seqlens, self.rows.max_seqlen]
            graph.packing, graph.levels = self.packing, input_levels(graph)
            feeds = [self.packing.pack(feed) for feed in feeds]
        graph.probes = [probe_at(graph, feed) for feed in feeds]

    def _padded_input(self, old: gs.Tensor) -> gs.Tensor:
        graph, tokens, padding = self.graph, self._tokens(old), self.padding
        if old.name in self.inputs:
            self.packed[id(old)] = old, self.inputs[old.name]
            return self._pad(self.inputs[old.name], tokens, padding.value if old.name == padding.input else 0)
        mask = graph.add("Not", self.rows.real) if padding.inverted else self.rows.real
        mask = graph.add("Cast", mask, to=helper.np_dtype_to_tensor_dtype(tokens.dtype))
        return self._in_order(graph.add("Reshape", mask, [0, 0, *tokens.rest]) if tokens.rest else mask, tokens)

    def _pack(self, tensor: gs.Tensor, tokens: Tokens) -> gs.Tensor:
        if id(tensor) in self.packed:
            return self.packed[id(tensor)][1]
        return self.rows.pack(self.graph, transpose(self.graph, tensor, tokens.order), tokens.rest)

    def _pad(self, packed: gs.Tensor, tokens: Tokens, fill: int) -> gs.Tensor:
        graph, real = self.graph, self.rows.real
        if tokens.rest:
            real = graph.add("Unsqueeze", real, list(range(2, len(tokens.order))))
        rows = self.rows.pad(graph, packed)
        if tokens.dtype == bool:
            return self._in_order(graph.add("And", real, rows), tokens)
        return self._in_order(graph.add("Where", real, rows, graph.constant(fill, tokens.dtype)), tokens)

    def _in_order(self, by_token: gs.Tensor, tokens: Tokens) -> gs.Tensor:
        return transpose(self.graph, by_token, np.argsort(tokens.order).tolist())
