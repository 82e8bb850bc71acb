"""Find out whether padded positions affect a result, by running the graph twice and comparing. It edits nothing."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_graphsurgeon as gs

from ..ir.declined import Declined
from ..ir.graph import Graph, origin
from ..ir.identity import IdentitySet
from ..ir.probe import Probe, Read, read_as_is
from ..ir.serde import HALF_TYPES
from ..ir.signature import BATCH, SEQ, Padding
from ..ir.traversal import producer
from .dims import axis_sizes
from .probe_setup import probe_at
from .tokens import Tokens, tokens_of

logger = logging.getLogger(__name__)

_TOLERANCE = 1e-4


def first_reached(
    graph: Graph, padding: Padding, packed_nodes: IdentitySet[gs.Node], packed_inputs: bool
) -> str | None:
    """Describe the first node whose result changes when padding is removed, or return None if no output does.

    Removal is simulated. The outputs of `packed_nodes` get zeros at padding wherever another node reads them. With
    `packed_inputs`, the batch is also cut to its longest sequence.
    """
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
        return tensor.inputs[0] in packed_nodes if tensor.inputs else packed_inputs and graph.is_activation(tensor)

    def zero_padding(node: gs.Node, tensor: gs.Tensor, value: np.ndarray) -> np.ndarray:
        if node not in packed_nodes and is_packed(tensor) and (tokens := tokens_of(graph, tensor)):
            value = value.copy()
            value.transpose(tokens.order)[~real[:, :width]] = 0
        return value

    mixers = [node for node in graph.nodes() if node not in packed_nodes and graph.is_activation(node.outputs[0])]
    watched = [*graph.outputs, *(node.outputs[0] for node in mixers)]
    before = _unrounded(probe_at(graph, feed), watched)
    after = _unrounded(probe_at(graph, narrow), watched, read=zero_padding)
    changed = [_differ(old, new, tokens_of(graph, tensor), real) for tensor, old, new in zip(watched, before, after)]
    outputs = len(graph.outputs)
    if not any(changed[:outputs]):
        return None
    culprits = [node for node, differs in zip(mixers, changed[outputs:]) if differs]
    culprits += [node for tensor, differs in zip(graph.outputs, changed) if differs for node in tensor.inputs]
    return f"{culprits[0].op} node {origin(culprits[0].name)!r}" if culprits else "an output"


def free_axes(graph: Graph) -> list[str]:
    """Which of "batch" and "seq" a runtime may pad without changing a result."""
    signature, free = graph.signature, list[str]()
    if len(signature.paddings) > 1 or not set(signature.axes) <= {BATCH, SEQ}:
        return []
    seq = axis_sizes(graph, SEQ)[1] if SEQ in signature.axes else 1
    feed = signature.feed(signature.sizes(3, seq), "wide", seed=1)  # its last three columns are padding
    real = signature.real(feed)
    try:
        whole = _unrounded(probe_at(graph, feed), graph.outputs)
        for axis, size in ((BATCH, 2), (SEQ, seq - 3)):
            if axis not in signature.axes or (axis == SEQ and real is None):
                continue
            cut = {
                s.name: feed[s.name][tuple(slice(size if d == axis else None) for d in s.dims)]
                for s in signature.inputs
            }
            parts = _unrounded(probe_at(graph, cut), graph.outputs)
            if all(
                _is_corner(part, full, tokens_of(graph, t), real) for t, part, full in zip(graph.outputs, parts, whole)
            ):
                free.append(axis.kind)
    except Declined as declined:
        logger.debug("batches will not be padded or split, since the graph cannot be evaluated: %s", declined)
        return []
    return free


def _unrounded(probe: Probe, targets: Sequence[gs.Tensor], read: Read = read_as_is) -> list[np.ndarray]:
    """The targets' values, where a final cast to half precision overflows but does not round.

    Runs of two shapes differ in their last bits on some CPUs, and rounding can turn that into a whole step of the type.
    Overflow stays, or a fill of -1e9 would set the scale of the comparison and hide every difference.
    """
    ahead_of_cast = {}
    for index, tensor in enumerate(targets):
        cast = producer(tensor, "Cast")
        if cast is not None and cast.attrs["to"] in HALF_TYPES:
            ahead_of_cast[index] = cast.inputs[0]
    values = probe.evaluate([*targets, *ahead_of_cast.values()], read=read)
    for index, exact in zip(ahead_of_cast, values[len(targets) :]):
        rounded = values[index].astype(np.float32)
        values[index] = np.where(np.isfinite(rounded), exact, rounded)
    return values[: len(targets)]


def _is_corner(part: np.ndarray, whole: np.ndarray, tokens: Tokens | None, real: np.ndarray | None) -> bool:
    """Whether `part`, computed on a smaller batch, equals the leading slice of `whole`."""
    corner = whole[tuple(map(slice, part.shape))]
    if tokens is None or real is None:
        return not _differ(corner, part, None, np.empty(0))
    return not _differ(corner, part, tokens, real[: part.shape[tokens.batch]])


def padded_queries_count(graph: Graph, padding: Padding, weights: gs.Tensor) -> bool:
    """Whether a result depends on the attention `weights`, [batch, heads, queries, keys], of padded queries."""
    signature = graph.signature
    seq = axis_sizes(graph, SEQ)[1] if SEQ in signature.axes else 1
    feed = replace(signature, paddings=[padding]).feed(signature.sizes(3, seq), "right", seed=1)
    real, probe = padding.real(feed[padding.input]), probe_at(graph, feed)

    def disturb(node: gs.Node, tensor: gs.Tensor, value: np.ndarray) -> np.ndarray:
        if tensor is not weights:
            return value
        by_query = value.reshape(len(real), -1, *value.shape[-2:])
        return np.where(real[:, None, :, None], by_query, value.dtype.type(1)).reshape(value.shape)

    for tensor, old, new in zip(
        graph.outputs, probe.evaluate(graph.outputs), probe.evaluate(graph.outputs, read=disturb)
    ):
        tokens = tokens_of(graph, tensor)
        if tokens is None and old.shape[:2] == real.shape:  # static axes have no names
            tokens = Tokens(0, 1, old.shape[2:], old.dtype)
        if _differ(old, new, tokens, real):
            return True
    return False


def _differ(old: np.ndarray, new: np.ndarray, tokens: Tokens | None, real: np.ndarray) -> bool:
    if tokens:
        old, new = (value.transpose(tokens.order)[real[:, : value.shape[tokens.seq]]] for value in (old, new))
    if old.shape != new.shape:
        return True
    old, new = old.astype(np.float64), new.astype(np.float64)
    scale = np.abs(old[np.isfinite(old)]).max(initial=0)
    return not np.allclose(old, new, rtol=0, atol=_TOLERANCE * scale, equal_nan=True)
