"""Integer polynomials in the inputs' sizes and in index variables, such as the flat index `row * seq + position`."""

import functools
import math
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

Sources = frozenset[Hashable]  # what a value depends on: see `element.Source`
UNREACHABLE = 10**9  # exporters write "to the end" as this or more, and no size comes near it


@dataclass(frozen=True)
class Symbol:
    """An index from 0 to `size - 1`. With no `size`, it is itself a dynamic size, and is at least 1."""

    name: Hashable
    size: "Polynomial | None"
    sources: Sources = field(default=frozenset(), compare=False)
    parts: frozenset["Symbol"] = field(default=frozenset(), compare=False)  # the symbols that it is computed from
    is_real: bool = field(default=False, compare=False)  # whether it is the position of a real token
    table: np.ndarray | None = field(default=None, compare=False)  # its value at each head and distance, if known


_Monomial = tuple[Symbol, ...]


class Polynomial:
    def __init__(self, terms: Mapping[_Monomial, int]) -> None:
        self.terms = {monomial: factor for monomial, factor in terms.items() if factor}
        self._hash = hash(frozenset(self.terms.items()))

    @staticmethod
    def of(value: "Polynomial | Symbol | int") -> "Polynomial":
        if isinstance(value, Polynomial):
            return value
        return Polynomial({(value,): 1} if isinstance(value, Symbol) else {(): value})

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        """It is the same in every run, unlike the order of `terms`, so nodes and proofs are ordered by it."""
        terms = ([str(factor), *sorted(repr(s.name) for s in monomial)] for monomial, factor in self.terms.items())
        return " + ".join(sorted(map(" * ".join, terms))) or "0"

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Polynomial):
            return self.terms == other.terms
        return isinstance(other, int) and self.constant == other

    def __add__(self, other: "Polynomial | int") -> "Polynomial":
        terms = dict(self.terms)
        for monomial, factor in Polynomial.of(other).terms.items():
            terms[monomial] = terms.get(monomial, 0) + factor
        return Polynomial(terms)

    def __radd__(self, other: int) -> "Polynomial":
        return self + other

    def __rsub__(self, other: int) -> "Polynomial":
        return -self + other

    def __rmul__(self, other: int) -> "Polynomial":
        return self * other

    def __neg__(self) -> "Polynomial":
        return Polynomial({monomial: -factor for monomial, factor in self.terms.items()})

    def __sub__(self, other: "Polynomial | int") -> "Polynomial":
        return self + -other

    def __mul__(self, other: "Polynomial | int") -> "Polynomial":
        terms: dict[_Monomial, int] = {}
        for right, b in Polynomial.of(other).terms.items():
            for left, a in self.terms.items():
                monomial = tuple(sorted(left + right, key=hash)) if left and right else left or right
                terms[monomial] = terms.get(monomial, 0) + a * b
        return Polynomial(terms)

    @property
    def constant(self) -> int | None:
        """Its value, if it has no symbol."""
        return None if any(self.terms) else self.terms.get((), 0)

    @property
    def symbol(self) -> Symbol | None:
        """The symbol, if it is one symbol and nothing else."""
        if len(self.terms) != 1:
            return None
        ((monomial, factor),) = self.terms.items()
        return monomial[0] if len(monomial) == factor == 1 else None

    @functools.cached_property
    def symbols(self) -> frozenset[Symbol]:
        """Its symbols, and those that they are computed from."""
        own = frozenset(symbol for monomial in self.terms for symbol in monomial)
        return own.union(*(symbol.parts for symbol in own))

    @functools.cached_property
    def sources(self) -> Sources:
        return frozenset().union(*(symbol.sources for monomial in self.terms for symbol in monomial))

    @functools.cached_property
    def lowest(self) -> float:
        """A lower bound that holds for all sizes and indices."""
        bound = ZERO
        for monomial, factor in self.terms.items():
            if factor > 0 and any(symbol.size is not None for symbol in monomial):
                continue  # an index can be 0
            term = Polynomial.of(factor)
            for symbol in monomial:
                term *= Polynomial.of(symbol) if symbol.size is None else symbol.size - 1
            bound += term
        # Only sizes are left. Write each as 1 + x with x >= 0: the bound is then the constant term, or there is none.
        shifted = ZERO
        for monomial, factor in bound.terms.items():
            shifted += math.prod((Polynomial.of(symbol) + 1 for symbol in monomial), start=Polynomial.of(factor))
        if any(factor < 0 for monomial, factor in shifted.terms.items() if monomial):
            return -math.inf
        return shifted.terms.get((), 0)

    @property
    def highest(self) -> float:
        return -(-self).lowest

    @property
    def is_never_negative(self) -> bool:
        return self.lowest >= 0 or (self.lowest == -math.inf and self.terms.get((), 0) >= UNREACHABLE - 1)

    def is_within(self, size: "Polynomial") -> bool:
        """Whether it is always from 0 to `size - 1`."""
        return self.lowest >= 0 and (size - 1 - self).lowest >= 0


