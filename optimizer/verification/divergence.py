"""After a failed verification, find the first tensor at which the result differs from the source."""

import numpy as np
import onnx_graphsurgeon as gs

from trtfuse.passes.ir.graph import Graph

from ..compiler.emit import export_taps
from ..errors import RunFailed
from ..onnx_model.cpu_runner import GraphRunner
from .outputs import Expected
from .tolerance import distance


def first_divergence(trial: Expected, graph: Graph, tolerance: float) -> str | None:
    """Describe that tensor by its name and node in the source. None if it cannot be found."""
    source, packing = trial.reference.source, graph.packing
    writers = {name: node for node in source.model.proto.graph.node for name in node.output}
    taps: dict[str, gs.Tensor] = {}
    for node in graph.nodes():
        for tensor in node.outputs:
            if (name := graph.source_name(tensor)) in writers and graph.is_activation(tensor):
                taps.setdefault(name or "", tensor)
    given = packing.pack(trial.feed) if packing else trial.feed
    try:
        expected = GraphRunner(source.model, list(taps)).run(given if source.varlen == "packed" else trial.feed)
        tapped = export_taps(graph, source.model, {f"{name}/tap": tensor for name, tensor in taps.items()})
        actual = GraphRunner(tapped).run(given)
    except RunFailed:
        return None
    for name in taps:
        want, got = (real_rows(value, trial.real) for value in (expected[name], actual[f"{name}/tap"]))
        has_padding = trial.real is not None and want is expected[name] and trial.real.shape[1] in want.shape
        if want.size == got.size and not has_padding and distance(want, got.reshape(want.shape)).fault(tolerance):
            return f"{name!r}, from {writers[name].op_type} node {writers[name].name!r}"
    return None


def real_rows(value: np.ndarray, real: np.ndarray | None) -> np.ndarray:
    if real is None or value.ndim < 2:
        return value
    return next((x[real] for x in (value, value.swapaxes(0, 1)) if x.shape[:2] == real.shape), value)
