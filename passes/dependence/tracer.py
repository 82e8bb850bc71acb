"""Follow one element of a tensor back to the inputs, with symbols for its index and for the inputs' sizes.

Nothing is run, so the answer holds for every input. For the mask `(1 - mask[:, None, None, :]) * -1e4`, the element at
`(row, head, query, key)` is 0 if the token `(row, key)` is real, and -1e4 if it is padding. For a mean over the batch,
it is an unknown value with `Source.OTHER_ROWS` among its sources.

Each op has a rule, which says what it reads. One with no rule is taken to read everything, so a gap in the rules costs
a rewrite and never a result.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_graphsurgeon as gs

from trtfuse.plugins.ops.catalog import fused_op

from ..ir.graph import Graph
from ..ir.identity import IdentityMap
from ..ir.symbolic.polynomial import ZERO, Index
from ..ir.traversal import Level, producer
from . import arithmetic, layers, moves, reductions
from .context import Context, Premises, with_coordinate
from .element import Element, Source, Split, Token, Trace, Value, bounded, tokens_in
from .leaves import input_element, stored_element

_RULES: dict[str, moves.Rule] = {
    **dict.fromkeys(arithmetic.OPS, arithmetic.elementwise),
    **moves.RULES,
    **reductions.RULES,
    **layers.RULES,
}
# Limits that keep the work linear in the graph's size.
_MAX_ELEMENTS = 512  # of one tensor
_MAX_TOKENS = 4  # that one element is split by


class _Loss(NamedTuple):
    token_of: Callable[[Index], Token]
    low: float
    high: float


@dataclass
class _Traced:
    element: Element = field(default_factory=Value)
    reads: list[tuple[gs.Tensor, Index]] = field(default_factory=list)


class Tracer(Context):
    """Its answers are cached. They stay valid across passes, which only replace a tensor with an equal one."""

    def __init__(self, graph: Graph, premises: Premises | None = None) -> None:
        super().__init__(graph, premises or Premises())
        self._traced: IdentityMap[gs.Tensor, dict[Index, _Traced]] = IdentityMap()
        self._losses: IdentityMap[gs.Tensor, _Loss] = IdentityMap()
        self._overrides: IdentityMap[gs.Tensor, Callable[[Index], Trace[Element]]] = IdentityMap()
        self._supposed: IdentityMap[gs.Tensor, Value] = IdentityMap()

    def lose_padding(self, tensor: gs.Tensor, token_of: Callable[[Index], Token], low: float, high: float) -> None:
        """Suppose that a rewrite changes the tensor at padding, within these bounds. Call it before tracing readers."""
        self._losses[tensor] = _Loss(token_of, low, high)

    def override(self, tensor: gs.Tensor, rule: Callable[[Index], Trace[Element]]) -> None:
        """Trace the tensor by this rule, and not by its node's. Call it before tracing the tensor."""
        self._overrides[tensor] = rule

    def suppose(self, tensor: gs.Tensor, value: Value) -> None:
        """Take this for each of the tensor's elements. Call it before tracing the tensor."""
        self._supposed[tensor] = value

    def element(self, tensor: gs.Tensor, index: Index) -> Element:
        """Raises `Declined` if a shape on the way is unknown."""
        answer = self._known(tensor, index)
        stack = [] if answer is not None else [(tensor, index, _Traced(), self._trace(tensor, index))]
        while stack:
            tensor, index, traced, steps = stack[-1]
            try:
                read = next(steps) if answer is None else steps.send(answer)
            except StopIteration as finished:
                traced.element = finished.value
                self._traced.setdefault(tensor, {})[index] = traced
                stack.pop()
                answer = self._known(tensor, index)
                continue
            traced.reads.append(read)
            if (answer := self._known(*read)) is None:
                stack.append((*read, _Traced(), self._trace(*read)))
        assert answer is not None
        return answer

    def first_to_read(self, tensor: gs.Tensor, index: Index, source: Hashable) -> gs.Node | None:
        """The node at which `source` first reaches real tokens, on the way to an element that was traced."""

        def is_reached(read: tuple[gs.Tensor, Index]) -> bool:
            element = self._known(*read)
            while isinstance(element, Split):
                element = element.real
            return element is not None and element.exact is None and source in element.sources and bool(read[0].inputs)

        while traced := self._traced.get(tensor, {}).get(index):
            if (read := next(filter(is_reached, traced.reads), None)) is None:
                break
            tensor, index = read
        return producer(tensor)

    def _known(self, tensor: gs.Tensor, index: Index) -> Element | None:
        known = self._traced.get(tensor, {})
        if index not in known:
            if len(known) < _MAX_ELEMENTS or not tensor.inputs:
                return None
            return Value(sources=frozenset({*Source, *(spec.name for spec in self.graph.signature.inputs)}))
        if (loss := self._losses.get(tensor)) is None:
            return known[index].element
        token = loss.token_of(index)
        return self.at_token(token, known[index].element, Value(loss.low, loss.high, self.lost_at(token)))

    def _trace(self, tensor: gs.Tensor, index: Index) -> Trace[Element]:
        if tensor in self._supposed:
            return self._supposed[tensor]
        if isinstance(tensor, gs.Constant):
            return stored_element(self, tensor.values, index)
        if (node := producer(tensor)) is None:
            return input_element(self, tensor, index)
        if (axis := self._picked_axis(tensor, index)) is not None:
            return (yield from self._at_any_position(tensor, index, axis))
        element: Element | None = None
        if tensor in self._overrides:
            element = yield from self._overrides[tensor](index)
        elif op := fused_op(node.domain, node.op):
            element = yield from layers.fused_element(self, node, op, index)
        elif not node.domain and self._has_shape_from_sizes(node):
            element = moves.made_up_element(self, node, index)
            if element is None and node.op in _RULES:
                element = yield from _RULES[node.op](self, node, tensor, index)
        if element is None:
            element = yield from layers.unknown_op(self, node, tensor, index)
        if isinstance(element, Split) and (extra := tokens_in(element)[_MAX_TOKENS:]):
            element = self.merge(element, extra.__contains__)
        return element

    def _picked_axis(self, tensor: gs.Tensor, index: Index) -> int | None:
        """The sequence axis of an activation, if the index picks one position there instead of running along it."""
        if self.premises.padding is None or not self.graph.is_activation(tensor):
            return None
        seq = self.marker_shape[1]
        if self.premises.hidden_ids and self.shown_token(self.row) in index:  # more is known there than elsewhere
            return None
        for axis, (at, size) in enumerate(zip(index, self.shape(tensor))):
            runs_along = at.symbol is not None and isinstance(at.symbol.name, int) and at.symbol.size == seq
            if size == seq and seq.constant is None and not runs_along:
                return axis
        return None

    def _at_any_position(self, tensor: gs.Tensor, index: Index, axis: int) -> Trace[Element]:
        """What holds at every position holds at this one, and has usually been traced already."""
        at, others = index[axis], with_coordinate(index, axis, ZERO)
        self.note_read(at)
        variable = self.variable(self.marker_shape[1], *others)
        element = yield tensor, with_coordinate(index, axis, variable)
        element = self.merge(element, lambda token: token.position != variable and variable.symbol in token.symbols)

        def moved(element: Element) -> Element:
            if isinstance(element, Value):
                return bounded(
                    element.low, element.high, element.sources | self.position_sources(at), element.largest_fill
                )
            token = element.token._replace(position=at) if element.token.position == variable else element.token
            return self.at_token(token, moved(element.real), moved(element.padded))

        return moved(element)

    def _has_shape_from_sizes(self, node: gs.Node) -> bool:
        """Whether the output's shape is decided by sizes alone, and not by what the inputs hold."""
        deciding = node.inputs[moves.FIRST_SHAPE_INPUT.get(node.op, len(node.inputs)) :]
        return all(self.graph.levels.of(tensor) <= Level.SHAPE for tensor in deciding)
