"""Keep a sum over a sequence finite in fp16, where it is a product with 0 and 1, as a packed mean pooler's is.

Such a sum grows with the length, so no measured range bounds it: values near 7 overflow at 10,000 tokens. A product in
fp32 is no way out, since TensorRT-RTX has none for sm_75.
"""

from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from ..ir.graph import Graph
from ..ir.traversal import is_op
from .exact_numbers import holds_flags

_SCALE = 2.0**-14  # fp16's smallest normal number
_SURELY_FITS = 2.0**15


class LongSum(NamedTuple):
    weights: gs.Tensor  # glue, such as a mask
    values: gs.Tensor
    is_unscaled: bool  # whether the weights are 0 and 1. A probe may decide that, since the rewrite holds for any.


def long_sum_of(graph: Graph, node: gs.Node) -> LongSum | None:
    """The node's operands, if it is a product of glue and an activation along an axis of dynamic size."""
    if not is_op(node, "MatMul") or isinstance(graph.shape(node.inputs[0])[-1], int):
        return None
    weights, values = sorted(node.inputs, key=graph.is_activation)
    if graph.is_activation(weights) or holds_flags(graph, values):  # a count of flags has no large terms
        return None
    return LongSum(weights, values, all(np.isin(probe.value(weights), (0, 1)).all() for probe in graph.probes[:-1]))


def sum_in_fp16(graph: Graph, node: gs.Node, found: LongSum, halves: list[gs.Tensor]) -> gs.Tensor:
    """The node's result in fp32, from its operands in fp16.

    A second product has its weights scaled down, and is taken only where the first is large. Scaling every sum would
    make the small ones subnormal. The choice is made for each element, so no sequence affects another's result.
    """
    add, fp32 = graph.add, np.dtype(np.float32)
    total = graph.cast(add("MatMul", *halves), fp32)
    if not found.is_unscaled:  # as is that second product, when a result is optimized again
        return total
    scale = graph.constant(_SCALE, np.float16)
    scaled = [add("Mul", half, scale) if old is found.weights else half for old, half in zip(node.inputs, halves)]
    large = add("Mul", graph.cast(add("MatMul", *scaled), fp32), graph.constant(1 / _SCALE, fp32))
    return add("Where", add("Less", add("Abs", total), graph.constant(_SURELY_FITS, fp32)), total, large)
