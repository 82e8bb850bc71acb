"""Find the inputs' dynamic axes and the longest sequence, and set up the probes that later passes use."""

import bisect
import itertools
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from trtfuse.errors import Error, Unsupported

from ..ir.graph import Graph
from ..ir.packing import Packing
from ..ir.probe import NodeFails, Probe
from ..ir.signature import BATCH, SEQ, Axis, Pattern, Signature, describe
from ..ir.traversal import Level, Levels

DEFAULT_LONGEST = 512
# Batch, length and padding of each probe. The sizes are primes, so that no two products of them are equal.
SAMPLES: tuple[tuple[int, int, Pattern], ...] = ((3, 7, "right"), (2, 13, "left"), (5, 11, "mixed"))
_COARSE = (64, 96, 128)  # for models that stride or pool, and so cannot take a handful of positions
_MAX_GROUPS = 6

_Key = str | tuple[str, int]  # a dynamic axis's name or, if it has none, its input and index


def set_up_probes(graph: Graph, longest: int = DEFAULT_LONGEST) -> None:
    """Infer the graph's signature and probe it. `longest` is lowered to what the position table allows."""
    for tensor in graph.inputs:
        if tensor.dtype is None or tensor.shape is None:
            raise Unsupported(
                f"input {tensor.name!r} is not a tensor of known type and rank; declare both in the export"
            )
    nodes = graph.nodes()
    axes = _axes_by_position(graph.inputs)
    _assign(graph, axes)
    graph.levels = input_levels(graph)
    samples = _working_samples(graph, nodes, axes)
    _separate_axes(graph, nodes, axes, *samples[-1][:2])
    signature = graph.signature
    if SEQ in signature.axes:
        least = max(seq for _, seq, _ in samples) + 3 * max(axis.index for axis in signature.axes)
        signature.longest = _longest(graph, nodes, least, max(longest, least))
    samples.append((2, signature.longest or 1, "extreme"))
    graph.probes = [probe_at(graph, signature.feed(signature.sizes(b, s), pattern)) for b, s, pattern in samples]
    for probe in graph.probes:
        if failure := _failure(probe, nodes):
            raise _faulty_export(graph, probe, failure)


def probe_as(graph: Graph, signature: Signature, packing: Packing | None = None, like: Graph | None = None) -> None:
    """Probe a graph whose signature is already known. With `like`, use the same inputs as that graph's probes."""
    graph.signature, graph.packing = signature, packing
    graph.levels = input_levels(graph)
    feeds = [signature.feed(signature.sizes(batch, seq), "right") for batch, seq, _ in SAMPLES]
    if like is not None:
        feeds = [{tensor.name: probe.value(tensor) for tensor in like.inputs} for probe in like.probes]
    graph.probes = [probe_at(graph, packing.pack(feed) if packing else feed) for feed in feeds]


def input_levels(graph: Graph) -> Levels:
    roles = {spec.name: spec.role for spec in graph.signature.inputs}
    return Levels((t, Level.ACTIVATION if roles.get(t.name) == "data" else Level.IDS) for t in graph.inputs)


def probe_at(graph: Graph, feed: Mapping[str, np.ndarray]) -> Probe:
    return Probe([(tensor, feed[tensor.name]) for tensor in graph.inputs], graph.levels, graph.operations)


def _keys(tensor: gs.Variable) -> list[int | _Key]:
    return [dim or (tensor.name, index) for index, dim in enumerate(tensor.shape)]


def _axes_by_position(inputs: Sequence[gs.Variable]) -> dict[_Key, Axis]:
    """Guess that the first axis is the batch and the others are lengths. 2-D inputs take priority."""
    axes: dict[_Key, Axis] = {}
    for tensor in sorted(inputs, key=lambda tensor: len(tensor.shape) != 2):
        for index, key in enumerate(_keys(tensor)):
            if not isinstance(key, int):
                axes.setdefault(key, SEQ if index else BATCH)
    return axes


def _assign(graph: Graph, axes: Mapping[_Key, Axis]) -> None:
    graph.signature = Signature(
        [describe(t, tuple(key if isinstance(key, int) else axes[key] for key in _keys(t))) for t in graph.inputs]
    )


def _failure(probe: Probe, nodes: Sequence[gs.Node]) -> NodeFails | None:
    try:
        for node in nodes:
            probe.check(node)
    except NodeFails as failure:
        return failure
    return None


def _try(graph: Graph, nodes: Sequence[gs.Node], sizes: Mapping[Axis, int]) -> NodeFails | None:
    return _failure(probe_at(graph, graph.signature.feed(sizes, "extreme")), nodes)


def _working_samples(graph: Graph, nodes: Sequence[gs.Node], axes: dict[_Key, Axis]) -> list[tuple[int, int, Pattern]]:
    first = probe_at(graph, graph.signature.feed(graph.signature.sizes(*SAMPLES[0][:2]), "right"))
    failure = _failure(first, nodes)
    if failure is None:
        return list(SAMPLES)
    fault = _faulty_export(graph, first, failure)
    if _try(graph, nodes, graph.signature.sizes(3, _COARSE[0])) is None and SEQ in graph.signature.axes:
        return [(batch, seq, pattern) for (batch, _, pattern), seq in zip(SAMPLES, _COARSE)]
    for tensor in graph.inputs:  # perhaps the data comes as [seq, batch, hidden], under names of its own
        if len(keys := _keys(tensor)) == 3 and not isinstance(keys[0], int) and not isinstance(keys[1], int):
            axes[keys[0]], axes[keys[1]] = SEQ, BATCH
    _assign(graph, axes)
    if _try(graph, nodes, graph.signature.sizes(*SAMPLES[0][:2])) is None:
        return list(SAMPLES)
    raise fault


def _separate_axes(graph: Graph, nodes: Sequence[gs.Node], axes: dict[_Key, Axis], batch: int, seq: int) -> None:
    """Split the axes that can differ in size. Names prove nothing, so the model is tried with each split."""
    for shared in (SEQ, BATCH):
        keys = [key for key, axis in axes.items() if axis == shared][1 : _MAX_GROUPS + 1]
        groups = [group for count in range(1, len(keys) + 1) for group in itertools.combinations(keys, count)]
        own = Axis(shared.kind, 1)
        for group in groups:
            if all(axes[key] == shared for key in group):
                _assign(graph, axes | dict.fromkeys(group, own))
                sizes = graph.signature.sizes(batch, seq)
                if not any(_try(graph, nodes, sizes | {own: sizes[shared] + step}) for step in (3, -3)):
                    axes.update(dict.fromkeys(group, own))
                    own = Axis(shared.kind, own.index + 1)
    _assign(graph, axes)


def _longest(graph: Graph, nodes: Sequence[gs.Node], least: int, most: int) -> int:
    """The longest length from `least` to `most` at which every node can run."""

    def sizes(seq: int) -> dict[Axis, int]:
        return {axis: seq if axis.kind == "seq" else 2 for axis in graph.signature.axes}

    while most > least and (failure := _try(graph, nodes, sizes(most))):
        failing = [failure.node]
        fits = bisect.bisect_left(range(least + 1, most), True, key=lambda n: bool(_try(graph, failing, sizes(n))))
        most = least + fits
    return most


def _faulty_export(graph: Graph, probe: Probe, failure: NodeFails) -> Error:
    shapes = ", ".join(f"{tensor.name} {list(probe.shape(tensor))}" for tensor in graph.inputs)
    advice = (
        "export it again with true dynamic axes, or with static ones" if graph.signature.axes else "export it again"
    )
    return Error(f"the export is at fault: with inputs {shapes}, {failure}; {advice}")
