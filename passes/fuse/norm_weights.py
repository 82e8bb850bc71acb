"""The guards that SkipNorm and EmbedNorm share."""

import onnx_graphsurgeon as gs

from trtfuse.plugins.ops.norm_base import MAX_HIDDEN

from ..ir.declined import Declined
from ..ir.graph import Graph, require_float


def norm_weights(graph: Graph, norm: gs.Node) -> list[gs.Tensor]:
    """Gamma, and beta if it is a LayerNorm. Declines a norm that the kernels cannot compute."""
    weights, width = list(norm.inputs[1:]), graph.shapes(norm.inputs[0])[0][-1]
    if norm.attrs.get("axis", -1) != -1:
        raise Declined("it normalizes over more than the last axis")
    if len(norm.outputs) > 1 or not all(isinstance(w, gs.Constant) and w.shape == (width,) for w in weights):
        raise Declined("its scale or shift is not a stored vector")
    if width > MAX_HIDDEN:
        raise Declined(f"its rows have {width} elements, and the kernel holds at most {MAX_HIDDEN}")
    require_float(graph, norm.inputs[0])
    return weights
