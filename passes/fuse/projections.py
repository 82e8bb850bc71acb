"""Merge projections of one input by laying their weights side by side."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from ..analysis.views import is_run
from ..ir.graph import Graph
from ..ir.identity import ByIdentity

Merged = dict[Hashable, list[gs.Tensor]]  # a cache, so that layers that share weights also share the merged ones


class Columns(NamedTuple):
    """Some output columns of a FullyConnected node."""

    projection: gs.Node
    columns: np.ndarray


def side_by_side(graph: Graph, parts: Sequence[Columns], merged: Merged) -> list[gs.Tensor]:
    """The merged weight and bias."""
    key = tuple((*map(ByIdentity, part.projection.inputs[1:]), part.columns.tobytes()) for part in parts)
    if key not in merged:
        picks = [slice(columns[0], columns[-1] + 1) if is_run(columns) else columns for _, columns in parts]
        arrays = [[part.projection.inputs[i].values[..., pick] for part, pick in zip(parts, picks)] for i in (1, 2)]
        merged[key] = [graph.constant(np.concatenate(pieces, axis=-1)) for pieces in arrays]
    return merged[key]
