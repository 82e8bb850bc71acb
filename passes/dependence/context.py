"""What the rules share: the premises about padding, symbolic shapes, and new index variables."""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace

import onnx_graphsurgeon as gs

from ..ir.dims import as_product
from ..ir.graph import Graph
from ..ir.identity import IdentityMap
from ..ir.signature import BATCH, Axis, Padding
from ..ir.symbolic.polynomial import ZERO, Index, Polynomial, Sources, Symbol, some_index, symbols_of
from ..ir.symbolic.sizes import Size, is_polynomial, thresholds
from .by_distance import Grid
from .element import (
    Column,
    Element,
    Source,
    Token,
    Value,
    combine,
    either,
    from_polynomial,
    given,
    split,
    tokens_in,
)


@dataclass(frozen=True)
class Premises:
    """What a tracer takes for granted about the inputs. Whoever relies on its answer has to enforce them."""

    padding: Padding | None = None
    is_binary: bool = False  # the mask holds only 0 and 1
    is_packed: bool = False  # padding is on the right, and the other inputs' values there are lost
    pad_ids: Mapping[str, int] = field(default_factory=dict)  # what these inputs hold at padding
    hidden_ids: Mapping[str, int] = field(default_factory=dict)  # each row has a real token with another id
    picks_last_tokens: bool = False  # a pooler that reads the last column is to read the last real token
    may_shift: bool = False  # with `is_packed`: there may be padding on the left too


class Context:
    def __init__(self, graph: Graph, premises: Premises) -> None:
        self.graph, self.premises = graph, premises
        self.grid: Grid | None = None  # set to see through a mask's arithmetic on distances
        self.fewest_columns = 1  # that a batch must have for the elements traced so far
        self.results: dict[Hashable, Element] = {}  # of element-wise ops on glue, by op and operands
        self._shapes: IdentityMap[gs.Tensor, Index] = IdentityMap()
        self._sizes: dict[Size, Polynomial] = {}
        self._meanings: dict[Polynomial, Size] = {}  # the inverse of `size`

    @functools.cached_property
    def marker_shape(self) -> Index:
        """[batch, seq] of the input that marks padding. There must be one."""
        assert self.premises.padding is not None
        batch, *rest = self.shape(self.graph.input(self.premises.padding.input))
        return batch, next((size for size in rest if size != 1), self.size(1))

    @functools.cached_property
    def batch(self) -> Polynomial:
        if self.premises.padding:
            return self.marker_shape[0]
        if BATCH not in self.graph.signature.axes:
            return Polynomial.of(1)
        return Polynomial.of(Symbol(BATCH, None, frozenset({Source.OTHER_ROWS})))

    @functools.cached_property
    def row(self) -> Polynomial:
        """The row of the batch that a question is about."""
        return ZERO if self.batch == 1 else Polynomial.of(Symbol("row", self.batch, frozenset({Source.OTHER_ROWS})))

    @functools.cached_property
    def integer_inputs(self) -> frozenset[str]:
        """The names of the inputs of integers or booleans, apart from the one that marks padding."""
        marker = self.premises.padding and self.premises.padding.input
        return frozenset(s.name for s in self.graph.signature.inputs if s.dtype.kind in "iub" and s.name != marker)

    @property
    def is_left_aligned(self) -> bool:
        """Whether a row's real tokens come before all of its padding."""
        padding = self.premises.padding
        return padding is not None and (padding.counted or (self.premises.is_packed and not self.premises.may_shift))

    def shape(self, tensor: gs.Tensor) -> Index:
        if tensor not in self._shapes:
            self._shapes[tensor] = tuple(map(self.size, self.graph.shape(tensor)))
        return self._shapes[tensor]

    def size(self, size: Size) -> Polynomial:
        """The size of an axis. One that is no product of the inputs' axes is a symbol of its own."""
        if size not in self._sizes:
            own = _with_sources(size) if as_product(size) else Polynomial.of(Symbol(size, None, _sources_of(size)))
            self._sizes[size], self._meanings[own] = own, size
        return self._sizes[size]

    def may_be_empty(self, size: Polynomial) -> bool:
        """For a size that `shape` gave."""
        return not self.graph.is_never_negative(self._meanings[size] - 1)

    def size_as_value(self, size: Size) -> Value:
        """A size as a number. `size` gives a symbol that is at least 1, which holds only where there is an element."""
        if isinstance(size, int) or self.graph.inference.arithmetic.is_positive(size):
            return from_polynomial(self.size(size))
        return from_polynomial(_with_sources(size)) if is_polynomial(size) else Value(0, math.inf, _sources_of(size))

    def variable(self, size: Polynomial, *besides: Polynomial) -> Polynomial:
        """A variable for an axis of this size, other than those in `besides`.

        It takes the lowest free number, so that every layer asks for the same few elements of the one before.
        """
        if size == 1:
            return ZERO
        sources = frozenset(Source.POSITION if source is Source.LENGTH else source for source in size.sources)
        taken, symbols = symbols_of(besides), (Symbol(number, size, sources) for number in itertools.count())
        return Polynomial.of(next(symbol for symbol in symbols if symbol not in taken))

    def variables(self, shape: Index, *besides: Polynomial) -> Index:
        index: list[Polynomial] = []
        for size in shape:
            index.append(self.variable(size, *besides, *index))
        return tuple(index)

    def last_token(self, row: Polynomial) -> Polynomial:
        """The number of a row's real tokens, less one. A row is taken to have a token."""
        sources = self.mask_sources(row)
        symbol = Symbol(("last token", row), self.marker_shape[1], sources, row.symbols, self.is_left_aligned)
        return Polynomial.of(symbol)

    def shown_token(self, row: Polynomial) -> Polynomial:
        """The position of one of a row's real tokens that has none of the `hidden_ids`."""
        sources = self.mask_sources(row).union(self.premises.hidden_ids)
        return Polynomial.of(Symbol(("shown token", row), self.marker_shape[1], sources, row.symbols, is_real=True))

    def row_of_last_token(self, symbol: Symbol) -> Polynomial | None:
        """The inverse of `last_token`."""
        name = symbol.name
        return name[1] if isinstance(name, tuple) and name[0] == "last token" else None

    def mask_sources(self, row: Polynomial) -> Sources:
        """What it depends on which of a row's tokens are real."""
        assert self.premises.padding is not None
        rows = frozenset() if row == self.row else row.sources | {Source.OTHER_ROWS}
        return rows | {self.premises.padding.input}

    def token_sources(self, token: Token) -> Sources:
        """What it depends on whether this token is real."""
        return self.mask_sources(token.row) | self.position_sources(token.position)

    def position_sources(self, position: Polynomial) -> Sources:
        """What it depends on which token is read here. If rows may shift, a fixed place holds another token."""
        symbol = position.symbol
        if self.premises.may_shift:
            is_any_token = symbol is not None and isinstance(symbol.name, int) and symbol.size == self.marker_shape[1]
            if not (is_any_token or (symbol is not None and symbol.is_real)):
                return position.sources | {Source.POSITION}
        return position.sources - {Source.POSITION}

    def at_token(self, token: Token, real: Element, padded: Element) -> Element:
        symbol = token.position.symbol
        is_found = symbol is not None and symbol.is_real and symbol.parts == token.row.symbols
        return real if is_found and not token.as_marked else split(token, real, padded)

    def lost_at(self, token: Token) -> Sources:
        """The source that stands for a lost value at this token, where it is padding."""
        for start in (ZERO, self.marker_shape[1]):
            if (column := (token.position - start).constant) is not None:
                return frozenset({Column(column)})
        variables = (symbol for symbol in token.position.symbols - token.row.symbols if symbol.size is not None)
        is_picked = not any(isinstance(symbol.name, int) for symbol in variables)
        return frozenset({Source.PICKED_PADDING if is_picked else Source.PADDING})

    def note_read(self, position: Polynomial) -> None:
        """A graph that reads a fixed column runs only on a batch that has it."""
        if math.isfinite(position.highest) and self.marker_shape[1].constant is None:
            self.fewest_columns = max(self.fewest_columns, int(position.highest) + 1)

    def merge(self, element: Element, chosen: Callable[[Token], bool] = lambda token: True) -> Element:
        """Forget which case holds for the `chosen` tokens."""
        for token in filter(chosen, tokens_in(element)):
            real, padded = given(element, token, is_real=True), given(element, token, is_real=False)
            sources = self.token_sources(token)
            padded = combine(functools.partial(self._as_lost_at, token), padded)
            element = combine(lambda a, b, sources=sources: a if a is b else either([a, b], sources), real, padded)
        return element

    def _as_lost_at(self, token: Token, value: Value) -> Value:
        """What is read only where one picked token is padding counts as a loss at that token."""
        if Source.PADDING not in value.sources:
            return value
        return Value(
            value.low, value.high, value.sources - {Source.PADDING} | self.lost_at(token), fill=value.largest_fill
        )

    def value(self, element: Element) -> Value:
        """What holds in all cases."""
        merged = self.merge(element)
        assert isinstance(merged, Value)
        return merged

    def first_column(self, variable: Polynomial, position: Polynomial) -> int | None:
        """The column from which `position` counts up with `variable`, if it goes on to the last or to a fixed one.

        More padding then only adds padded positions to those that it takes.
        """
        first, symbol = (position - variable).constant, variable.symbol
        if first is None or symbol is None or symbol.size not in self._meanings:
            return None
        count, seq = self._meanings[symbol.size], self._meanings[self.marker_shape[1]]
        arithmetic = self.graph.inference.arithmetic
        stops = [seq, *(arithmetic.minimum(seq, at) for _, at in thresholds(count))]
        return first if any(count == arithmetic.excess(stop - first) for stop in stops) else None


