"""Whether padding reaches a result, so that removing it would change that result.

The graph is run twice before any edit: as it is, and as it would be without padding, which means zeros wherever
packed rows are padded again and, for packed inputs, a batch no wider than its longest sequence.
"""

from collections.abc import Collection

import numpy as np
import onnx_graphsurgeon as gs

from trtfuse.passes.graph import Graph, origin
from trtfuse.passes.probing import probe_at
from trtfuse.passes.signature import SEQ, Padding
from trtfuse.passes.tokens import Tokens, tokens_of

_TOLERANCE = 1e-4


def first_reached(graph: Graph, padding: Padding, packed_nodes: Collection[int], packed_inputs: bool) -> str | None:
    """Names the first node whose result changes, or gives None if no output does. `packed_nodes` holds ids."""
    signature = graph.signature
    seq = graph.probes[1].shape(graph.inputs[[s.name for s in signature.inputs].index(padding.input)])[1:]
    feed = signature.feed(signature.sizes(3, max(seq)), "wide" if packed_inputs else "holes", seed=1)
    real = padding.real(feed[padding.input])
    width = int(real.sum(1).max()) if packed_inputs else real.shape[1]
    narrow = {
        spec.name: feed[spec.name][tuple(slice(width if dim == SEQ else None) for dim in spec.dims)]
        for spec in signature.inputs
    }

    def is_packed(tensor: gs.Tensor) -> bool:
        return id(tensor.inputs[0]) in packed_nodes if tensor.inputs else packed_inputs and graph.is_activation(tensor)

    def zero_padding(node: gs.Node, tensor: gs.Tensor, value: np.ndarray) -> np.ndarray:
        if id(node) not in packed_nodes and is_packed(tensor) and (tokens := tokens_of(graph, tensor)):
            value = value.copy()
            value.transpose(tokens.order)[~real[:, :width]] = 0
        return value

    mixers = [node for node in graph.nodes() if id(node) not in packed_nodes and graph.is_activation(node.outputs[0])]
    watched = [*graph.outputs, *(node.outputs[0] for node in mixers)]
    before = probe_at(graph, feed).evaluate(watched)
    after = probe_at(graph, narrow).evaluate(watched, read=zero_padding)
    changed = [_differ(old, new, tokens_of(graph, tensor), real) for tensor, old, new in zip(watched, before, after)]
    outputs = len(graph.outputs)
    if not any(changed[:outputs]):
        return None
    culprits = [node for node, differs in zip(mixers, changed[outputs:]) if differs]
    culprits += [node for tensor, differs in zip(graph.outputs, changed) if differs for node in tensor.inputs]
    return f"{culprits[0].op} node {origin(culprits[0].name)!r}" if culprits else "an output"


def _differ(old: np.ndarray, new: np.ndarray, tokens: Tokens | None, real: np.ndarray) -> bool:
    if tokens:
        old, new = (value.transpose(tokens.order)[real[:, : value.shape[tokens.seq]]] for value in (old, new))
    if old.shape != new.shape:
        return True
    old, new = old.astype(np.float64), new.astype(np.float64)
    scale = np.abs(old[np.isfinite(old)]).max(initial=0)
    return not np.allclose(old, new, rtol=0, atol=_TOLERANCE * scale, equal_nan=True)
