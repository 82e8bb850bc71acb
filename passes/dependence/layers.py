"""Rules for fused ops and whole layers. They say which elements an op reads, and nothing of its values."""

import functools
import math
from collections.abc import Sequence

import onnx_graphsurgeon as gs

from trtfuse.plugins.ops.base import FusedOp, Kind, Role

from ..ir.symbolic.polynomial import ZERO, Index, Sources, sources_of
from ..ir.traversal import NORMS, RANDOM, optional_input
from .context import Context, broadcast, with_coordinate
from .element import HIDDEN, Element, Source, Token, Trace, Value, combine, number, sources_in
from .moves import Rule
from .reductions import adds_nothing, along, if_any_is_visible, is_never_read, over, witnesses

# Ops that keep the rows of a batch apart: the batch axis of their inputs, and that of their outputs.
_BATCH_AXES = {
    **dict.fromkeys(("Attention", "ConvTranspose", "DepthToSpace", "Resize", "SpaceToDepth"), (0, 0)),
    **dict.fromkeys(("AveragePool", "GlobalAveragePool", "GlobalMaxPool", "LpPool", "MaxPool"), (0, 0)),
    **dict.fromkeys(("Conv", "GroupNormalization", "InstanceNormalization"), (0, 0)),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), (1, -2)),
}


def function_of(parts: Sequence[Element], extra: Sources = frozenset(), low: float = -math.inf) -> Element:
    return combine(lambda *values: Value(low, math.inf, sources_in(values) | extra), *parts)


def whole(context: Context, tensors: Sequence[gs.Tensor]) -> Trace[list[Element]]:
    """For each tensor, what all of its elements together depend on."""
    parts: list[Element] = []
    for tensor in tensors:
        if tensor.name and not isinstance(tensor, gs.Constant):
            rank = len(context.shape(tensor))
            parts.append(context.value((yield from along(context, tensor, (ZERO,) * rank, range(rank)))))
    return parts


def unknown_op(context: Context, node: gs.Node, output: gs.Tensor, index: Index) -> Trace[Element]:
    """Any element of the output may depend on every element of every input."""
    extra = sources_of([*index, *context.shape(output)])
    if node.op in RANDOM:
        extra |= {Source.OTHER_ROWS, Source.LENGTH}
    return function_of((yield from whole(context, node.inputs)), extra)


def fused_element(context: Context, node: gs.Node, op: FusedOp, index: Index) -> Trace[Element | None]:
    if op.kind is Kind.ATTENTION:
        return (yield from _attention(context, node, op, index))
    if not op.token_wise:
        return None
    parts = []
    for role, tensor in zip(op.roles.values(), node.inputs):
        if role is Role.ROWS:
            parts.append((yield from along(context, tensor, broadcast(index, context.shape(tensor)), [-1])))
        elif role is Role.IDS:
            parts.append((yield tensor, index[:-1]))
        else:
            parts += yield from whole(context, [tensor])
    return function_of(parts, index[-1].sources | context.shape(node.outputs[0])[-1].sources, op.lowest_output)


def _attention(context: Context, node: gs.Node, op: FusedOp, index: Index) -> Trace[Element | None]:
    inputs = op.bind(node.inputs)
    if op.inputs_with(Role.LENGTHS):
        return None
    row, query, _ = index
    key = context.variable(context.shape(inputs["k"])[1], row, query)
    read = []
    for name in "kv":
        read.append((yield from along(context, inputs[name], (row, key, ZERO), [-1])))
    is_shown = (yield inputs["mask"], (row, key)) if "mask" in inputs else number(1)
    bias: Element = number(0)
    seen: list[Element] = [bias]  # scores of which one being visible shows that the query sees a real key
    if "bias" in inputs:
        shape = context.shape(inputs["bias"])
        head = context.variable(shape[1], row, query, key)
        at = broadcast((row, head, query, key), shape)
        bias = over(context, (yield inputs["bias"], at), head)
        seen = [over(context, x, head) for x in (yield from witnesses(context, inputs["bias"], at, 3))]
        seen.append(over(context, bias, key, is_never_read))

    def term(highest_hidden: float, is_shown: Value, bias: Value, *rows: Value) -> Value:
        is_left_out = is_shown.is_zero or bias.high <= highest_hidden
        return number(0) if is_left_out else Value(sources=sources_in([is_shown, bias, *rows]))

    # A query that sees no key weighs all that a finite fill hides, padding too.
    if_it_sees_one, otherwise = (
        combine(functools.partial(term, highest), is_shown, bias, *read) for highest in (HIDDEN, -math.inf)
    )
    terms = if_any_is_visible(seen, if_it_sees_one, otherwise) if "bias" in inputs else otherwise
    total = over(context, terms, key, adds_nothing)
    is_causal = node.attrs["after"] == 0 and context.shape(inputs["q"])[1] == context.shape(inputs["k"])[1]
    if is_causal and context.is_left_aligned and context.premises.is_packed:  # no padding precedes a real query
        total = context.at_token(Token(row, query), over(context, terms, key, is_never_read), total)
    extra = index[-1].sources
    if context.shape(inputs["q"])[1] == context.shape(inputs["k"])[1]:  # a band then moves along with the tokens
        extra |= context.position_sources(query)
    else:
        extra |= query.sources | (key.sources if op.uses_distances(node.attrs) or node.attrs["after"] == 0 else set())
    return function_of([total, (yield from along(context, inputs["q"], index, [-1]))], extra)


