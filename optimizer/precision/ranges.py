"""Measure how large each tensor gets, to find those that fp16 cannot hold."""

import logging
from collections.abc import Iterable

import numpy as np
import onnx_graphsurgeon as gs

from trtfuse.passes.ir.declined import Declined
from trtfuse.passes.ir.graph import Graph
from trtfuse.passes.ir.identity import IdentityMap, IdentitySet
from trtfuse.passes.ir.signature import LONGEST_RUN
from trtfuse.passes.lower.precision import Policy, policy_of
from trtfuse.plugins.ops.catalog import fused_op

from ..compiler.emit import export_taps
from ..compiler.stages import Ranges, Unpadded
from ..errors import RunFailed
from ..onnx_model.cpu_runner import Arrays, GraphRunner
from ..onnx_model.light_model import LightModel

logger = logging.getLogger(__name__)

# Real inputs can give larger values than those measured, and the sum of two tensors under the limit must still fit.
HEADROOM = 4
LIMIT = float(np.finfo(np.float16).max) / HEADROOM


def measure_ranges(unpadded: Unpadded) -> Ranges:
    source, packing = unpadded.source, unpadded.graph.packing
    signature = source.signature
    sizes = [(8, max(19, source.shortest)), (1, min(signature.longest or 1, LONGEST_RUN))]
    feeds = [signature.feed(signature.sizes(batch, seq), "right", seed=100) for batch, seq in sizes]
    sentences = source.sentences if source.shortest <= 16 else []  # else the source takes only certain lengths
    feeds += [*sentences, *source.samples]
    try:
        large = _too_large(unpadded.graph.copy(), source.model, map(packing.pack, feeds) if packing else feeds)
    except RunFailed as error:  # as with a custom op. The report says that nothing was measured.
        logger.debug("ranges were not measured, since the graph does not run: %s", error)
        return Ranges()
    kinds = {"generated inputs": True, "built-in sentences": sentences, "the samples": source.samples}
    measured_on = " and ".join(kind for kind, is_used in kinds.items() if is_used)
    return Ranges({tensor.name: peak for tensor, peak in large}, measured_on)


def _too_large(graph: Graph, source: LightModel, feeds: Iterable[Arrays]) -> list[tuple[gs.Tensor, float]]:
    """Each tensor that exceeds LIMIT, with its peak. It adds nodes to the graph, and may raise RunFailed."""
    nodes = [
        node for node in graph.nodes() if policy_of(node) is not Policy.FP32 and graph.is_activation(node.outputs[0])
    ]
    tensors = IdentitySet(t for node in nodes for t in (*node.inputs, *node.outputs) if _is_computed_float(graph, t))
    watched = [(tensor, tensor) for tensor in tensors]  # the tensor to keep in fp32, and the one to measure
    for node in nodes:
        if (op := fused_op(node.domain, node.op)) and op.overflow_variant:
            watched.append((node.outputs[0], graph.add_fused(op.overflow_variant, node.inputs, **node.attrs)[0]))
    if not watched:
        return []
    taps = {
        f"trtfuse.peak{i}": graph.add("ReduceMax", graph.add("Abs", x), keepdims=0) for i, (_, x) in enumerate(watched)
    }
    runner = GraphRunner(export_taps(graph, source, taps))
    peaks = IdentityMap((tensor, 0.0) for tensor in tensors)
    for feed in feeds:
        found = runner.run(feed)
        for name, (tensor, _) in zip(taps, watched):
            peaks[tensor] = max(peaks[tensor], float(found[name]))  # this ignores a NaN, which the source has too
    return [(tensor, peak) for tensor, peak in peaks.items() if peak > LIMIT]


def _is_computed_float(graph: Graph, tensor: gs.Tensor) -> bool:
    try:
        return bool(tensor.name) and not isinstance(tensor, gs.Constant) and graph.dtype(tensor) == np.float32
    except Declined:
        return False
