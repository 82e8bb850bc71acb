"""FusedAttention(FullyConnected(x), FullyConnected(x), FullyConnected(x))  ->  one projection, read at three offsets.

Q and K may pass through a Rotary on the way, and the three may differ in width. Whatever fixed order of columns lies
between a projection and its reader is folded into the weights.
"""

import itertools
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from trtfuse.plugins.ops.attention import FusedAttention, columns_of
from trtfuse.plugins.ops.catalog import fused_op
from trtfuse.plugins.ops.fully_connected import FullyConnected
from trtfuse.plugins.ops.rotary import Rotary

from ..analysis.views import SWAP, View, is_run, transpose, views
from ..ir.graph import Graph
from ..ir.traversal import producer
from .projections import Columns, Merged, merge_key, side_by_side


class _Operand(NamedTuple):
    projection: gs.Node
    swapped: bool
    columns: np.ndarray


class _Place(NamedTuple):
    """Where an operand is after the merge."""

    tensor: gs.Tensor
    offset: int


def merge_qkv(graph: Graph) -> None:
    merged: Merged = {}
    nodes = [node for node in graph.nodes() if isinstance(fused_op(node.domain, node.op), FusedAttention)]
    graph.rewrite(nodes, lambda graph, node: _merge(graph, node, merged))


def _merge(graph: Graph, attention: gs.Node, merged: Merged) -> None:
    rotary = _rotary_before(attention)
    groups: dict[Hashable, dict[str, _Operand]] = {}
    for index, name in enumerate("qkv"):
        reader = attention if rotary is None or name == "v" else rotary
        if operand := _operand(graph, reader.inputs[index], columns_of(name, reader.attrs)):
            key = merge_key(operand.projection), operand.swapped, operand.projection.op
            groups.setdefault(key, {})[name] = operand

    places: dict[str, _Place] = {}
    for group in groups.values():
        operands = list(group.values())
        projection = operands[0].projection
        if all(o.projection is projection and is_run(o.columns) for o in operands):
            tensor, starts = projection.outputs[0], [int(o.columns[0]) for o in operands]
        else:
            parts = [Columns(o.projection, o.columns) for o in operands]
            (tensor,) = graph.clone(projection, [projection.inputs[0], *side_by_side(graph, parts, merged)])
            starts = [0, *itertools.accumulate(len(o.columns) for o in operands)]
        tensor = transpose(graph, tensor, SWAP) if operands[0].swapped else tensor
        places |= {name: _Place(tensor, start) for name, start in zip(group, starts)}
    if rotary is not None:
        turned = _reading(graph, rotary, {name: place for name, place in places.items() if name != "v"})
        places |= {name: _Place(turned, attention.attrs[f"{name}_offset"]) for name in "qk"}
    graph.replace(attention.outputs[0], _reading(graph, attention, places))


def _rotary_before(attention: gs.Node) -> gs.Node | None:
    q, k = attention.inputs[:2]
    node = producer(q)
    return node if node is not None and q is k and isinstance(fused_op(node.domain, node.op), Rotary) else None


def _reading(graph: Graph, node: gs.Node, places: dict[str, _Place]) -> gs.Tensor:
    """The output of a copy of the node that reads its operands from `places`."""
    inputs = list(node.inputs)
    for name, place in places.items():
        inputs["qkv".index(name)] = place.tensor
    return graph.clone(node, inputs, **{f"{name}_offset": place.offset for name, place in places.items()})[0]


def _operand(graph: Graph, tensor: gs.Tensor, own: slice) -> _Operand | None:
    base, swapped, columns = next(views(graph, tensor), View(tensor))
    node = producer(base)
    if node is None or not isinstance(op := fused_op(node.domain, node.op), FullyConnected) or op.gated:
        return None
    shape = graph.shape(base)
    if (shape[1::-1] if swapped else shape[:-1]) != graph.shape(tensor)[:-1]:
        return None
    columns = np.arange(graph.static_size(base)) if columns is None else columns
    return _Operand(node, swapped, columns[own])
