"""FusedAttention(FullyConnected(x), FullyConnected(x), FullyConnected(x))  ->  one projection, read at three offsets.

Whatever fixed order of columns lies between a projection and the attention is folded into the weights.
"""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from trtfuse.plugins.ops.attention import FusedAttention
from trtfuse.plugins.ops.catalog import fused_op
from trtfuse.plugins.ops.fully_connected import FullyConnected

from ..analysis.views import SWAP, View, is_run, transpose, views
from ..ir.graph import Graph
from ..ir.identity import ByIdentity
from ..ir.traversal import producer
from .projections import Columns, Merged, side_by_side


class _Operand(NamedTuple):
    projection: gs.Node
    swapped: bool
    columns: np.ndarray


def merge_qkv(graph: Graph) -> None:
    merged: Merged = {}
    nodes = [node for node in graph.nodes() if isinstance(fused_op(node.domain, node.op), FusedAttention)]
    graph.rewrite(nodes, lambda graph, node: _merge(graph, node, merged))


def _merge(graph: Graph, attention: gs.Node, merged: Merged) -> None:
    width = attention.attrs["heads"] * attention.attrs["head_size"]
    groups: dict[Hashable, dict[int, _Operand]] = {}
    for place, name in enumerate("qkv"):
        if operand := _operand(graph, attention.inputs[place], attention.attrs[f"{name}_offset"], width):
            key = ByIdentity(operand.projection.inputs[0]), operand.swapped, operand.projection.op
            groups.setdefault(key, {})[place] = operand

    inputs, offsets = list(attention.inputs), {}
    for group in groups.values():
        operands = list(group.values())
        projection = operands[0].projection
        if all(o.projection is projection and is_run(o.columns) for o in operands):
            tensor, starts = projection.outputs[0], [int(o.columns[0]) for o in operands]
        else:
            parts = [Columns(o.projection, o.columns) for o in operands]
            (tensor,) = graph.clone(projection, [projection.inputs[0], *side_by_side(graph, parts, merged)])
            starts = [index * width for index in range(len(operands))]
        for place, start in zip(group, starts):
            inputs[place] = transpose(graph, tensor, SWAP) if operands[0].swapped else tensor
            offsets[f"{'qkv'[place]}_offset"] = start
    graph.replace(attention.outputs[0], graph.clone(attention, inputs, **offsets)[0])


def _operand(graph: Graph, tensor: gs.Tensor, offset: int, width: int) -> _Operand | None:
    base, swapped, columns = next(views(graph, tensor), View(tensor))
    node = producer(base)
    if node is None or not isinstance(op := fused_op(node.domain, node.op), FullyConnected) or op.gated:
        return None
    rows = [(shape[1::-1] if swapped else shape[:-1]) for shape in graph.shapes(base)]
    if rows != [shape[:-1] for shape in graph.shapes(tensor)]:
        return None
    columns = np.arange(graph.shapes(base)[0][-1]) if columns is None else columns
    return _Operand(node, swapped, columns[offset : offset + width])
