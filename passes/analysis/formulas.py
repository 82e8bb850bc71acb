"""Algebra on one element of a row: formulas in that element, the row's mean, and the mean of its squares.

    (x - mean(x)) / sqrt(mean((x - mean(x))^2) + 1e-5)

is two terms, `ELEMENT * s^-0.5` and `-MEAN * s^-0.5`, where `s` is the formula `MEAN_SQUARE - MEAN^2 + 1e-5`.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

_MAX_TERMS = 32
_MAX_POWER = 4

# A product of powers. A base is a symbol's name, or a formula under a root or a division.
Term = frozenset[tuple["str | Formula", float]]


def term(*powers: tuple["str | Formula", float]) -> Term:
    return frozenset((base, exponent) for base, exponent in powers if exponent)


ONE = term()
ELEMENT = term(("element", 1))
MEAN = term(("mean", 1))
MEAN_SQUARE = term(("mean square", 1))
SQUARED_MEAN = term(("mean", 2))
BY_FEATURE = math.nan  # a coefficient that differs from one element to the next, such as a norm's gamma


class NoFormula(Exception):
    """The value cannot be written as a formula."""


@dataclass(frozen=True)
class Formula:
    """A sum of terms, each with its coefficient."""

    terms: frozenset[tuple[Term, float]]

    @staticmethod
    def of(terms: Iterable[tuple[Term, float]]) -> "Formula":
        totals: dict[Term, float] = defaultdict(float)
        for product, coefficient in terms:
            totals[product] += coefficient
        if len(totals) > _MAX_TERMS:
            raise NoFormula
        return Formula(frozenset(item for item in totals.items() if item[1] != 0))

    @staticmethod
    def constant(value: float) -> "Formula":
        return Formula.of([(ONE, value)])

    def coefficient(self, product: Term) -> float:
        return dict(self.terms).get(product, 0.0)

    def has_only(self, *products: Term) -> bool:
        return all(product in products for product, _ in self.terms)

    def number(self) -> float:
        """The value of a formula that is one number for every element."""
        if not self.has_only(ONE) or math.isnan(self.coefficient(ONE)):
            raise NoFormula
        return self.coefficient(ONE)

    def __add__(self, other: "Formula") -> "Formula":
        return Formula.of([*self.terms, *other.terms])

    def __sub__(self, other: "Formula") -> "Formula":
        return self + other * Formula.constant(-1)

    def __mul__(self, other: "Formula") -> "Formula":
        products = (_product([*a, *b], c * d) for a, c in self.terms for b, d in other.terms)
        return Formula.of(item for product in products for item in product.terms)

    def __pow__(self, exponent: float) -> "Formula":
        is_whole = float(exponent).is_integer()
        if not self.terms or not 0 < abs(exponent) <= _MAX_POWER:
            raise NoFormula
        if is_whole and exponent > 0:
            return self if exponent == 1 else self * self ** (exponent - 1)
        if len(self.terms) == 1:
            ((product, coefficient),) = self.terms
            # A root may be taken factor by factor only if none is negative: sqrt(x^2) is not x.
            is_positive = coefficient > 0 and all(isinstance(b, Formula) and b.lowest() >= 0 for b, _ in product)
            if is_whole or is_positive:
                return _product([(base, own * exponent) for base, own in product], coefficient**exponent)
        if any(math.isnan(coefficient) for _, coefficient in self.terms):
            raise NoFormula
        return Formula.of([(term((self, exponent)), 1)])

    def mean(self) -> "Formula":
        """The mean over the row."""
        means: list[tuple[Term, float]] = []
        for product, coefficient in self.terms:
            degree = dict(product).get("element", 0)
            rest = [(base, exponent) for base, exponent in product if base != "element"]
            if math.isnan(coefficient) or degree not in (0, 1, 2) or any(_varies(base) for base, _ in rest):
                raise NoFormula
            means += _product([*rest, *(ONE, MEAN, MEAN_SQUARE)[int(degree)]], coefficient).terms
        return Formula.of(means)

    def lowest(self) -> float:
        """A bound below the formula's value, for every row."""
        if self.has_only(ONE, MEAN_SQUARE, SQUARED_MEAN):  # the squared mean is at most the mean square
            of_squares, of_mean, constant = map(self.coefficient, (MEAN_SQUARE, SQUARED_MEAN, ONE))
            if of_squares >= 0 and of_squares * (1 + 1e-12) + of_mean >= 0 and not math.isnan(constant):
                return constant
        elif len(self.terms) == 1:
            ((product, coefficient),) = self.terms
            for base, exponent in product if len(product) == 1 and coefficient > 0 else ():
                if isinstance(base, Formula) and exponent > 0 and base.lowest() >= 0:
                    return coefficient * base.lowest() ** exponent
        return -math.inf


def _product(powers: Iterable[tuple[str | Formula, float]], coefficient: float) -> Formula:
    """A formula whose roots multiply to a whole power is multiplied out."""
    exponents: dict[str | Formula, float] = defaultdict(float)
    for base, exponent in powers:
        exponents[base] += exponent
    whole = {b: e for b, e in exponents.items() if isinstance(b, Formula) and e > 0 and e.is_integer()}
    result = Formula.of([(term(*(item for item in exponents.items() if item[0] not in whole)), coefficient)])
    for formula, exponent in whole.items():
        result *= formula**exponent
    return result


def _varies(base: str | Formula) -> bool:
    """Whether it differs between the elements of a row."""
    if isinstance(base, str):
        return base == "element"
    return any(_varies(inner) for product, _ in base.terms for inner, _ in product)
