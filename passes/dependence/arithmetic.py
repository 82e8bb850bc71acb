"""Rules for element-wise ops. A result is kept exact where it can be, and is otherwise given bounds."""

import math
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from ..ir.symbolic.polynomial import Index, Polynomial, Symbol, divide, some_index
from ..ir.traversal import ELEMENTWISE, Level
from .context import Context, spread
from .element import (
    Element,
    Source,
    Token,
    Trace,
    Value,
    bounded,
    combine,
    either,
    from_polynomial,
    from_table,
    number,
    sources_in,
)

# fmt: off
OPS = ELEMENTWISE | {
    "Acos", "Asin", "Atan", "BitShift", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor", "Celu", "Cosh", "Mean",
    "Mod", "Sinh", "Tan", "ThresholdedRelu",
}
# fmt: on
FIRST_PADDING = "first padding"  # names the index of a row's first pad id, which is 0 if it has none
_Bounds = tuple[float, float]
_UNBOUNDED = -math.inf, math.inf
# Each is true where `sign * (a - b)` is above 0 or, if it is not strict, equal to 0.
_ORDERS = {"Greater": (1, True), "GreaterOrEqual": (1, False), "Less": (-1, True), "LessOrEqual": (-1, False)}
_KEEP_FILLS = ("Add", "Cast", "Clip", "Div", "Identity", "Max", "Min", "Mul", "Neg", "Sub", "Sum")
_RISING: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "Ceil": np.ceil,
    "Exp": np.exp,
    "Floor": np.floor,
    "Log": lambda x: np.log(x.clip(min=0)),
    "Relu": lambda x: x.clip(min=0),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Softplus": lambda x: np.logaddexp(0, x),
    "Sqrt": lambda x: np.sqrt(x.clip(min=0)),
    "Tanh": np.tanh,
}


def elementwise(context: Context, node: gs.Node, output: gs.Tensor, index: Index) -> Trace[Element]:
    operands = []
    for place, tensor in enumerate(node.inputs):
        if tensor.name:
            operands.append((yield tensor, spread(index, context.shape(tensor), context.shape(output))))
        else:  # a bound that a Clip leaves out
            operands.append(number(-math.inf if place == 1 else math.inf))
    if context.graph.is_activation(output):
        return combine(lambda *values: _apply(context, node, values), *operands)
    return combine(lambda *values: _apply_once(context, node, values), *operands)


def _apply_once(context: Context, node: gs.Node, values: Sequence[Value]) -> Element:
    """The same op on the same glue gives the same object, so `key // 512` is `query // 512` where the two are one."""
    graph = context.graph
    types = (graph.dtype(tensor) for tensor in node.inputs if tensor.name)
    key = graph.operations.of(node), *types, *(_identity(value) for value in values)
    if key not in context.results:
        context.results[key] = _apply(context, node, values)
    return context.results[key]


def _identity(value: Value) -> Hashable:
    """What is equal for two values that are surely the same. A `Value` itself compares by identity."""
    return value.low if value.is_constant else value if value.polynomial is None else value.polynomial


def at_least_zero(context: Context, difference: Polynomial) -> Element:
    """The truth of `difference >= 0`."""
    opposite = -difference - 1
    if difference.is_never_negative or opposite.is_never_negative:
        return number(difference.is_never_negative)
    for symbol in difference.symbols if context.is_left_aligned else ():
        if (row := context.row_of_last_token(symbol)) is not None:
            for margin, if_real in ((difference, True), (opposite, False)):
                position = Polynomial.of(symbol) - margin  # so the question is `position <= last token`
                if position.symbol is not None:
                    return context.at_token(Token(row, position), number(if_real), number(not if_real))
    if context.grid and (table := context.grid.tabulate(difference)) is not None:
        return from_table(table >= 0)
    if context.grid and context.grid.beyond:
        far = context.grid.narrowed(from_polynomial(difference))
        return bounded(far.low >= 0, far.high >= 0, difference.sources)
    return Value(0, 1, difference.sources)


def is_zero(context: Context, difference: Polynomial) -> Value:
    """The truth of `difference == 0`."""
    if difference == 0 or (difference - 1).is_never_negative or (-difference - 1).is_never_negative:
        return number(difference == 0)
    if context.grid and (table := context.grid.tabulate(difference)) is not None:
        return from_table(table == 0)
    if context.grid and context.grid.beyond:
        far = context.grid.narrowed(from_polynomial(difference))
        return bounded(0, far.low <= 0 <= far.high, difference.sources)
    return Value(0, 1, difference.sources)


def select(context: Context, condition: Value, a: Value, b: Value) -> Value:
    """`a` if the condition holds, else `b`."""
    if condition.is_constant or a.equals(b):
        return a if condition.low else b
    if context.grid and (tables := _tables(context, [condition, a, b])):
        return from_table(np.where(*tables))
    return either([a, b], condition.sources)


