"""Whether a value that is computed from shapes is what the probes show, at every other size too."""

import itertools
import math

import onnx_graphsurgeon as gs

from ..dependence.element import Value
from ..dependence.tracer import Tracer
from ..ir.graph import Graph
from ..ir.symbolic.polynomial import Polynomial, Symbol
from ..ir.symbolic.sizes import is_polynomial
from ..ir.traversal import Level

_MAX_ELEMENTS = 16


def small_elements(tracer: Tracer, tensor: gs.Tensor) -> list[Value] | None:
    """Each element of a tensor of a few elements, such as a shape, in order. None for a larger tensor."""
    shape = [size for size in tracer.graph.shape(tensor) if isinstance(size, int)]
    if len(shape) < tracer.graph.rank(tensor) or math.prod(shape) > _MAX_ELEMENTS:
        return None
    indices = itertools.product(*([Polynomial.of(at) for at in range(size)] for size in shape))
    return [tracer.value(tracer.element(tensor, index)) for index in indices]


def follows_the_sizes(graph: Graph, tensor: gs.Tensor) -> bool:
    """Whether each element is a polynomial in the sizes and its own index. A few probes identify such a tensor.

    `min(seq, 100)` and `position % 64` are not: at short lengths they pass for `seq` and `position`.
    """
    if graph.levels.of(tensor) != Level.SHAPE:
        return graph.levels.of(tensor) == Level.CONSTANT
    tracer = Tracer(graph)
    values = small_elements(tracer, tensor)
    if values is None:
        values = [tracer.value(tracer.element(tensor, tracer.variables(tracer.shape(tensor))))]
    return all(value.polynomial is not None and all(map(_is_plain, value.polynomial.symbols)) for value in values)


def _is_plain(symbol: Symbol) -> bool:
    """Whether it is an index or an axis, or the tracer's symbol for a size such as `seq + 1`."""
    return not symbol.parts and (not isinstance(symbol.name, Polynomial) or is_polynomial(symbol.name))


def is_uniform(graph: Graph, tensor: gs.Tensor) -> bool:
    """Whether the tensor's values, unlike perhaps its shape, are the same at every size and position."""
    if graph.levels.of(tensor) != Level.SHAPE:
        return graph.levels.of(tensor) == Level.CONSTANT
    tracer = Tracer(graph)
    return not tracer.value(tracer.element(tensor, tracer.variables(tracer.shape(tensor)))).sources
