"""Verify a result that rounds activations to 8 bits.

A change in a value's last bit can flip its code, and flips spread from layer to layer, so no tight tolerance can hold.
There are two steps: without the rounding the graph must match as usual, and with it the loss must be within a limit.
"""

import logging
from dataclasses import replace

import ml_dtypes
import numpy as np

from trtfuse.passes.lower.precision import DTYPES

from ..errors import CheckFailed, RunFailed
from ..formats.report import EightBitCheck, Verification
from ..onnx_model.cpu_runner import GraphRunner
from ..onnx_model.light_model import LightModel
from ..onnx_model.quantizers import Quantizers, integer_op
from .compare import Subject, compared_up_to, limit_for, nothing_to_compare, runs, verify_result
from .loss import LIMIT, WORST_SEQUENCE, Limit, LossMeter
from .reference import Reference
from .tolerance import MIN_COSINE
from .trials import GENERATED, RESHAPED, SAMPLES, SENTENCES

logger = logging.getLogger(__name__)

START_FROM_FLOAT = "start from the float model, with --quantize int8 or fp8"
_UNNATURAL = 2  # times the limit, for the mean on inputs other than those that the loss is stated on
_SLACK = 2  # times a known loss. Two roundings of the same values differ by up to 1.4 times the loss of one.
_COARSEST_SOURCE = (2 - 2 * MIN_COSINE) ** 0.5  # the loss at the lowest cosine that any verification accepts


def verify_quantized(reference: Reference, subject: Subject, tolerance: float | None) -> Verification:
    """The second step, for a result of `--quantize` and its float source."""
    measured, limit = _Measured(reference, subject), tolerance or LIMIT
    limits = {kind: limit if kind == measured.stated else _UNNATURAL * limit for kind in measured.losses}
    for kind, recorded in (subject.metadata.losses or {}).items():
        if kind in limits:
            limits[kind] = min(limits[kind], _SLACK * recorded + _float_limit(reference, subject))
    advice = "leave out --quantize, or accept the loss with --tolerance"
    if subject.metadata.quantize == "fp8":
        advice = f"try --quantize int8, which often loses less; or {advice}"
    if measured.stated == GENERATED:
        advice = f"real inputs often lose less, so give --samples; or {advice}"
    worst = dict.fromkeys(measured.natural, WORST_SEQUENCE * limit)
    return measured.verdict({kind: Limit.of(mean, worst.get(kind, np.inf)) for kind, mean in limits.items()}, advice)


def verify_quantized_source(
    reference: Reference, subject: Subject, result: LightModel | None, tolerance: float | None
) -> Verification:
    """For a source that has quantizers. `result` is None for an engine, whose rounding cannot be taken out.

    The loss may be as large as the source's own rounding makes it.
    """
    source, theirs = reference.source, Quantizers(reference.source.model)
    if (node := integer_op(source.model)) and not any(n.op_type == "DynamicQuantizeLinear" for n in theirs.nodes):
        return _exactly(reference, subject, tolerance, f"{node.op_type} node {node.name!r}")
    unrounded, first_step = Reference(replace(source, model=theirs.without_rounding())), None
    if result is not None:
        _require_same_scales(theirs, ours := Quantizers(result), subject.metadata.precision)
        try:
            runner = GraphRunner(ours.without_rounding())
        except RunFailed as error:
            raise CheckFailed(f"verification failed: the result does not load without its rounding: {error}") from None
        without_rounding = replace(subject, run=runner.run, run_as_loaded=None, graph=None)
        first_step = verify_result(unrounded, without_rounding, tolerance)

    measured = _Measured(reference, subject, unrounded)
    limits = {kind: _SLACK * measured.own[kind] + _float_limit(reference, subject) for kind in measured.losses}
    limits[measured.stated] = tolerance or min(limits[measured.stated], _COARSEST_SOURCE)
    raised = {kind: Limit.of(max(limit, tolerance or 0)) for kind, limit in limits.items()}
    own = f"the source's own rounding loses {measured.own[measured.stated]:.2g}"
    advice = f"{own}; {START_FROM_FLOAT}, or accept the loss with --tolerance"
    return with_first_step(measured.verdict(raised, advice), first_step)


def with_first_step(second: Verification, first: Verification | None) -> Verification:
    if first is None or second.eight_bits is None:
        return second
    both = replace(second.eight_bits, unrounded_error=first.error, unrounded_tolerance=first.tolerance)
    return replace(second, eight_bits=both, library=first.library)


