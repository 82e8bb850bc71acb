"""Read a norm's parameters for SkipNorm and EmbedNorm. The `norms` pass, which fills in defaults, may be skipped."""

import numpy as np
import onnx_graphsurgeon as gs

from trtfuse.plugins.ops.norm_base import MAX_HIDDEN

from ..ir.declined import Declined
from ..ir.graph import Graph, require_float


def norm_weights(graph: Graph, norm: gs.Node) -> list[gs.Tensor]:
    """Gamma, and beta if it is a LayerNorm. Declines a norm that the kernels cannot compute."""
    weights, width = list(norm.inputs[1:]), graph.static_size(norm.inputs[0])
    if norm.attrs.get("axis", -1) not in (-1, graph.rank(norm.inputs[0]) - 1):
        raise Declined("it normalizes over more than the last axis")
    if len(norm.outputs) > 1 or not all(isinstance(w, gs.Constant) and w.shape == (width,) for w in weights):
        raise Declined("its scale or shift is not a stored vector")
    if width > MAX_HIDDEN:
        raise Declined(f"its rows have {width} elements, and the kernel holds at most {MAX_HIDDEN}")
    require_float(graph, norm.inputs[0])
    if norm.op == "LayerNormalization" and len(weights) == 1:
        weights.append(graph.constant(np.zeros(width, graph.dtype(norm.inputs[0]))))
    return weights


def norm_epsilon(norm: gs.Node) -> float:
    return norm.attrs.get("epsilon", 1e-5)  # ONNX's default
