"""Show from its ops that a region of the graph is a norm, for every row.

Each op is applied to formulas. One that has no rule here, such as a clamp that some row can reach, has no formula, and
neither has anything after it. So it stays in the graph, however rare such rows are.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from ..analysis.formulas import BY_FEATURE, ELEMENT, MEAN, MEAN_SQUARE, ONE, SQUARED_MEAN, Formula, NoFormula, term
from ..ir.graph import Graph
from ..ir.identity import IdentityMap
from ..ir.symbolic.sizes import exact_quotient
from ..ir.traversal import RESHAPES, ancestors

_LARGEST = float(np.finfo(np.float32).max)
_MOVES = RESHAPES | {"Expand", "Transpose"}  # each keeps every element, at every size
_ARITHMETIC: dict[str, Callable[..., Formula]] = {
    "Abs": lambda x: x if x.lowest() >= 0 else (x * x) ** 0.5,
    "Add": operator.add,
    "Div": lambda a, b: a * b**-1,
    "Mul": operator.mul,
    "Neg": lambda x: x * Formula.constant(-1),
    "Pow": lambda x, exponent: x ** exponent.number(),
    "Reciprocal": lambda x: x**-1,
    "Sqrt": lambda x: x**0.5,
    "Sub": operator.sub,
    "Sum": lambda *terms: functools.reduce(operator.add, terms),
}
# `count` is the number of elements that are reduced to one.
_REDUCTIONS = {
    "GlobalAveragePool": lambda x, count: x.mean(),
    "ReduceL2": lambda x, count: ((x * x).mean() * count) ** 0.5,
    "ReduceMean": lambda x, count: x.mean(),
    "ReduceSum": lambda x, count: x.mean() * count,
    "ReduceSumSquare": lambda x, count: (x * x).mean() * count,
}


class Structure(NamedTuple):
    centred: bool
    epsilon: float


def structure_of(graph: Graph, x: gs.Tensor, y: gs.Tensor) -> Structure | None:
    """None unless `y` is `(a * x + b * mean) / sqrt(variance + epsilon) + c`, or the same for an RMSNorm.

    This does not say which elements form a row, nor what `a`, `b` and `c` are.
    """
    try:
        formula = _formula(graph, x, y)
    except (NoFormula, OverflowError):
        return None
    spreads = {base for product, _ in formula.terms for base, _ in product if isinstance(base, Formula)}
    if len(spreads) != 1 or not (spread := spreads.pop()).has_only(ONE, MEAN_SQUARE, SQUARED_MEAN):
        return None
    scale, of_mean, constant = map(spread.coefficient, (MEAN_SQUARE, SQUARED_MEAN, ONE))
    centred = of_mean != 0
    if scale <= 0 or constant < 0 or (centred and not math.isclose(of_mean, -scale, rel_tol=1e-6)):
        return None
    scaled = [term(*numerator, (spread, -0.5)) for numerator in ((ELEMENT, MEAN) if centred else (ELEMENT,))]
    return Structure(centred, constant / scale) if formula.has_only(ONE, *scaled) else None


def _formula(graph: Graph, x: gs.Tensor, y: gs.Tensor) -> Formula:
    formulas = IdentityMap([(x, Formula.of([(ELEMENT, 1)]))])

    def read(tensor: gs.Tensor) -> Formula:
        if tensor in formulas:
            return formulas[tensor]
        values = graph.probes[0].value(tensor)
        return Formula.constant(float(values.flat[0]) if values.min() == values.max() else BY_FEATURE)

    for node in ancestors([y], stop=lambda tensor: tensor is x or not graph.is_activation(tensor)):
        if node.op in _MOVES:
            result = read(node.inputs[0])
        elif node.op in _REDUCTIONS:
            result = _REDUCTIONS[node.op](read(node.inputs[0]), Formula.constant(_reduced_count(graph, node)))
        else:
            result = _elementwise(node, [read(tensor) if tensor.name else None for tensor in node.inputs])
        formulas[node.outputs[0]] = result
    return formulas[y]


def _reduced_count(graph: Graph, node: gs.Node) -> int:
    count = exact_quotient(*(math.prod(graph.shape(tensor)) for tensor in (node.inputs[0], node.outputs[0])))
    if not isinstance(count, int):
        raise NoFormula
    return count


def _elementwise(node: gs.Node, inputs: list[Formula | None]) -> Formula:
    """An omitted input is None."""
    given = [formula for formula in inputs if formula is not None]
    if node.op in _ARITHMETIC:
        return _ARITHMETIC[node.op](*given)
    if node.op == "BatchNormalization" and not node.attrs.get("training_mode"):
        x, scale, shift, mean, variance = given
        return (x - mean) * (variance + Formula.constant(node.attrs.get("epsilon", 1e-5))) ** -0.5 * scale + shift
    if node.op == "Relu":
        return _never_clamped(given[0], floor=0)
    if node.op == "Max" and len(given) == 2:
        x, floor = sorted(given, key=lambda formula: formula.has_only(ONE))
        return _never_clamped(x, floor.number())
    if node.op == "Clip":
        low, high = [*inputs, None, None][1:3]
        if high is None or high.number() >= _LARGEST:
            return _never_clamped(given[0], -_LARGEST if low is None else low.number())
    raise NoFormula


def _never_clamped(x: Formula, floor: float) -> Formula:
    """`x`, if no row takes it below the floor. A floor of 0 under a variance only guards against rounding."""
    if floor > max(x.lowest(), -_LARGEST):
        raise NoFormula
    return x