def _along_axis(context: Context, node: gs.Node, output: gs.Tensor, index: Index) -> Trace[Element]:
    """For ops that mix their first inputs along some axes, and nowhere else."""
    if node.op in NORMS:
        axes, mixed = list(range(node.attrs.get("axis", -1) % len(index), len(index))), node.inputs[:1]
    elif node.op == "ScatterElements":
        axes, mixed = [node.attrs.get("axis", 0)], list(node.inputs)
    elif node.op in ("Hardmax", "LpNormalization", "MatMulInteger", "TopK"):
        axes, mixed = [node.attrs.get("axis", -1)], node.inputs[:1]
    else:
        axes, mixed = [], node.inputs[:1]
    parts = yield from whole(context, node.inputs[len(mixed) :])
    for tensor in mixed:
        parts.append((yield from along(context, tensor, broadcast(index, context.shape(tensor)), axes)))
    result = function_of(parts, sources_of(index[axis] for axis in axes))
    if node.op == "LpNormalization" or (node.op == "RMSNormalization" and node.attrs.get("epsilon", 1e-5) > 0):
        return combine(lambda row, other: row if row.is_zero else other, parts[-1], result)
    return result


def _one_hot(context: Context, node: gs.Node, output: gs.Tensor, index: Index) -> Trace[Element]:
    axis = node.attrs.get("axis", -1) % len(index)
    parts = yield from whole(context, node.inputs[1:])
    return function_of([*parts, (yield node.inputs[0], (*index[:axis], *index[axis + 1 :]))], index[axis].sources)


def _rotary(context: Context, node: gs.Node, output: gs.Tensor, index: Index) -> Trace[Element]:
    parts, token = [(yield from along(context, node.inputs[0], index, [-1]))], (index[0], index[-2])
    if (positions := optional_input(node, 3)) is not None:
        parts.append((yield positions, broadcast(token, context.shape(positions))))
        return function_of(parts + (yield from whole(context, node.inputs[1:3])))
    for angles in node.inputs[1:3]:
        parts.append((yield from along(context, angles, broadcast((*token, ZERO), context.shape(angles)), [-1])))
    return function_of(parts)


def _row_by_row(context: Context, node: gs.Node, output: gs.Tensor, index: Index) -> Trace[Element | None]:
    axis, output_axis = _BATCH_AXES[node.op]
    x, row, batch = node.inputs[0], index[output_axis], context.shape(output)[output_axis]
    if node.attrs.get("layout") or context.shape(x)[axis] != batch:
        return None
    # A convolution adds zeros past the end, so it cannot tell the end from padding that holds zeros.
    is_zero_padded = node.op == "Conv" and context.shape(x)[2:] == context.shape(output)[2:]
    others = [at for place, at in enumerate(index) if place != output_axis % len(index)]
    parts = []
    for tensor in node.inputs:
        shape = context.shape(tensor) if tensor.name else ()
        is_by_row = tensor is x or (node.op != "Conv" and len(shape) >= 3 and shape[axis] == batch != 1)
        if is_by_row:
            at = with_coordinate((ZERO,) * len(shape), axis, row)
            rest = [place for place in range(len(shape)) if place != axis]
            parts.append((yield from along(context, tensor, at, rest, *([adds_nothing] if is_zero_padded else []))))
        else:
            parts += yield from whole(context, [tensor])
    return function_of(parts, sources_of(others))


RULES: dict[str, Rule] = {
    **dict.fromkeys((*NORMS, "Hardmax", "LpNormalization", "MatMulInteger", "ScatterElements", "TopK"), _along_axis),
    **dict.fromkeys(("BatchNormalization", "CastLike", "DequantizeLinear", "QuantizeLinear"), _along_axis),
    **dict.fromkeys(_BATCH_AXES, _row_by_row),
    "OneHot": _one_hot,
    "RotaryEmbedding": _rotary,
}
