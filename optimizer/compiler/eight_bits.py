"""Describe the projections of a fused graph that are in 8 bits."""

from collections import Counter

from trtfuse.passes.ir.graph import Graph
from trtfuse.passes.lower.quantize import layer_projections
from trtfuse.plugins.ops.catalog import fused_op
from trtfuse.plugins.ops.quantized import QuantizedFullyConnected

from ..formats.report import Quantization
from .stages import EightBitPlan

_SCALINGS = {"PerToken": "per token", "Static": "static", "Weights": "weights only"}


def describe_quantization(graph: Graph, plan: EightBitPlan | None) -> Quantization | None:
    """A source may mix formats. It is then described by the one with the most weights."""
    projections, sizes = layer_projections(graph), Counter[tuple[str, str]]()
    for projection in projections:
        if isinstance(op := fused_op(projection.nodes[0].domain, projection.nodes[0].op), QuantizedFullyConnected):
            sizes[op.format, _SCALINGS[op.scaling]] += projection.size
    if not sizes:
        return None
    share = sizes.total() / sum(projection.size for projection in projections)
    (format, scaling), _ = sizes.most_common(1)[0]
    return Quantization(
        format,
        scaling,
        share,
        from_source=plan is None,
        dropped=graph.dropped_quantizers,
        calibrated_on=plan.calibrated_on if plan else None,
        left_out=plan.left_out if plan else [],
    )
