"""activation(FullyConnected(x)) * FullyConnected(x)  ->  one gated FullyConnected, with both weights side by side.

The two factors may also be the halves of one projection.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from trtfuse.plugins.ops.catalog import fused_op
from trtfuse.plugins.ops.fully_connected import FullyConnected

from ..analysis.views import View, views
from ..ir.dims import reshape
from ..ir.graph import Graph
from ..ir.traversal import producer
from .projections import Columns, Merged, merge_key, op_of, side_by_side


class _Factor(NamedTuple):
    part: Columns
    activation: str


def fuse_gated(graph: Graph) -> None:
    merged: Merged = {}
    products = [node for node in graph.nodes("Mul") if all(map(graph.is_activation, node.inputs))]
    graph.rewrite(products, lambda graph, node: _fuse(graph, node, merged))


def _fuse(graph: Graph, product: gs.Node, merged: Merged) -> None:
    factors = [_factor(graph, tensor, product) for tensor in product.inputs]
    if factors[0] is None or factors[1] is None:
        return
    gate, linear = (factors[0], factors[1]) if factors[0].activation else (factors[1], factors[0])
    first = gate.part.projection
    if gate.activation and not linear.activation and merge_key(first) == merge_key(linear.part.projection):
        weights = side_by_side(graph, [gate.part, linear.part], merged)
        op = replace(op_of(first), activation=gate.activation, gated=True)
        (y,) = graph.add_fused(op, [first.inputs[0], *weights])
        graph.replace(product.outputs[0], reshape(graph, y, graph.shape(product.outputs[0])))


def _factor(graph: Graph, tensor: gs.Tensor, product: gs.Node) -> _Factor | None:
    shape = graph.shape(product.outputs[0])
    if graph.only_reader(tensor) is not product or graph.shape(tensor) != shape:
        return None
    activation, tensor = _activation(tensor)
    base, swapped, columns = next(views(graph, tensor), View(tensor))
    node = producer(base)
    op = node and fused_op(node.domain, node.op)
    if swapped or not isinstance(op, FullyConnected) or op.gated or (activation and op.activation):
        return None
    if columns is None:
        columns = np.arange(graph.static_size(base))
    if len(columns) != graph.shape(tensor)[-1]:
        return None
    return _Factor(Columns(node, columns), activation or op.activation)


def _activation(tensor: gs.Tensor) -> tuple[str, gs.Tensor]:
    """The name and input of the activation that computes the tensor, as `canonical_activations` spells it."""
    if (node := producer(tensor, "Gelu", "Relu", "Tanh")) is not None:
        return "GeluTanh" if node.attrs.get("approximate") == "tanh" else node.op, node.inputs[0]
    node = producer(tensor, "Mul")
    sigmoid = node and producer(node.inputs[1], "Sigmoid")
    return ("Silu", node.inputs[0]) if sigmoid and node and sigmoid.inputs[0] is node.inputs[0] else ("", tensor)