def product_bounds(a: Value, b: Value) -> _Bounds:
    """Zero times anything is zero: what a mask multiplies is taken to be finite."""
    corners = [x * y if x and y else 0 for x in (a.low, a.high) for y in (b.low, b.high)]
    return min(corners), max(corners)


def _apply(context: Context, node: gs.Node, values: Sequence[Value]) -> Element:
    if node.op == "Where":
        return select(context, *values)
    if all(value.is_constant for value in values):
        result = _run(context, node, [np.array(value.low) for value in values])
        return Value() if result is None else number(result.item())
    polynomials = [polynomial for value in values if (polynomial := value.polynomial) is not None]
    if len(polynomials) == len(values) and (exact := _on_polynomials(context, node, polynomials)) is not None:
        return exact
    if node.op == "Cast" and _keeps_integers(context, node) and values[0].excluded is not None:
        return values[0]
    if len(values) == 2 and values[0] is values[1] and (same := _with_itself(context, node)) is not None:
        return number(same)
    if context.grid:
        values = [context.grid.narrowed(value) for value in values]
    low, high = _bounds(context, node, values)
    if math.isnan(low) or math.isnan(high):
        low, high = _UNBOUNDED
    if low != high and (tables := _tables(context, values)) and (result := _run(context, node, tables)) is not None:
        return from_table(result)
    return bounded(low, high, sources_in(values), math.inf if _keeps_a_fill(context, node, values) else 0)


def _with_itself(context: Context, node: gs.Node) -> bool | None:
    """The result of comparing a number with itself, as a mask by segments does where the key is the query."""
    graph, x = context.graph, node.inputs[0]
    if graph.dtype(x).kind not in "iub" and graph.levels.of(x) > Level.SHAPE:  # it may be NaN
        return None
    return not _ORDERS[node.op][1] if node.op in _ORDERS else {"Equal": True, "Sub": False}.get(node.op)


def _keeps_a_fill(context: Context, node: gs.Node, values: Sequence[Value]) -> bool:
    """A large constant is a fill where it scales glue. Elsewhere it is a scale, an offset or a clamp's bound."""
    if node.op not in _KEEP_FILLS or context.graph.dtype(node.outputs[0]).kind != "f":
        return False
    scales_glue = node.op == "Mul" and not context.graph.is_activation(node.outputs[0])
    return any(value.largest_fill and (scales_glue or not value.is_constant) for value in values)


def _tables(context: Context, values: Sequence[Value]) -> list[np.ndarray] | None:
    grid = context.grid
    tables = [table for value in values if grid and (table := grid.table(value)) is not None]
    return tables if len(tables) == len(values) else None


def _run(context: Context, node: gs.Node, arrays: Sequence[np.ndarray]) -> np.ndarray | None:
    graph = context.graph
    with np.errstate(all="ignore"):
        typed = [x.astype(graph.dtype(tensor)) if tensor.name else None for tensor, x in zip(node.inputs, arrays)]
    try:
        (result,) = graph.operations.of(node).run(typed)
    except (ArithmeticError, RuntimeError, TypeError, ValueError):  # such as an integer to a negative power
        return None
    return result if result.dtype.kind in "iubf" else result.astype(np.float32)


def _keeps_integers(context: Context, cast: gs.Node) -> bool:
    before, after = (context.graph.dtype(tensor) for tensor in (cast.inputs[0], cast.outputs[0]))
    return after.itemsize >= 4 and (before.kind in "iub" or after.kind == "f")


def _on_polynomials(context: Context, node: gs.Node, operands: list[Polynomial]) -> Element | None:
    op, a, b = node.op, operands[0], operands[-1]
    dtype = context.graph.dtype(node.outputs[0])
    if op in _ORDERS:
        sign, is_strict = _ORDERS[op]
        return at_least_zero(context, (a - b) * sign - int(is_strict))
    if op == "Equal":
        return is_zero(context, a - b)
    if dtype.itemsize < 4:  # it may wrap around, or round
        return None
    result = None
    if op in ("Cast", "Identity", "Floor", "Ceil") or (op in ("Abs", "Relu") and a.is_never_negative):
        result = a
    elif op in ("Add", "Sub", "Mul", "Neg"):
        result = a + b if op == "Add" else a - b if op == "Sub" else a * b if op == "Mul" else -a
    elif op in ("Min", "Max") and len(operands) == 2 and ((a - b).is_never_negative or (b - a).is_never_negative):
        result = a if (a - b).is_never_negative == (op == "Max") else b
    elif op in ("Div", "Mod") and a.is_never_negative and b.lowest > 0 and (parts := divide(a, b)):
        quotient, remainder = parts
        result = remainder if op == "Mod" else quotient if dtype.kind in "iu" or remainder == 0 else None
    elif op == "Mod" and not node.attrs.get("fmod") and b.constant is None and b.lowest > 0:
        result = _wrapped(a, b)
    return None if result is None else from_polynomial(result)


