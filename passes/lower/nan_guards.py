"""Where(IsNaN(P), 0, P) @ V  ->  the same guard on P @ V, where P is the softmax of attention that was left unfused.

PyTorch's SDPA exports have this guard, for a query that sees no key. With it between the softmax and the product,
TensorRT-RTX 1.7 fails to build a half-precision engine. A softmax's row is NaN as a whole or not at all, and so is then
that row of the product.
"""

import onnx_graphsurgeon as gs

from ..ir.graph import Graph
from ..ir.traversal import producer


def delay_nan_guards(graph: Graph) -> None:
    graph.rewrite(graph.nodes("MatMul"), _delay)


def _delay(graph: Graph, product: gs.Node) -> None:
    guarded, v = product.inputs
    cast = producer(guarded, "Cast")
    weights = _unguarded(graph, cast.inputs[0] if cast else guarded)
    if weights is None or graph.rank(v) < 2:
        return
    context = graph.add("MatMul", graph.clone(cast, [weights])[0] if cast else weights, v)
    # What a row of zero weights gives. A plain 0 would also hide a NaN that came from V.
    zeros = graph.add("ReduceSum", graph.add("Mul", v, graph.constant(0, graph.dtype(v))), [-2])
    graph.replace(product.outputs[0], graph.add("Where", graph.add("IsNaN", context), zeros, context))


def _unguarded(graph: Graph, tensor: gs.Tensor) -> gs.Tensor | None:
    """P, if the tensor is Where(IsNaN(P), 0, P) and P is a softmax along the last axis."""
    if (where := producer(tensor, "Where")) is None:
        return None
    condition, fill, weights = where.inputs
    test, softmax = producer(condition, "IsNaN"), producer(weights, "Softmax")
    if test is None or softmax is None or test.inputs[0] is not weights or graph.scalar(fill) != 0:
        return None
    rank = graph.rank(weights)
    is_by_row = rank >= 2 and softmax.attrs.get("axis", -1) in (-1, rank - 1)
    return weights if is_by_row and graph.rank(tensor) == rank else None
