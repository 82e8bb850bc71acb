"""The values of the small tensors that shapes are computed in, as arrays of sizes."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from ..evaluate import Operation
from ..traversal import LAYOUTS
from .polynomial import Polynomial
from .sizes import Arithmetic, Size, exact_quotient, plain

_MOVES = LAYOUTS | {"Concat", "Expand", "GatherElements", "Tile"}
# Each is true where `sign * (a - b)` is at least `margin`.
_ORDERS = {"Greater": (1, 1), "GreaterOrEqual": (1, 0), "Less": (-1, 1), "LessOrEqual": (-1, 0)}


def is_concrete(value: np.ndarray | None) -> bool:
    """Whether it holds numbers. An array that holds any symbol has the type `object`."""
    return value is not None and value.dtype != object


def node_values(
    arithmetic: Arithmetic, node: gs.Node, operation: Operation, inputs: Sequence[np.ndarray | None], dtype: np.dtype
) -> list[np.ndarray] | None:
    """The node's outputs, of which the first has the type `dtype`. An element that no rule gives is None."""
    given = [value for value in inputs if value is not None]
    if all(map(is_concrete, given)):
        return _run(operation, inputs)
    if node.op in _MOVES:
        return _moved(node, operation, inputs)
    if node.op.startswith("Reduce"):
        total = _reduced(arithmetic, node.op, given[0]) if not node.attrs.get("noop_with_empty_axes") else None
        return None if total is None else [np.array(total, object)]
    if node.op == "Clip":
        least, most = (*inputs[1:], None, None)[:2]
        raised = given[0] if least is None else _each(functools.partial(_element, arithmetic, "Max"), given[0], least)
        return [raised if most is None else _each(functools.partial(_element, arithmetic, "Min"), raised, most)]
    if dtype.kind != "b" and dtype.itemsize < 4:  # it may wrap around, or round
        return None
    op = "IsNonzero" if node.op == "Cast" and dtype.kind == "b" else node.op
    op = "FloorMod" if op == "Mod" and not node.attrs.get("fmod") else op
    op = "FloatDiv" if op == "Div" and dtype.kind == "f" else op
    return [_each(functools.partial(_element, arithmetic, op), *given)] if op in _ELEMENTWISE else None


def _moved(node: gs.Node, operation: Operation, inputs: Sequence[np.ndarray | None]) -> list[np.ndarray] | None:
    """The op is run on the elements' numbers."""
    count = len(inputs) if node.op == "Concat" else 1
    if not all(value is None or is_concrete(value) for value in inputs[count:]):
        return None
    elements: list[Any] = []
    numbers = []
    for value in inputs[:count]:
        assert value is not None
        numbers.append(np.arange(value.size).reshape(value.shape) + len(elements))
        elements += value.ravel().tolist()
    pool = np.array(elements, object)
    results = _run(operation, [*numbers, *inputs[count:]])
    return None if results is None else [pool[taken.ravel()].reshape(taken.shape) for taken in results]


def _run(operation: Operation, inputs: Sequence[np.ndarray | None]) -> list[np.ndarray] | None:
    try:
        return operation.run(inputs)
    except Exception:  # the evaluator raises whatever NumPy does, and it is for the probes to report a faulty node
        return None


def _reduced(arithmetic: Arithmetic, op: str, vector: np.ndarray) -> Size | None:
    sizes = vector.ravel().tolist()
    if vector.ndim != 1 or not all(isinstance(size, int | Polynomial) for size in sizes):
        return None
    if op in ("ReduceMax", "ReduceMin"):
        return functools.reduce(arithmetic.maximum if op == "ReduceMax" else arithmetic.minimum, sizes)
    return plain(math.prod(sizes)) if op == "ReduceProd" else plain(sum(sizes)) if op == "ReduceSum" else None


def _each(function: Callable[..., Size | None], *arrays: np.ndarray) -> np.ndarray:
    spread = np.broadcast_arrays(*arrays)
    results = [function(*elements) for elements in zip(*(array.ravel().tolist() for array in spread))]
    return np.array(results, object).reshape(spread[0].shape)


def _element(arithmetic: Arithmetic, op: str, *operands: Any) -> Size | None:
    sizes = [int(x) if isinstance(x, bool) or (isinstance(x, float) and x.is_integer()) else x for x in operands]
    if not all(isinstance(size, int | Polynomial) for size in sizes):
        return None
    result = _ELEMENTWISE[op](arithmetic, *sizes)
    return None if result is None else plain(result)


def _at_least_zero(arithmetic: Arithmetic, size: Size) -> int | None:
    return 1 if arithmetic.is_never_negative(size) else 0 if arithmetic.is_positive(-size) else None


def _compare(sign: int, margin: int, arithmetic: Arithmetic, a: Size, b: Size) -> int | None:
    return _at_least_zero(arithmetic, (a - b) * sign - margin)


def _is_nonzero(arithmetic: Arithmetic, size: Size) -> int | None:
    return 0 if size == 0 else 1 if arithmetic.is_positive(size) or arithmetic.is_positive(-size) else None


def _equal(arithmetic: Arithmetic, a: Size, b: Size) -> int | None:
    differs = _is_nonzero(arithmetic, a - b)
    return None if differs is None else 1 - differs


def _divide(arithmetic: Arithmetic, a: Size, b: Size) -> Size | None:
    """ONNX rounds toward zero, which is down only for what is not negative."""
    if isinstance(b, int) and b > 0 and arithmetic.is_never_negative(a):
        return arithmetic.floor_divide(a, b)
    return exact_quotient(a, b)


def _remainder(arithmetic: Arithmetic, a: Size, b: Size) -> Size | None:
    quotient = _divide(arithmetic, a, b)
    return None if quotient is None else a - quotient * b


def _floor_remainder(arithmetic: Arithmetic, a: Size, b: Size) -> Size | None:
    """As Python's, with which `-seq % block` is what pads a sequence to whole blocks."""
    return a - arithmetic.floor_divide(a, b) * b if isinstance(b, int) and b > 0 else _remainder(arithmetic, a, b)


def _where(arithmetic: Arithmetic, condition: Size, a: Size, b: Size) -> Size | None:
    return a if condition == 1 or a == b else b if condition == 0 else None


_ELEMENTWISE: dict[str, Callable[..., Size | None]] = {
    **dict.fromkeys(("Cast", "Ceil", "Floor", "Round"), lambda _, a: a),
    **{op: functools.partial(_compare, *order) for op, order in _ORDERS.items()},
    "Abs": lambda arithmetic, a: arithmetic.maximum(a, -a),
    "Add": lambda _, a, b: a + b,
    "And": lambda _, a, b: a * b,
    "Div": _divide,
    "Equal": _equal,
    "FloatDiv": lambda _, a, b: exact_quotient(a, b),
    "FloorMod": _floor_remainder,
    "IsNonzero": _is_nonzero,
    "Max": lambda arithmetic, *sizes: functools.reduce(arithmetic.maximum, sizes),
    "Min": lambda arithmetic, *sizes: functools.reduce(arithmetic.minimum, sizes),
    "Mod": _remainder,
    "Mul": lambda _, a, b: a * b,
    "Neg": lambda _, a: -a,
    "Not": lambda _, a: 1 - a,
    "Or": lambda _, a, b: a + b - a * b,
    "Relu": lambda arithmetic, a: arithmetic.excess(a),
    "Sub": lambda _, a, b: a - b,
    "Where": _where,
}
