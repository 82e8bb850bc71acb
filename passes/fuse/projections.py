"""Merge projections of one input by laying their weights side by side."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from trtfuse.plugins.ops.catalog import fused_op
from trtfuse.plugins.ops.fully_connected import FullyConnected

from ..analysis.views import is_run
from ..ir.graph import Graph
from ..ir.identity import ByIdentity

Merged = dict[Hashable, list[gs.Tensor]]  # a cache, so that layers that share weights also share the merged ones


class Columns(NamedTuple):
    """Some output columns of a FullyConnected node."""

    projection: gs.Node
    columns: np.ndarray


def op_of(projection: gs.Node) -> FullyConnected:
    op = fused_op(projection.domain, projection.op)
    assert isinstance(op, FullyConnected)
    return op


def merge_key(projection: gs.Node) -> Hashable:
    """Projections can be merged if this is equal: they read one input, and round it alike if they are quantized."""
    op = op_of(projection)
    shared = (tensor for name, tensor in op.bind(projection.inputs).items() if name not in op.by_column)
    return replace(op, activation="").op_type, *map(ByIdentity, shared)


def side_by_side(graph: Graph, parts: Sequence[Columns], merged: Merged) -> list[gs.Tensor]:
    """The merged projection's inputs after x."""
    key = tuple((*map(ByIdentity, part.projection.inputs[1:]), part.columns.tobytes()) for part in parts)
    if key not in merged:
        op = op_of(parts[0].projection)
        given = [op.bind(part.projection.inputs) for part in parts]
        picks = [slice(columns[0], columns[-1] + 1) if is_run(columns) else columns for _, columns in parts]
        inputs = dict(given[0])
        for name in op.by_column:
            pieces = [own[name].values[..., pick] for own, pick in zip(given, picks)]
            inputs[name] = graph.constant(np.concatenate(pieces, axis=-1))
        merged[key] = list(inputs.values())[1:]
    return merged[key]