def _wrapped(dividend: Polynomial, size: Polynomial) -> Polynomial:
    """`dividend % size`, as a new index. Some poolers find the last token as `(first padding - 1) % seq`."""
    found = (dividend + 1).symbol
    if found and isinstance(found.name, tuple) and found.name[0] == FIRST_PADDING and size == found.size:
        sources = found.sources - {Source.LENGTH} | {Source.LEADING_TOKEN}
        return Polynomial.of(Symbol(object(), size, sources, found.parts, is_real=True))
    return some_index("remainder", size, dividend, size)


def _bounds(context: Context, node: gs.Node, values: Sequence[Value]) -> _Bounds:
    op, a, b = node.op, values[0], values[-1]
    lows, highs = [value.low for value in values], [value.high for value in values]
    if op in _ORDERS:
        sign, is_strict = _ORDERS[op]
        a, b = (a, b) if sign > 0 else (b, a)
        return (a.low > b.high, a.high > b.low) if is_strict else (a.low >= b.high, a.high >= b.low)
    if op == "Equal":
        return 0, not (_cannot_be(a, b) or _cannot_be(b, a))
    if op == "Cast":
        return _cast_bounds(context.graph.dtype(node.outputs[0]), a)
    if op == "Not":
        return 1 - a.high, 1 - a.low
    if op in ("And", "Min", "Or", "Max"):
        return (min(lows), min(highs)) if op in ("And", "Min") else (max(lows), max(highs))
    dtype = context.graph.dtype(node.outputs[0])
    if dtype.kind == "b":
        return 0, 1
    if dtype.kind == "u" or (dtype.kind == "i" and dtype.itemsize < 4):  # it may wrap around
        return (0, 0) if op == "Mul" and (a.is_zero or b.is_zero) else _UNBOUNDED
    return _arithmetic_bounds(context, node, values)


def _arithmetic_bounds(context: Context, node: gs.Node, values: Sequence[Value]) -> _Bounds:
    op, a, b = node.op, values[0], values[-1]
    if op in ("Add", "Sub", "Sum"):
        terms = [a, Value(-b.high, -b.low, b.sources)] if op == "Sub" else values
        return sum(term.low for term in terms), _highest_sum(context, node, terms)
    if op == "Mul":
        return product_bounds(a, b)
    if op == "Div" and (a.is_zero or (context.graph.dtype(node.outputs[0]).kind == "f" and b.low > 0)):
        return (0, 0) if a.is_zero else product_bounds(a, Value(1 / b.high, 1 / b.low))
    if op == "Div" and a.low >= 0 and b.is_constant and b.low > 0:  # of integers
        return a.low // b.low, a.high if math.isinf(a.high) else a.high // b.low
    if op == "Mod" and b.low > 0 and (a.low >= 0 or not node.attrs.get("fmod")):
        return 0, b.high
    if op == "Clip":
        least = values[1] if len(values) > 1 else number(-math.inf)
        most = values[2] if len(values) > 2 else number(math.inf)
        return min(max(a.low, least.low), most.low), min(max(a.high, least.high), most.high)
    if op in _RISING:
        with np.errstate(all="ignore"):
            low, high = _RISING[op](np.array([a.low, a.high], np.float64)).tolist()
        return low, high
    known = {
        "Identity": (a.low, a.high),
        "Neg": (-a.high, -a.low),
        "Abs": (max(0, a.low, -a.high), max(a.high, -a.low)),
    }
    return (-1, 1) if op in ("Sin", "Cos") else known.get(op, _UNBOUNDED)


def _highest_sum(context: Context, node: gs.Node, terms: Sequence[Value]) -> float:
    """A mask's fill outweighs a score or a bias by position, as the source itself assumes. It need not outweigh what
    is computed from another input of integers, which may be there to lift the mask.
    """
    is_filled = any(term.is_hidden for term in terms)

    def is_outweighed(tensor: gs.Tensor, term: Value) -> bool:
        is_moderate = context.graph.is_activation(tensor) or not term.sources & context.integer_inputs
        return is_filled and is_moderate and math.isinf(term.high) and not term.is_hidden

    return sum(term.high for tensor, term in zip(node.inputs, terms) if not is_outweighed(tensor, term))


def _cannot_be(a: Value, b: Value) -> bool:
    return a.low > b.high or (b.is_constant and a.excluded == b.low)


def _cast_bounds(dtype: np.dtype, value: Value) -> _Bounds:
    if dtype.kind == "b":
        return value.low > 0 or value.high < 0 or value.excluded == 0, 1
    if dtype.kind not in "iu":
        return value.low, value.high
    limits = np.iinfo(dtype)
    if dtype.itemsize < 4 and not limits.min <= value.low <= value.high <= limits.max:
        return limits.min, limits.max
    low, high = np.trunc([float(value.low), float(value.high)]).tolist()
    return low, high
