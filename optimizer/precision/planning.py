"""Measure each projection's share of the loss, and leave the worst few out of 8 bits."""

import logging
from collections.abc import Callable, Collection
from typing import NamedTuple

from trtfuse.passes.lower.quantize import Recipe, layer_projections

from ..compiler.narrowing import names_matching
from ..compiler.stages import Unpadded
from ..errors import Unsupported
from ..formats.report import LeftOut
from ..onnx_model.cpu_runner import RunFailed
from ..options import Progress, Settings
from ..verification.compare import in_results_form
from ..verification.loss import LIMIT, LossMeter
from ..verification.outputs import Expected
from ..verification.reference import Reference
from .calibration import calibrate, calibration_data, first_tokens
from .switchboard import Switchboard

logger = logging.getLogger(__name__)

_TOKENS = 640  # on which each projection is measured
# Each stage is a loss to reach, as a part of the limit, and the share of the weights that may be left out for it.
# The first is a cosine of about 0.998. To aim lower is costly, since a CPU multiplies floats at a third of the speed.
_STAGES = ((0.6, 0.1), (0.8, 0.5))
_STRICTER = 0.75  # times the loss of a plan that failed on other inputs, which is the next plan's limit


class Plan(NamedTuple):
    recipes: list[Recipe | None]  # for each of the `layer_projections`
    left_out: list[LeftOut]
    calibrated_on: str | None
    loss: float  # on the calibration data
    measured: dict[frozenset[int], float]  # the loss with each set of projections that was tried


def plan_quantization(unpadded: Unpadded, settings: Settings, failed: Plan | None = None) -> Plan:
    """It leaves the graph as it is. After a plan that `failed` verification, it leaves more projections out."""
    graph, source = unpadded.fused.graph, unpadded.fused.source
    projections, data = layer_projections(graph), calibration_data(source)
    if not projections or settings.quantize is None:
        raise Unsupported("there is nothing to quantize, since no projection was fused; `trtfuse explain` says why")
    in_fp32 = names_matching(graph, settings.keep_fp32)
    sizes = {index: own.size for index, own in enumerate(projections) if own.name not in in_fp32}
    settings.progress("Calibrating", 0, 0)
    try:
        recipes = calibrate(graph, source, projections, data, settings.quantize, settings.precision or source.precision)
        board, reference = Switchboard(graph, source.model, projections, recipes), Reference(source)
        feeds = first_tokens(data, source, _TOKENS)
        trials = [Expected(reference, unpadded.interface, feed, reference.run(feed), is_half=True) for feed in feeds]
    except RunFailed as error:
        raise Unsupported(f"cannot quantize, since the model does not run here: {error}; try --samples") from None

    measured = dict(failed.measured) if failed else {}

    def loss_with(quantized: Collection[int]) -> float:
        if (key := frozenset(quantized)) not in measured:
            meter = LossMeter()
            for trial in trials:
                meter.add(trial, board.run(in_results_form(unpadded.interface, trial.feed), quantized))
            measured[key] = loss.mean if (loss := meter.loss()) else 0
        return measured[key]

    limit = _STRICTER * failed.loss if failed else settings.tolerance or LIMIT
    shares = worst_few(sizes, loss_with, limit, settings.progress)
    left_out = [LeftOut(projections[index].name, share) for index, share in shares.items()]
    left_out += [LeftOut(own.name, None) for index, own in enumerate(projections) if index not in sizes]
    chosen = [recipe if index in sizes and index not in shares else None for index, recipe in enumerate(recipes)]
    if not any(chosen):
        raise Unsupported("there is nothing to quantize, since every projection is kept in fp32")
    return Plan(chosen, left_out, data.name, loss_with(sizes.keys() - shares.keys()), measured)


def worst_few(
    sizes: dict[int, int], loss_with: Callable[[Collection[int]], float], limit: float, progress: Progress
) -> dict[int, float]:
    """The projections to leave out, each with its share of the loss. Squares of independent errors add up."""
    loss, total = loss_with(sizes), sum(sizes.values())
    logger.info("with every projection in 8 bits, the loss is %.3g", loss)
    if loss <= _STAGES[0][0] * limit:
        return {}
    squares = {}
    for done, index in enumerate(sizes):
        progress("Measuring each projection", done, len(sizes))
        squares[index] = min(loss_with([index]), 1e3) ** 2
    shares = {index: square / (sum(squares.values()) or 1) for index, square in squares.items()}
    left_out: dict[int, float] = {}
    for aim, budget in _STAGES:
        for index in sorted(sizes, key=lambda index: shares[index] / sizes[index], reverse=True):
            fits = sum(sizes[other] for other in (*left_out, index)) <= budget * total
            is_worth_it = loss > limit * _STAGES[-1][0] or shares[index] >= sizes[index] / total
            if loss > aim * limit and index not in left_out and fits and is_worth_it:
                left_out[index] = shares[index]
                loss = loss_with(sizes.keys() - left_out.keys())
                logger.info("with %d projections left out, the loss is %.3g", len(left_out), loss)
    return left_out