ZERO = Polynomial({})
Index = tuple[Polynomial, ...]  # of one element of a tensor


def symbols_of(index: Iterable[Polynomial]) -> frozenset[Symbol]:
    return frozenset().union(*(coordinate.symbols for coordinate in index))


def sources_of(index: Iterable[Polynomial]) -> Sources:
    return frozenset().union(*(coordinate.sources for coordinate in index))


def some_index(name: Hashable, size: Polynomial, *like: Polynomial) -> Polynomial:
    """An index below `size` that is some function of `like`."""
    if size == 1:
        return ZERO
    return Polynomial.of(Symbol((name, like), size, sources_of(like), symbols_of(like)))


def divide(dividend: Polynomial, divisor: Polynomial) -> tuple[Polynomial, Polynomial] | None:
    """The quotient and the remainder, if both are polynomials."""
    quotient, rest = split_off_multiples(dividend, divisor)
    return (quotient, rest) if rest.is_within(divisor) else None


def flatten(index: Index, shape: Index) -> Polynomial:
    flat = ZERO
    for coordinate, size in zip(index, shape):
        flat = flat * size + coordinate
    return flat


def unflatten(flat: Polynomial, shape: Index) -> Index:
    """The inverse of `flatten`. A coordinate that is no polynomial becomes a new symbol."""
    index: list[Polynomial] = []
    for size in reversed(shape[1:]):
        quotient, rest = split_off_multiples(flat, size)
        if rest.highest < 0:  # the last column, `row * seq + seq - 1`, has just split as `(row + 1) * seq - 1`
            quotient, rest = quotient - 1, rest + size
        if not rest.is_within(size):
            if rest.lowest < 0 or math.isinf(rest.highest) or size.constant is None:
                leading = math.prod(shape[: len(shape) - 1 - len(index)], start=Polynomial.of(1))
                quotient, rest = some_index("quotient", leading, flat, size), flat
            else:
                quotient += some_index("quotient", Polynomial.of(int(rest.highest) // size.constant + 1), rest, size)
            rest = some_index("remainder", size, rest, size)
        index.append(rest)
        flat = quotient
    return (flat, *reversed(index)) if shape else ()


def split_off_multiples(dividend: Polynomial, divisor: Polynomial) -> tuple[Polynomial, Polynomial]:
    """`quotient` and `rest` with `dividend == quotient * divisor + rest`, where `rest` has the other terms."""
    if len(divisor.terms) != 1:
        return ZERO, dividend
    ((symbols, step),) = divisor.terms.items()
    quotient: dict[_Monomial, int] = {}
    rest: dict[_Monomial, int] = {}
    for monomial, factor in dividend.terms.items():
        if not monomial and not symbols:
            quotient[()], rest[()] = divmod(factor, step)
        elif factor % step == 0 and Counter(symbols) <= Counter(monomial):
            quotient[tuple((Counter(monomial) - Counter(symbols)).elements())] = factor // step
        else:
            rest[monomial] = factor
    return Polynomial(quotient), Polynomial(rest)
