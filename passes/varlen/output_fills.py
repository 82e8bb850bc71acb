"""Choose what a per-token output holds at padding, once the rows there are no longer computed."""

import numpy as np
import onnx_graphsurgeon as gs

from trtfuse.plugins.ops.base import Kind

from ..analysis.padding_reach import MAX_FILLS, Reach
from ..analysis.tokens import tokens_of
from ..dependence.element import Source, Value, number
from ..ir.declined import Declined
from ..ir.graph import describe_writer
from ..ir.traversal import ELEMENTWISE, LAYOUTS, NORMS, before_quantizers, is_lookup, is_op, kind_of, producer
from .ending import Ending

_LOGIT_FILL = -1e4  # it loses an argmax or a softmax over positions, and fp16 holds it


def output_fill(reach: Reach, output: gs.Tensor, is_packed: bool) -> list[float]:
    """One number, or one for each of a token's values. It is empty if there is nothing to put there."""
    tokens = tokens_of(reach.graph, output)
    if tokens and reach.is_lost(output):
        if fill := _fill_of_head(reach, output):
            return fill
        if _is_shifted(reach, output):
            raise _not_one_fill(output)
        if tokens.dtype.kind not in "iub" and _holds_logits(output):
            return [_LOGIT_FILL]
    if not is_packed:  # the graph still computes what the source sets there
        return []
    if tokens:
        if not (fill := reach.output_fill(output) or _fill_of_head(reach, output)):
            raise _not_one_fill(output)
        return fill
    if any(Source.LENGTH in size.sources for size in reach.tracer.shape(output)):
        cause = f"the output of {describe_writer(output)} grows with the sequence, but does not hold one row a token"
        raise Declined(cause, "leave varlen off")
    return []


def _fill_of_head(reach: Reach, output: gs.Tensor) -> list[float]:
    """What the nodes after the last attention set every padded token to, or nothing."""
    head, fills = Ending(reach, output, lambda node: True), set()
    for guess in head.guesses:
        padded = head.traced(Value(sources=frozenset({Source.PADDING})), guess)
        if padded.is_constant or (padded.is_hidden and reach.is_lost(output)):
            fills.add((padded.high,))
        elif not padded.sources and (row := head.padded_row(guess)).size <= MAX_FILLS and not np.isnan(row).any():
            fills.add(tuple(row.tolist() if (row != row[0]).any() else row[:1].tolist()))
    if len(fills) > 1:
        raise _not_one_fill(output)
    return list(fills.pop()) if fills else []


def _is_shifted(reach: Reach, output: gs.Tensor) -> bool:
    """Whether the output's last element-wise nodes add something at padding. On zeros, that is all that they give."""
    while (node := producer(output, "ArgMax", "LogSoftmax", "Softmax")) is not None:
        output = node.inputs[0]
    ending, zero = Ending(reach, output, _is_element_wise), number(0)
    if not ending.guesses:
        return False
    as_it_comes, *by_other_inputs = (_bounds(ending.traced(zero, guess)) for guess in ending.guesses)
    return len(set(by_other_inputs)) > 1 or as_it_comes != _bounds(ending.traced(zero, {}, is_real=True))


def _is_element_wise(node: gs.Node) -> bool:
    is_embedding = is_lookup(node) and before_quantizers(node.inputs[0]).shape[1] > 1
    return is_op(node, *ELEMENTWISE, *LAYOUTS, "Concat", "Expand") and not is_embedding


def _not_one_fill(output: gs.Tensor) -> Declined:
    cause = f"{describe_writer(output)} gives an output values at padding that are not one fill"
    return Declined(cause, "leave varlen off")


def _holds_logits(output: gs.Tensor) -> bool:
    """Whether a per-token output comes from a head, and is neither the hidden states nor probabilities."""
    while (node := producer(output, *LAYOUTS, "Cast")) is not None:
        output = node.inputs[0]
    if (node := producer(output)) is None or is_op(node, "Softmax", "Sigmoid"):
        return False
    return not is_op(node, *NORMS) and kind_of(node) not in (Kind.NORM, Kind.EMBEDDING)


def _bounds(value: Value) -> tuple[float, float]:
    return value.low, value.high
