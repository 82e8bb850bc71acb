"""Whether a value that is computed from shapes is what the probes show, at every other size too."""

import itertools
import math

import onnx_graphsurgeon as gs

from ..dependence.element import Value
from ..dependence.moves import FIRST_SHAPE_INPUT
from ..dependence.polynomial import Polynomial
from ..dependence.tracer import Tracer
from ..ir.declined import Declined
from ..ir.graph import Graph
from ..ir.traversal import Level, ancestors, is_op

_MAX_ELEMENTS = 16
_SWITCHES = ("Ceil", "Clip", "Div", "Floor", "Max", "Min", "Mod", "Where")
_LONGEST_POSSIBLE = 1 << 20


def small_elements(tracer: Tracer, tensor: gs.Tensor) -> list[Value] | None:
    """Each element of a tensor of a few elements, such as a shape, in order. None for a larger tensor."""
    shape, *others = tracer.graph.shapes(tensor)
    if any(other != shape for other in others) or math.prod(shape) > _MAX_ELEMENTS:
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
    return all(value.polynomial is not None and not any(s.parts for s in value.polynomial.symbols) for value in values)


def is_uniform(graph: Graph, tensor: gs.Tensor) -> bool:
    """Whether the tensor's values, unlike perhaps its shape, are the same at every size and position."""
    if graph.levels.of(tensor) != Level.SHAPE:
        return graph.levels.of(tensor) == Level.CONSTANT
    tracer = Tracer(graph)
    return not tracer.value(tracer.element(tensor, tracer.variables(tracer.shape(tensor)))).sources


def may_change_past(graph: Graph, longest: int) -> bool:
    """Whether some shape may follow another rule beyond the longest probe, as after a cut to 1,000 tokens."""
    for node in graph.nodes(*FIRST_SHAPE_INPUT):
        try:
            if is_op(node, "Slice") and _cuts_past(graph, node, longest):
                return True
            for tensor in node.inputs[FIRST_SHAPE_INPUT[node.op] :]:
                if graph.levels.of(tensor) == Level.SHAPE and _has_a_switch(graph, tensor):
                    return True
        except Declined:  # no rewrite relies on a shape that is unknown
            continue
    return False


def _has_a_switch(graph: Graph, tensor: gs.Tensor) -> bool:
    writers = ancestors([tensor], stop=lambda read: any(is_op(writer, "Shape", "Size") for writer in read.inputs))
    return any(writer.op in _SWITCHES for writer in writers) and not follows_the_sizes(graph, tensor)


def _cuts_past(graph: Graph, node: gs.Node, longest: int) -> bool:
    bounds = [int(bound) for x in node.inputs[1:3] if isinstance(x, gs.Constant) for bound in x.values.ravel()]
    if not any(longest <= abs(bound) < _LONGEST_POSSIBLE for bound in bounds):
        return False
    axes = graph.fixed(node.inputs[3]) if len(node.inputs) > 3 and node.inputs[3].name else None
    shapes = graph.shapes(node.inputs[0])
    return any(len({shape[axis] for shape in shapes}) > 1 for axis in (range(len(shapes[0])) if axes is None else axes))
