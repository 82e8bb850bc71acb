"""Choose what a per-token output holds at padding, once the rows there are no longer computed."""

from dataclasses import replace

import onnx_graphsurgeon as gs

from trtfuse.plugins.ops.base import Kind

from ..analysis.padding_reach import Reach
from ..analysis.tokens import tokens_of
from ..dependence.element import Source, Value, number
from ..ir.declined import Declined
from ..ir.graph import describe_writer
from ..ir.identity import IdentitySet
from ..ir.signature import SEQ, Input
from ..ir.traversal import ELEMENTWISE, LAYOUTS, NORMS, Level, ancestors, is_lookup, is_op, kind_of, producer

_LOGIT_FILL = -1e4  # it loses an argmax or a softmax over positions, and fp16 holds it
_MAX_MARKS = 8


def output_fill(reach: Reach, output: gs.Tensor, is_packed: bool) -> list[float]:
    """One number, or one for each of a token's values. It is empty if there is nothing to put there."""
    tokens = tokens_of(reach.graph, output)
    if tokens and reach.is_lost(output):
        if reach.graph.is_activation(output) and (fill := _Ending(reach, output).fill()) is not None:
            return [fill]
        if tokens.dtype.kind not in "iub" and _holds_logits(output):
            return [_LOGIT_FILL]
    if not is_packed:  # the graph still computes what the source sets there
        return []
    if tokens:
        if (fills := reach.output_fill(output)) is None:
            raise _not_one_fill(output)
        return fills
    if any(Source.LENGTH in size.sources for size in reach.tracer.shape(output)):
        cause = f"the output of {describe_writer(output)} grows with the sequence, but does not hold one row a token"
        raise Declined(cause, "leave varlen off")
    return []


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


class _Ending:
    """The element-wise nodes that end an output. A source that marks padding in it does so there.

    It may find the padding by an input other than the mask, such as the ids. What that input holds at padding is not
    known, so each number that the graph compares it with is tried.
    """

    def __init__(self, reach: Reach, output: gs.Tensor) -> None:
        graph = reach.graph
        self._graph, self._premises, self._output = graph, replace(reach.premises, is_packed=True), output
        blocks = [node.outputs[0] for node in graph.nodes() if kind_of(node) is Kind.ATTENTION]
        self._in_layers = IdentitySet(tensor for node in ancestors(blocks) for tensor in node.inputs)
        nodes = ancestors([output], stop=lambda x: self._is_start(x) or graph.levels.of(x) < Level.IDS)
        read = IdentitySet(tensor for node in nodes for tensor in node.inputs)
        self._starts = [tensor for tensor in read if self._is_start(tensor)]
        inputs = [x for x in graph.inputs if x in read and not self._is_start(x)]
        self._inputs = [spec for x in inputs if SEQ in (spec := graph.signature.input(x.name)).dims]

    def fill(self) -> float | None:
        """The number that it sets padding to. None if it treats padding as any token, and `Declined` if neither."""
        if not self._inputs:
            return None
        guesses = [{spec.name: value} for spec in self._inputs for value in self._values_at_padding(spec)]
        found = [self._traced(Value(sources=frozenset({Source.PADDING})), guess) for guess in guesses]
        fills = {value.high for value in found if value.is_constant or value.is_hidden}
        if len(fills) == 1:
            return fills.pop()
        # With zeros for what the layers computed, what is left is what the ending adds of its own.
        added = {_bounds(self._traced(number(0), guess)) for guess in guesses}
        is_marked = _bounds(self._traced(number(0), {})) != _bounds(self._traced(number(0), {}, is_real=True))
        if fills or len(added) > 1 or is_marked:
            raise _not_one_fill(self._output)
        return None

    def _is_start(self, tensor: gs.Tensor) -> bool:
        """Whether it is an activation that the ending takes as it comes."""
        node = producer(tensor)
        is_part = node is None or (is_op(node, *ELEMENTWISE, *LAYOUTS, "Concat", "Expand") and not is_lookup(node))
        return self._graph.is_activation(tensor) and (tensor in self._in_layers or not is_part)

    def _values_at_padding(self, spec: Input) -> list[int]:
        """What is worth trying for an input. It is nothing if the premises say what the input holds there."""
        padding = self._premises.padding
        if spec.name in self._premises.pad_ids or (padding and spec.name == padding.input):
            return []
        near_marks = (mark + step for mark in spec.marks[:_MAX_MARKS] for step in (0, -1, 1))
        values = dict.fromkeys((0, 1, *near_marks, max(1, spec.limit - 1)))
        return [value for value in values if value >= 0 or value in spec.marks]

    def _traced(self, start: Value, pad_ids: dict[str, int], is_real: bool = False) -> Value:
        reach = Reach(self._graph, replace(self._premises, pad_ids={**self._premises.pad_ids, **pad_ids}))
        for tensor in self._starts:
            reach.tracer.suppose(tensor, replace(start))  # a copy, since the tracer takes one object for one element
        return reach.case(self._output, is_real=is_real)


def _bounds(value: Value) -> tuple[float, float]:
    return value.low, value.high
