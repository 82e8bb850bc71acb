"""Express a probed size as a product of the inputs' dynamic axes, and build nodes that compute it from them."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import onnx_graphsurgeon as gs

from .declined import Declined
from .graph import Graph, ProbedShapes
from .signature import Axis


class Dim(NamedTuple):
    """`factor` times the sizes of `axes`."""

    factor: int
    axes: tuple[Axis, ...] = ()


def _place(graph: Graph, axis: Axis) -> tuple[gs.Tensor, int]:
    """The first input that has this axis, and the axis's index in it."""
    pairs = zip(graph.inputs, graph.signature.inputs)
    return next((tensor, spec.dims.index(axis)) for tensor, spec in pairs if axis in spec.dims)


def axis_sizes(graph: Graph, axis: Axis) -> tuple[int, ...]:
    """The size of an axis at each probe."""
    tensor, index = _place(graph, axis)
    return tuple(shape[index] for shape in graph.shapes(tensor))


def fit(graph: Graph, sizes: Sequence[int]) -> Dim | None:
    """The product of axes that has these sizes at the probes, if there is one."""
    return _fit(tuple(sizes), tuple((axis, axis_sizes(graph, axis)) for axis in graph.signature.axes))


@functools.lru_cache(maxsize=4096)
def _fit(sizes: tuple[int, ...], axes: tuple[tuple[Axis, tuple[int, ...]], ...]) -> Dim | None:
    for count in range(4):
        for chosen in itertools.combinations_with_replacement(axes, count):
            units = [math.prod(values[i] for _, values in chosen) for i in range(len(sizes))]
            factor = sizes[0] // units[0]
            if all(size == factor * unit for size, unit in zip(sizes, units)):
                return Dim(factor, tuple(axis for axis, _ in chosen))
    return None


def dims(graph: Graph, tensor: gs.Tensor) -> list[Dim | None]:
    """Each dimension of a tensor as a product of axes, or None where it is not one."""
    return [fit(graph, sizes) for sizes in zip(*graph.shapes(tensor))]


def size_tensor(graph: Graph, sizes: Sequence[int]) -> gs.Tensor:
    """An int64 [1] tensor that has these values at the probes."""
    dim = fit(graph, sizes)
    if dim is None:
        raise Declined(f"a size ({sizes[0]} at the first probe) is no multiple of the batch and sequence lengths")
    places = [_place(graph, axis) for axis in dim.axes]
    terms = [graph.add("Shape", tensor, start=index, end=index + 1) for tensor, index in places]
    if dim.factor != 1 or not terms:
        terms.append(graph.constant([dim.factor]))
    return functools.reduce(lambda a, b: graph.add("Mul", a, b), terms)


def shape_tensor(graph: Graph, shapes: ProbedShapes) -> gs.Tensor:
    parts = [size_tensor(graph, sizes) for sizes in zip(*shapes)]
    if len(parts) > 1:
        return graph.add("Concat", *parts, axis=0)
    return parts[0] if parts else graph.constant([], "int64")


def reshape(graph: Graph, tensor: gs.Tensor, shapes: ProbedShapes) -> gs.Tensor:
    """Reshape to `shapes`, with a constant target shape where that is possible."""
    if graph.shapes(tensor) == shapes:
        return tensor
    old, new = list(zip(*graph.shapes(tensor))), list(zip(*shapes))
    target = [
        sizes[0] if len(set(sizes)) == 1 else 0 if old[i : i + 1] == [sizes] else -1 for i, sizes in enumerate(new)
    ]
    if target.count(-1) <= 1:
        return graph.add("Reshape", tensor, graph.constant(target, "int64"))
    return graph.add("Reshape", tensor, shape_tensor(graph, shapes))


def expand(graph: Graph, tensor: gs.Tensor, shapes: ProbedShapes) -> gs.Tensor:
    return tensor if graph.shapes(tensor) == shapes else graph.add("Expand", tensor, shape_tensor(graph, shapes))
