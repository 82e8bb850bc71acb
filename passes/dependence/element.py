"""What is known of one element of a tensor: a `Value`, or a `Split` into the cases that a token is real or padding."""

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple, TypeVar

import numpy as np
import onnx_graphsurgeon as gs

from ..ir.symbolic.polynomial import Index, Polynomial, Sources, Symbol

HIDDEN = -9000.0  # exporters fill with -1e4 or less, and a bias by position may be added to that


class Source(Enum):
    """What a value can depend on. Its sources also hold `Column`s, and the names of the inputs that it reads."""

    PADDING = auto()  # a value at a padded position, which the rewrite in question would change
    PICKED_PADDING = auto()  # the same, at a single position that is computed from the row
    OTHER_ROWS = auto()  # another row of the batch, the batch size, or the row's place in the batch
    LENGTH = auto()  # the padded length
    POSITION = auto()  # a token's column, which left padding changes
    LEADING_TOKEN = auto()  # it would read the last column if its row began with the pad id
    NONEMPTY = auto()  # it would read another row if its own had no token


class Column(NamedTuple):
    """Like `Source.PADDING`, but only where this column is padding. A negative one counts from the end."""

    number: int


@dataclass(frozen=True, eq=False)
class Value:
    low: float = -math.inf
    high: float = math.inf
    sources: Sources = frozenset()
    exact: Polynomial | np.ndarray | None = None  # an array is a table, [heads or 1, distances or 1]
    excluded: float | None = None  # a number that it differs from
    fill: float = 0  # the magnitude of a fill that it may hold in place of a score; infinite if that is not known

    @property
    def is_constant(self) -> bool:
        return self.low == self.high

    @property
    def is_zero(self) -> bool:
        return self.low == self.high == 0

    @property
    def is_hidden(self) -> bool:
        """Whether it is so low that a softmax or a maximum ignores it."""
        return self.high <= HIDDEN

    @property
    def largest_fill(self) -> float:
        """The magnitude of the largest fill that it may hold, or 0. An unknown or clamped score is no fill."""
        small, large = sorted((abs(self.low), abs(self.high)))
        is_bounded = math.isfinite(large) or isinstance(self.exact, np.ndarray)
        is_fill = large >= -HIDDEN and (self.is_constant or (is_bounded and small < -HIDDEN))
        return max(self.fill, large if is_fill else 0)

    @property
    def is_visible(self) -> bool:
        """Whether it is surely a score that no fill hides."""
        return not self.is_hidden and not self.largest_fill

    @property
    def polynomial(self) -> Polynomial | None:
        if self.is_constant:
            return Polynomial.of(int(self.low)) if abs(self.low) <= 2**63 and self.low == int(self.low) else None
        return self.exact if isinstance(self.exact, Polynomial) else None

    def equals(self, other: "Value") -> bool:
        """Whether both are known exactly, and are the same."""
        if self.is_constant or other.is_constant:
            return self.low == other.low and self.high == other.high
        if isinstance(self.exact, np.ndarray) and isinstance(other.exact, np.ndarray):
            return bool(np.all(self.exact == other.exact))
        return self.polynomial is not None and other.polynomial is not None and self.polynomial == other.polynomial


def number(value: float) -> Value:
    return Value() if math.isnan(value) else Value(value, value)


def bounded(low: float, high: float, sources: Sources, fill: float = 0) -> Value:
    """A value that can only be one number depends on nothing."""
    return number(low) if low == high else Value(low, high, sources, fill=fill)


def from_polynomial(polynomial: Polynomial) -> Value:
    if polynomial.constant is not None:
        return number(polynomial.constant)
    return Value(polynomial.lowest, polynomial.highest, polynomial.sources, polynomial)


def from_table(table: np.ndarray) -> Value:
    low, high, sources = table.min().item(), table.max().item(), frozenset({Source.POSITION})
    if math.isnan(low):
        return Value(sources=sources, exact=table)
    return number(low) if low == high else Value(low, high, sources, table)


def sources_in(values: Sequence[Value]) -> Sources:
    return frozenset().union(*(value.sources for value in values))


def either(values: Sequence[Value], chosen_by: Sources) -> Value:
    """One of the values, where the choice depends on `chosen_by`."""
    if all(value.equals(values[0]) for value in values):
        return values[0]
    return any_of(values, chosen_by)


def any_of(values: Sequence[Value], extra: Sources) -> Value:
    """Bounds that hold for each of the values, and all of their sources."""
    low, high = min(value.low for value in values), max(value.high for value in values)
    return Value(low, high, sources_in(values) | extra, fill=max(value.largest_fill for value in values))


class Token(NamedTuple):
    row: Polynomial
    position: Polynomial
    # For a model that only counts its mask: whether the question is about the mask's value here, not the token.
    as_marked: bool = False

    @property
    def symbols(self) -> frozenset[Symbol]:
        return self.row.symbols | self.position.symbols


@dataclass(frozen=True, eq=False)
class Split:
    token: Token
    real: "Element"
    padded: "Element"


Element = Value | Split
_T = TypeVar("_T")
# A rule yields the elements that it needs and is sent each, so that a graph of any depth takes no recursion.
Trace = Generator[tuple[gs.Tensor, Index], Element, _T]


def split(token: Token, real: Element, padded: Element) -> Element:
    real, padded = given(real, token, is_real=True), given(padded, token, is_real=False)
    if real is padded or (isinstance(real, Value) and isinstance(padded, Value) and real.equals(padded)):
        return real
    return Split(token, real, padded)


def given(element: Element, token: Token, *, is_real: bool) -> Element:
    """The element in the case that `token` is real, or is padding."""
    if isinstance(element, Value):
        return element
    if element.token == token:
        return element.real if is_real else element.padded
    real, padded = given(element.real, token, is_real=is_real), given(element.padded, token, is_real=is_real)
    return element if real is element.real and padded is element.padded else Split(element.token, real, padded)


def tokens_in(element: Element) -> list[Token]:
    if isinstance(element, Value):
        return []
    return list(dict.fromkeys([element.token, *tokens_in(element.real), *tokens_in(element.padded)]))


def cases(element: Element) -> Iterator[Value]:
    if isinstance(element, Value):
        yield element
    else:
        yield from cases(element.real)
        yield from cases(element.padded)


def combine(function: Callable[..., Element], *elements: Element) -> Element:
    """Apply a function of values in each case."""
    token = next((element.token for element in elements if isinstance(element, Split)), None)
    if token is None:
        return function(*elements)
    real = combine(function, *(given(element, token, is_real=True) for element in elements))
    padded = combine(function, *(given(element, token, is_real=False) for element in elements))
    return split(token, real, padded)