def losses_to_record(found: Verification) -> dict[str, float]:
    """Those on the inputs that any later verification has too."""
    losses = found.eight_bits.losses if found.eight_bits else {}
    return {kind: float(f"{loss:.2g}") for kind, loss in losses.items() if kind != SAMPLES}


def _exactly(reference: Reference, subject: Subject, tolerance: float | None, node: str) -> Verification:
    try:
        return verify_result(reference, subject, tolerance)
    except CheckFailed as error:
        raise CheckFailed(f"{error}; the source computes on integers at {node}, so {START_FROM_FLOAT}") from None


def _float_limit(reference: Reference, subject: Subject) -> float:
    return limit_for(reference.source, subject.metadata.precision, None)


def _require_same_scales(source: Quantizers, result: Quantizers, precision: str) -> None:
    """The first step cannot see a scale that a Q and its DQ share."""
    known, info = np.array([scale for _, scale in source.scales()]), ml_dtypes.finfo(DTYPES[precision])
    for tensor, scale in result.scales():
        if not np.isclose(scale, known, rtol=float(info.eps), atol=float(info.smallest_subnormal)).any():
            raise CheckFailed(
                f"verification failed: {tensor!r} has the scale {scale:.4g}, and the source has none such"
            )


class _Measured:
    """The result's loss on each kind of input, the most natural kind first."""

    def __init__(self, reference: Reference, subject: Subject, unrounded: Reference | None = None) -> None:
        """With `unrounded`, it also measures what the source's own rounding loses."""
        meters = {kind: LossMeter() for kind in (SAMPLES, SENTENCES, RESHAPED, GENERATED)}
        loaded_meters = {kind: LossMeter() for kind in meters}
        own_meters = {kind: LossMeter() for kind in meters}
        self.subject, self.trials, self.length = subject, list[str](), 0
        text = reference.source.sentences or reference.source.samples
        for run in runs(reference, subject, is_first=lambda: not self.trials, text=text):
            meter = loaded_meters[run.trial.kind] if run.is_as_loaded else meters[run.trial.kind]
            meter.add(run.expected, run.actual, run.has_spare_rows)
            if unrounded and not run.is_as_loaded:
                own_meters[run.trial.kind].add(run.expected.in_sources_form(), unrounded.outputs(run.trial.feed))
            self.trials.append(run.where)
            self.length = max(self.length, run.length)
        self.losses = {kind: loss for kind, meter in meters.items() if (loss := meter.loss())}
        self.losses_as_loaded = {kind: loss for kind, meter in loaded_meters.items() if (loss := meter.loss())}
        self.own = {kind: loss.mean for kind, meter in own_meters.items() if (loss := meter.loss())}
        if not self.losses:
            raise nothing_to_compare()
        self.stated = next(iter(self.losses))
        # Random values stand for real ones only where there are none.
        self.natural = [kind for kind in self.losses if kind != GENERATED or kind == self.stated]

    def verdict(self, limits: dict[str, Limit], advice: str) -> Verification:
        for way, found in (("", self.losses), (", as `load` runs it", self.losses_as_loaded)):
            for kind, loss in found.items():
                logger.info("on %s%s: %s", kind, way, loss)
                if fault := loss.fault(limits[kind]):
                    raise CheckFailed(f"verification failed: {fault} on {kind}{way}; {advice}")
        higher = {
            kind: max(loss, self.losses_as_loaded.get(kind, loss), key=lambda loss: loss.mean)
            for kind, loss in self.losses.items()
        }
        loss, limit, subject = higher[self.stated], limits[self.stated], self.subject
        means = {kind: own.mean for kind, own in higher.items()}
        worst = max(own.worst for own in (*self.losses.values(), *self.losses_as_loaded.values()))
        natural = [
            found[kind] for found in (self.losses, self.losses_as_loaded) for kind in self.natural if kind in found
        ]
        return Verification(
            ran=subject.ran,
            on=subject.on,
            trials=self.trials,
            error=loss.mean,
            tolerance=limit.mean,
            cosine=min((own.lowest_cosine for own in natural if own.lowest_cosine is not None), default=1),
            min_cosine=min(limits[kind].cosine for kind in self.natural),
            compared_up_to=compared_up_to(subject, self.length),
            eight_bits=EightBitCheck(self.stated, loss.mean_cosine, means, worst, self.own.get(self.stated)),
        )
