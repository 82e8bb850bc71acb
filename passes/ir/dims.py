"""See a size as a product of the inputs' dynamic axes, and build the nodes that compute a size from them."""

import functools
from typing import NamedTuple

import onnx_graphsurgeon as gs

from .declined import Declined
from .graph import Graph
from .signature import Axis
from .symbolic.polynomial import Polynomial, Symbol
from .symbolic.sizes import Excess, Quotient, Size, Sizes, is_polynomial


class Dim(NamedTuple):
    """`factor` times the sizes of `axes`."""

    factor: int
    axes: tuple[Axis, ...] = ()


def as_product(size: Size) -> Dim | None:
    if isinstance(size, int):
        return Dim(size)
    (monomial, factor), *others = size.terms.items()
    axes = [symbol.name for symbol in monomial if isinstance(symbol.name, Axis)]
    return Dim(factor, tuple(sorted(axes))) if not others and len(axes) == len(monomial) else None


def dims(graph: Graph, tensor: gs.Tensor) -> list[Dim | None]:
    """Each dimension of a tensor as a product of axes, or None where it is not one."""
    return [as_product(size) for size in graph.shape(tensor)]


def size_tensor(graph: Graph, size: Size) -> gs.Tensor:
    """An int64 [1] tensor that holds the size, computed from the inputs' shapes."""
    terms = []
    for monomial, factor in sorted(Polynomial.of(size).terms.items(), key=lambda term: repr(Polynomial(dict([term])))):
        factors = [_symbol_tensor(graph, symbol) for symbol in sorted(monomial, key=lambda symbol: repr(symbol.name))]
        if factor != 1 or not factors:
            factors.append(graph.constant([factor]))
        terms.append(functools.reduce(functools.partial(graph.add, "Mul"), factors))
    return functools.reduce(functools.partial(graph.add, "Add"), terms) if terms else graph.constant([0])


def _symbol_tensor(graph: Graph, symbol: Symbol) -> gs.Tensor:
    name = symbol.name
    if isinstance(name, Axis):
        pairs = zip(graph.inputs, graph.signature.inputs)
        tensor, index = next((tensor, spec.dims.index(name)) for tensor, spec in pairs if name in spec.dims)
        return graph.add("Shape", tensor, start=index, end=index + 1)
    if isinstance(name, Excess):
        return graph.add("Max", size_tensor(graph, name.value), [0])
    if isinstance(name, Quotient):
        value = size_tensor(graph, name.value)
        if not graph.is_never_negative(name.value):  # Div rounds toward zero
            value = graph.add("Sub", value, graph.add("Mod", value, [name.divisor]))
        return graph.add("Div", value, [name.divisor])
    raise Declined("one of its sizes cannot be computed from the batch and sequence lengths")


def shape_tensor(graph: Graph, shape: Sizes) -> gs.Tensor:
    parts = [size_tensor(graph, size) for size in shape]
    if len(parts) > 1:
        return graph.add("Concat", *parts, axis=0)
    return parts[0] if parts else graph.constant([], "int64")


def reshape(graph: Graph, tensor: gs.Tensor, shape: Sizes) -> gs.Tensor:
    """Reshape to `shape`, with a constant target shape where that is possible."""
    old = graph.shape(tensor)
    if old == shape:
        return tensor
    target = [
        size if isinstance(size, int) else 0 if old[axis : axis + 1] == (size,) else -1
        for axis, size in enumerate(shape)
    ]
    may_be_zero = [size != 0 and not graph.inference.arithmetic.is_positive(size) for size in shape]
    copies_a_zero = any(entry == 0 and is_empty for entry, is_empty in zip(target, may_be_zero))
    if target.count(-1) <= (0 if copies_a_zero else 1):  # a -1 beside an empty axis could be any size
        return graph.add("Reshape", tensor, graph.constant(target, "int64"))
    return graph.add("Reshape", tensor, shape_tensor(graph, shape), **{"allowzero": 1} if any(may_be_zero) else {})


def expand(graph: Graph, tensor: gs.Tensor, shape: Sizes) -> gs.Tensor:
    """Expand to `shape`. A size that the tensor has already need not be one that the inputs' shapes give."""
    own = graph.shape(tensor)
    if own == shape:
        return tensor
    own = (1,) * (len(shape) - len(own)) + own
    target = tuple(1 if size == old and not is_polynomial(size) else size for size, old in zip(shape, own))
    return graph.add("Expand", tensor, shape_tensor(graph, target))
