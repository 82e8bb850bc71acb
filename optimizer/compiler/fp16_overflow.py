"""Measure how large each tensor gets, to find those that fp16 cannot hold."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np
import onnx_graphsurgeon as gs

from trtfuse.passes.ir.declined import Declined
from trtfuse.passes.ir.graph import Graph
from trtfuse.passes.lower.precision import Policy, policy_of
from trtfuse.plugins.ops.catalog import fused_op
from trtfuse.plugins.ops.fully_connected import FullyConnected

from ..onnx_model.cpu_runner import Arrays, GraphRunner
from ..onnx_model.light_model import LightModel

# Other inputs give larger values than those measured, and two tensors under the limit must have a sum that fits.
HEADROOM = 4
LIMIT = float(np.finfo(np.float16).max) / HEADROOM

Export = Callable[[dict[str, gs.Tensor]], LightModel]  # the graph, with these outputs in place of its own


def too_large(graph: Graph, export: Export, feeds: Iterable[Arrays]) -> list[tuple[gs.Tensor, float]]:
    """Each tensor that passes LIMIT, with its peak. Raises RunFailed if the graph cannot be run."""
    nodes = [
        node for node in graph.nodes() if policy_of(node) is not Policy.FP32 and graph.is_activation(node.outputs[0])
    ]
    tensors = {id(t): t for node in nodes for t in (*node.inputs, *node.outputs) if _is_computed_float(graph, t)}
    watched = [(tensor, tensor) for tensor in tensors.values()]
    for node in nodes:  # a product can overflow before an activation brings it down
        if isinstance(op := fused_op(node.domain, node.op), FullyConnected) and op.activation:
            watched.append((node.outputs[0], graph.add_fused(replace(op, activation="", gated=False), node.inputs)[0]))
    if not watched:
        return []
    taps = {
        f"trtfuse.peak{i}": graph.add("ReduceMax", graph.add("Abs", x), keepdims=0) for i, (_, x) in enumerate(watched)
    }
    try:
        runner = GraphRunner(export(taps))
    finally:
        graph.remove_dead_nodes()
    peaks = dict.fromkeys(tensors, 0.0)
    for feed in feeds:
        found = runner.run(feed)
        for name, (tensor, _) in zip(taps, watched):
            peaks[id(tensor)] = max(peaks[id(tensor)], float(found[name]))  # a NaN loses, and is the source's own
    return [(tensors[key], peak) for key, peak in peaks.items() if peak > LIMIT]


def _is_computed_float(graph: Graph, tensor: gs.Tensor) -> bool:
    try:
        return bool(tensor.name) and not isinstance(tensor, gs.Constant) and graph.dtype(tensor) == np.float32
    except Declined:
        return False