def _sources_of(size: Size) -> Sources:
    axes = [symbol.name for symbol in Polynomial.of(size).symbols if isinstance(symbol.name, Axis)]
    # With no dynamic axis in it, it depends on what the inputs hold.
    kinds = {axis.kind for axis in axes} or {"batch", "seq"}
    return frozenset(Source.OTHER_ROWS if kind == "batch" else Source.LENGTH for kind in kinds)


def _with_sources(size: Size) -> Polynomial:
    """A polynomial in the inputs' axes, whose symbols say what they depend on."""

    def marked(symbol: Symbol) -> Symbol:
        return replace(symbol, sources=_sources_of(Polynomial.of(symbol)))

    return Polynomial({tuple(map(marked, monomial)): factor for monomial, factor in Polynomial.of(size).terms.items()})


def broadcast(index: Index, shape: Index) -> Index:
    """The element of an operand of this shape that an element-wise op reads at `index`."""
    return tuple(ZERO if size == 1 else at for at, size in zip(index[len(index) - len(shape) :], shape))


def spread(index: Index, shape: Index, result: Index) -> Index:
    """Like `broadcast`, given the result's shape. An axis whose size is not the result's has size 1 for some inputs."""
    pairs = zip(broadcast(index, shape), shape, result[len(result) - len(shape) :])
    return tuple(at if own in (1, size) else some_index("spread", own, at, own) for at, own, size in pairs)


def with_coordinate(index: Index, axis: int, coordinate: Polynomial) -> Index:
    return (*index[:axis], coordinate, *index[axis + 1 :])
