"""Give each projection a recipe, from its inputs on real data. Padding is never looked at."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trtfuse.passes.ir.graph import Graph
from trtfuse.passes.ir.signature import BATCH
from trtfuse.passes.lower.quantize import Projection, Recipe, codes_of

from ..compiler.emit import export_taps
from ..compiler.samples import Feed, sentence_batches
from ..compiler.stages import Source
from ..onnx_model.cpu_runner import GraphRunner
from ..text.sentences import CALIBRATION_SENTENCES
from ..verification.divergence import real_rows
from ..verification.trials import SAMPLES, SENTENCES

_MOST_BATCHES = 16
_ROWS = 192  # of a projection's input, on which smoothing is tried
_HEADROOM = 4  # over the largest input seen. FP8 is a floating type, so it costs only the smallest values.
_STRENGTHS = (0.5, 0.7)  # how much of a channel's magnitude smoothing moves into the weights


class Data(NamedTuple):
    feeds: list[Feed]
    name: str | None  # None if they are generated


def calibration_data(source: Source) -> Data:
    """Half of the samples, and other sentences than verification's, so that the loss is measured on new text too."""
    signature = source.signature
    samples = source.samples[::2][:_MOST_BATCHES]
    text = source.text if source.shortest <= 16 else None  # else the source takes only certain lengths
    sentences = sentence_batches(signature, text, source.takes_pairs, CALIBRATION_SENTENCES) if text else []
    if samples or sentences:
        names = [name for name, feeds in ((SAMPLES, samples), (SENTENCES, sentences)) if feeds]
        return Data([*samples, *sentences], " and ".join(names))
    sizes = signature.sizes(16, max(19, source.shortest))
    return Data([signature.feed(sizes, signature.usual_pattern, seed=100)], None)


def first_tokens(data: Data, source: Source, tokens: int) -> list[Feed]:
    """The first rows of the data, up to about that many tokens."""
    signature, feeds = source.signature, []
    axes = {spec.name: spec.dims.index(BATCH) for spec in signature.inputs if BATCH in spec.dims}
    for feed in data.feeds:
        real = signature.real(feed)
        lengths = np.full(1, tokens) if real is None else real.sum(1)
        if axes and (rows := int(np.searchsorted(lengths.cumsum(), tokens)) + 1) < len(lengths):
            feed = feed | {name: feed[name].take(range(rows), axis) for name, axis in axes.items()}
        feeds.append(feed)
        if (tokens := tokens - int(lengths.sum())) <= 0:
            break
    return feeds


def calibrate(
    graph: Graph, source: Source, projections: Sequence[Projection], data: Data, format: str, precision: str
) -> list[Recipe]:
    """Generated ids do not show a model's outliers, so without real data each token gets a scale of its own."""
    if data.name is None:
        return [Recipe(format, precision) for _ in projections]
    inputs = _inputs(graph, source, projections, data.feeds)
    if format == "fp8":
        return [Recipe(format, precision, input_peak=_HEADROOM * float(peaks.max())) for peaks, _ in inputs]
    return [_smoothed(projection.weight.values, *own, precision) for projection, own in zip(projections, inputs)]


def _inputs(
    graph: Graph, source: Source, projections: Sequence[Projection], feeds: Sequence[Feed]
) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each projection: the largest magnitude in each channel of its input, and some of the rows."""
    names = [[f"trtfuse.input{i}.{j}" for j in range(len(own.nodes))] for i, own in enumerate(projections)]
    taps = {name: node.inputs[0] for own, p in zip(names, projections) for name, node in zip(own, p.nodes)}
    runner, rng = GraphRunner(export_taps(graph, source.model, taps)), np.random.default_rng(0)
    peaks = [np.zeros(len(projection.weight.values), np.float32) for projection in projections]
    some_rows: list[list[np.ndarray]] = [[] for _ in projections]
    for feed in feeds:
        found, real = runner.run(graph.packing.pack(feed) if graph.packing else feed), source.signature.real(feed)
        for index, own in enumerate(names):
            rows = np.concatenate([_token_rows(found[name], real) for name in own])
            rows = rows[np.isfinite(rows).all(1)]
            peaks[index] = np.maximum(peaks[index], abs(rows).max(0, initial=0))
            some_rows[index].append(rows[rng.permutation(len(rows))[: -(-_ROWS // len(feeds))]])
    return [(own, np.concatenate(rows)) for own, rows in zip(peaks, some_rows)]


def _token_rows(x: np.ndarray, real: np.ndarray | None) -> np.ndarray:
    if real is not None and x.ndim == 2 and len(x) == real.size:  # padded rows, flattened
        x = x.reshape(*real.shape, -1)
    return (real_rows(x, real) if x.ndim > 2 else x).reshape(-1, x.shape[-1])


def _smoothed(weight: np.ndarray, peaks: np.ndarray, rows: np.ndarray, precision: str) -> Recipe:
    """A few channels of x are far larger than the rest, and leave those few codes. Smoothing shrinks them, and grows
    their rows of the weight to match. It is kept only where it lowers the product's error.
    """
    recipes, heights = [Recipe("int8", precision)], abs(weight).max(1)
    if not (peaks.any() and heights.any()):
        return recipes[0]
    # A channel that is silent on this data need not be on other data.
    peaks, heights = (np.maximum(x, 0.25 * x.mean()) for x in (peaks, heights))
    for strength in _STRENGTHS:
        factors = heights ** (1 - strength) / peaks**strength
        recipes.append(Recipe("int8", precision, smoothing=factors / factors.max()))
    exact = rows @ weight

    def error(recipe: Recipe) -> float:
        stored = recipe.operands(weight)
        smooth = rows * stored["smoothing"]
        steps = np.maximum(abs(smooth).max(1, keepdims=True), 1e-30) * stored["input_scale"]
        product = (codes_of(smooth / steps, "int8") * steps) @ stored["weight"].astype(np.float32)
        return float(((product * stored["weight_scale"] - exact) ** 2).sum())

    return min(recipes, key=error)
