"""Recognize the bias on attention's scores as padding, a band (causal or a window), and a relative-position bias.

A bias that is recognized is "named": the fused op computes it from a few attributes, and needs no [seq, seq] tensor.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs
from onnx import TensorProto

from ..ir.graph import Graph, ProbedShapes
from ..ir.probe import Probe
from ..ir.signature import Padding
from ..ir.traversal import Level

HIDDEN = -9000.0  # exporters fill with -1e4 or less, and a bias by position may be added to that
_ZERO = 1e-6


@dataclass(frozen=True)
class Mask:
    padding: Padding | None = None
    before: int = -1
    after: int = -1
    relative: np.ndarray | None = None  # [heads, 2 * reach + 1]


@dataclass(frozen=True)
class _Sample:
    """The bias at one probe, under one guess of the padding. All broadcast to [batch, heads, queries, keys]."""

    bias: np.ndarray
    real_key: np.ndarray
    real_query: np.ndarray
    ahead: np.ndarray  # key - query

    @property
    def visible(self) -> np.ndarray:
        return self.bias > HIDDEN


def name_mask(graph: Graph, bias: gs.Tensor, scores: ProbedShapes) -> Mask | None:
    """The `Mask` that equals the 4-D `bias` at every probe, or None if there is none."""
    # A bias that reads ids or a mask, yet hides no padding, only looks constant because of what the probes drew.
    guesses = paddings(graph, scores) if graph.levels.of(bias) == Level.IDS else [None]
    for padding in guesses:
        samples = [_sample(graph, probe, bias, shape, padding) for probe, shape in zip(graph.probes, scores)]
        if all(map(_hides_padding, samples[:3])) and (mask := _fit(samples, padding, heads=scores[0][1])):
            return mask
    return None


def is_exact(graph: Graph, bias: gs.Tensor, scores: ProbedShapes, mask: Mask) -> bool:
    """Whether `mask` also matches on padded queries. Exporters differ on a query that sees no key."""
    sample = _sample(graph, graph.probes[0], bias, scores[0], mask.padding)
    return mask.before < 0 and bool(sample.visible.any(-1).all())


def hidden_padding(graph: Graph, bias: gs.Tensor, scores: ProbedShapes) -> Padding | None:
    """For a bias that has no name: the padding that it hides, if any."""
    for padding in paddings(graph, scores):
        samples = [_sample(graph, probe, bias, shape, padding) for probe, shape in zip(graph.probes[:3], scores)]
        if all(map(_hides_padding, samples)) and any((s.visible & s.real_query).any() for s in samples):
            return padding
    return None


def paddings(graph: Graph, scores: ProbedShapes) -> Iterator[Padding]:
    """Yield each way in which an input with one element for each key could mark padding."""
    for tensor, spec in zip(graph.inputs, graph.signature.inputs):
        pairs = zip(graph.shapes(tensor), scores)
        if all(len(own) > 1 and own[0] == s[0] and max(own[1:]) == np.prod(own[1:]) == s[-1] for own, s in pairs):
            if spec.role == "mask":
                yield from (Padding(spec.name), Padding(spec.name, inverted=True), Padding(spec.name, counted=True))
            yield from (Padding(spec.name, mark) for mark in spec.marks)


def real_at(graph: Graph, probe: Probe, padding: Padding) -> np.ndarray:
    return padding.real(probe.value(_input(graph, padding)))


def mask_tensor(graph: Graph, padding: Padding) -> gs.Tensor:
    """int32 [batch, seq], 0 at padding."""
    tensor = _input(graph, padding)
    if graph.rank(tensor) > 2:
        tensor = graph.add("Flatten", tensor, axis=1)
    if padding.value:
        tensor = graph.add("Sub", tensor, graph.constant(padding.value, graph.dtype(tensor)))
    real = tensor if graph.dtype(tensor).kind == "b" else graph.add("Cast", tensor, to=TensorProto.BOOL)
    mask = graph.add("Cast", graph.add("Not", real) if padding.inverted else real, to=TensorProto.INT32)
    if padding.counted:
        columns = graph.add("Range", 0, graph.add("Squeeze", graph.add("Shape", mask, start=1), [0]), 1)
        lengths = graph.add("Cast", graph.add("ReduceSum", mask, [1]), to=TensorProto.INT64)
        mask = graph.add("Cast", graph.add("Less", columns, lengths), to=TensorProto.INT32)
    return mask


def _input(graph: Graph, padding: Padding) -> gs.Tensor:
    return next(tensor for tensor in graph.inputs if tensor.name == padding.input)


def _sample(graph: Graph, probe: Probe, bias: gs.Tensor, shape: Sequence[int], padding: Padding | None) -> _Sample:
    batch, _, queries, keys = shape
    real = real_at(graph, probe, padding) if padding else np.ones((batch, keys), bool)
    real_query = real if queries == keys else np.asarray(real.any(1, keepdims=True))
    ahead = np.arange(keys, dtype=np.int32) - np.arange(queries, dtype=np.int32)[:, None]
    return _Sample(probe.value(bias), real[:, None, None, :], real_query[:, None, :, None], ahead)


def _hides_padding(sample: _Sample) -> bool:
    return not (sample.visible & sample.real_query & ~sample.real_key).any()


def _fit(samples: Sequence[_Sample], padding: Padding | None, heads: int) -> Mask | None:
    """Read the band and the relative table from the longest sample, then check them against every sample."""
    longest = samples[-1]
    seen = longest.visible & longest.real_query
    distances = longest.ahead[np.broadcast_to(seen.any((0, 1)), longest.ahead.shape)]
    if not distances.size or distances.min() > 0 or distances.max() < 0:
        return None
    before = -int(distances.min()) if distances.min() > longest.ahead.min() else -1
    after = int(distances.max()) if distances.max() < longest.ahead.max() else -1
    is_flat = all((abs(s.bias[s.visible]) <= _ZERO).all() for s in samples)
    mask = Mask(padding, before, after, None if is_flat else _table(longest, seen, heads))
    return mask if all(_agrees(sample, mask) for sample in samples) else None


def _table(sample: _Sample, seen: np.ndarray, heads: int) -> np.ndarray:
    reach = int(abs(sample.ahead).max())
    table = np.zeros((heads, 2 * reach + 1), np.float32)
    shape = (len(seen), heads, *sample.ahead.shape)
    for bias, known in zip(np.broadcast_to(sample.bias, shape), np.broadcast_to(seen, shape)):
        table[:, sample.ahead[known[0]] + reach] = bias[:, known[0]]
    while table.shape[1] > 1 and np.array_equal(table[:, [0, -1]], table[:, [1, -2]]):  # bucketed tables level off
        table = table[:, 1:-1]
    return table


def _agrees(sample: _Sample, mask: Mask) -> bool:
    visible = sample.real_key & ((mask.before < 0) | (-sample.ahead <= mask.before))
    visible = visible & ((mask.after < 0) | (sample.ahead <= mask.after))
    bias: np.ndarray | float = 0.0
    if mask.relative is not None:
        reach = mask.relative.shape[1] // 2
        bias = mask.relative[:, np.clip(sample.ahead, -reach, reach) + reach]
    with np.errstate(all="ignore"):
        same = (visible == sample.visible) & (~visible | (abs(sample.bias - bias) <= _ZERO))
    # Exporters disagree on what a padded query gives when it has no key to see.
    counts = sample.real_query | (visible.any(-1, keepdims=True) & sample.visible.any(-1, keepdims=True))
    return bool((same | ~counts).all())


def padding_of(graph: Graph, mask: gs.Tensor) -> Padding | None:
    """The input that a fused node's key mask stands for."""
    for padding in paddings(graph, graph.shapes(mask)) if not graph.is_activation(mask) else ():
        if all(np.array_equal(probe.value(mask) != 0, real_at(graph, probe, padding)) for probe in graph.probes):
            return padding
    return None
