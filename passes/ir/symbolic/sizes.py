"""Arithmetic on sizes, and proofs about them.

A size is an int, or a polynomial in the inputs' dynamic axes and in three kinds of derived symbol: `Excess`, `Quotient`
and `Unknown`. The first 32 rows of a batch are `batch - Excess(batch - 32)`. Sizes that compare equal are equal for
every input. Sizes that do not may still be, so only equality may justify a rewrite.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from .polynomial import UNREACHABLE, Polynomial, Symbol, split_off_multiples, symbols_of

Size = int | Polynomial  # a polynomial here is never a constant
Sizes = tuple[Size, ...]  # a tensor's shape
_MAX_DERIVED = 8  # a proof tries cases for each derived symbol


@dataclass(frozen=True)
class Excess:
    """max(value, 0). Every minimum and maximum is written with it."""

    value: Polynomial


@dataclass(frozen=True)
class Quotient:
    """value // divisor"""

    value: Polynomial
    divisor: int


@dataclass(frozen=True)
class Unknown:
    """A number that no rule gives, and that equals only itself."""

    key: Hashable = field(repr=False)
    may_be_negative: bool


class Range(NamedTuple):
    """The sizes that a dynamic axis can have."""

    least: int = 1
    most: int = UNREACHABLE - 1


def plain(size: Size) -> Size:
    """The size as an int, if it is constant."""
    return size.constant if isinstance(size, Polynomial) and size.constant is not None else size


def axis_size(axis: Hashable) -> Polynomial:
    return Polynomial.of(Symbol(axis, None))


def unknown(key: Hashable, depends_on: Iterable[Size], may_be_negative: bool = False) -> Polynomial:
    return _derived(Unknown(key, may_be_negative), *depends_on)


def _derived(name: Excess | Quotient | Unknown, *operands: Size) -> Polynomial:
    return Polynomial.of(Symbol(name, None, parts=symbols_of(map(Polynomial.of, operands))))


def is_derived(symbol: Symbol) -> bool:
    return isinstance(symbol.name, Excess | Quotient | Unknown)


def is_polynomial(size: Size) -> bool:
    """Whether it follows one rule at all sizes, with no threshold and no rounding."""
    return isinstance(size, int) or not any(map(is_derived, size.symbols))


def thresholds(size: Size) -> list[tuple[Symbol, int]]:
    """Each axis and number at which the size starts to follow another rule, as (seq, 5) for `min(seq, 5)`."""
    found = []
    for symbol in Polynomial.of(size).symbols:
        if isinstance(symbol.name, Excess):
            at = -symbol.name.value.terms.get((), 0)
            if (axis := (symbol.name.value + at).symbol) is not None and not is_derived(axis):
                found.append((axis, at))
    return found


def exact_quotient(dividend: Size, divisor: Size) -> Size | None:
    """The quotient, if each term of the dividend is a multiple of the divisor."""
    if dividend == divisor != 0:
        return 1
    quotient, rest = split_off_multiples(Polynomial.of(dividend), Polynomial.of(divisor))
    return plain(quotient) if divisor != 0 and rest == 0 else None


class Prover:
    """Shows that a size is never negative, while each axis stays in its range. False means only "not shown"."""

    def __init__(self, ranges: Mapping[Symbol, Range]) -> None:
        self.ranges = ranges
        self._known: dict[Polynomial, bool] = {}

    def is_never_negative(self, size: Size) -> bool:
        is_to_the_end = isinstance(size, Polynomial) and size.terms.get((), 0) >= Range().most  # as a Slice's end is
        return is_to_the_end or self._holds(size)

    def _holds(self, size: Size) -> bool:
        if isinstance(size := plain(size), int):
            return size >= 0
        if size not in self._known:
            self._known[size] = self._prove(size)
        return self._known[size]

    def _prove(self, size: Polynomial) -> bool:
        """Put a bound in place of one symbol, and prove what is left."""
        derived = sum(map(is_derived, size.symbols))
        if not derived and size.lowest >= 0:
            return True
        if derived > _MAX_DERIVED:
            return False
        own = {symbol for monomial in size.terms for symbol in monomial}
        # A derived symbol goes first, since its bounds are in the axes. One that lowers the size has cases, and what
        # bounds the others best depends on the case.
        symbol = min(own, key=lambda s: (not is_derived(s), self._holds(_linear(size, s)[0]), repr(s.name)))
        factor, rest = _linear(size, symbol)
        rises, falls, name = self._holds(factor), self._holds(-factor), symbol.name

        def holds_at(value: Size) -> bool:
            return self._holds(factor * value + rest)

        if isinstance(name, Excess):
            return (holds_at(0) or holds_at(name.value)) if rises else (holds_at(0) and holds_at(name.value))
        if isinstance(name, Quotient):  # the size is an integer, so it is enough that it is above -1
            if rises and self._holds(name.value) and holds_at(0):
                return True
            multiple = name.value - (name.divisor - 1) if rises else name.value
            return (rises or falls) and self._holds(factor * multiple + (rest + 1) * name.divisor - 1)
        if isinstance(name, Unknown):
            return not name.may_be_negative and holds_at(0) and holds_at(Range().most)
        least, most = self.ranges.get(symbol, Range()) if symbol.size is None else (0, symbol.size - 1)
        return (falls or holds_at(least)) and (rises or holds_at(most))


def _linear(size: Polynomial, symbol: Symbol) -> tuple[Polynomial, Polynomial]:
    """`factor` and `rest` with `size == factor * symbol + rest`."""
    return split_off_multiples(size, Polynomial.of(symbol))


class Arithmetic:
    """The operations that are no polynomials. Each gives a derived symbol only where it cannot prove a simpler form."""

    def __init__(self, is_never_negative: Callable[[Size], bool]) -> None:
        self.is_never_negative = is_never_negative

    def is_positive(self, size: Size) -> bool:
        return self.is_never_negative(size - 1)

    def excess(self, size: Size) -> Size:
        """max(size, 0)"""
        if self.is_never_negative(size):
            return plain(size)
        if self.is_never_negative(-size):
            return 0
        assert isinstance(size, Polynomial)
        if size.terms.get((), 0) > 0:  # so that min(a, b) and min(b, a) are written alike
            return size + _derived(Excess(-size), size)
        return _derived(Excess(size), size)

    def minimum(self, a: Size, b: Size) -> Size:
        return plain(a - self.excess(a - b))

    def maximum(self, a: Size, b: Size) -> Size:
        return plain(b + self.excess(a - b))

    def floor_divide(self, size: Size, divisor: int) -> Size:
        """`divisor` is positive."""
        quotient, rest = split_off_multiples(Polynomial.of(size), Polynomial.of(divisor))
        for carry in (0, 1):
            remainder = rest - carry * divisor
            if self.is_never_negative(remainder) and self.is_positive(divisor - remainder):
                return plain(quotient + carry)
        return _derived(Quotient(Polynomial.of(size), divisor), size)

    def count(self, start: Size, stop: Size, step: int) -> Size:
        """len(range(start, stop, step))"""
        span = self.excess(stop - start if step > 0 else start - stop)
        return self.floor_divide(span + abs(step) - 1, abs(step))
