"""Optimize with `--quantize`, or from a source that is quantized already."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import msgspec

from trtfuse.passes.ir.signature import Padding

from ..compiler.pipeline import finish, fuse, narrow, unpad
from ..compiler.stages import Unpadded
from ..errors import CheckFailed, Unsupported
from ..formats.metadata import read_metadata
from ..formats.report import Report
from ..onnx_model.light_model import LightModel
from ..options import Settings
from ..precision.planning import Plan, plan_quantization
from ..result import Result
from ..verification.compare import limit_for
from ..verification.eight_bits import START_FROM_FLOAT, losses_to_record, verify_quantized, with_first_step
from ..verification.loss import LIMIT
from ..verification.reference import Reference
from ..verification.tolerance import TOLERANCE
from .graph_check import graph_subject
from .verified import Optimized, compile_and_verify

logger = logging.getLogger(__name__)


def quantize_and_verify(model: LightModel, settings: Settings, paddings: Sequence[Padding]) -> Optimized:
    """The graph is verified as usual first, and then again by its loss once it is in 8 bits."""
    settings.progress("Fusing", 0, 0)
    unpadded = unpad(fuse(model, settings, paddings=paddings), settings)
    source, first_step = unpadded.fused.source, None
    if settings.verify:
        usual = limit_for(source, settings.precision or source.precision, None)
        # A tolerance is one for the loss. One that is no stricter than the default also serves for half precision.
        tolerance = settings.tolerance if (settings.tolerance or 0) >= LIMIT and usual > TOLERANCE["fp32"] else None
        unrounded = compile_and_verify(model, replace(settings, tolerance=tolerance, dump=None), paddings)
        settings, first_step = replace(settings, keep_fp32=unrounded.settings.keep_fp32), unrounded.result.report
        del unrounded
    plan = plan_quantization(unpadded, settings)
    try:
        return _quantized(unpadded, plan, settings, first_step)
    except CheckFailed as error:
        if plan.loss > (settings.tolerance or LIMIT):  # as much as may be is left out already
            raise
        logger.info("leaving more projections out, since %s", error)
    unpadded = unpad(fuse(model, settings, paddings=paddings), settings)
    return _quantized(unpadded, plan_quantization(unpadded, settings, failed=plan), settings, first_step)


def _quantized(unpadded: Unpadded, plan: Plan, settings: Settings, first_step: Report | None) -> Optimized:
    """`first_step` is the report of the verified graph without 8 bits."""
    settings.progress("Quantizing", 0, 0)
    compiled = finish(narrow(unpadded, settings, recipes=plan.recipes), settings)
    source, report, metadata = compiled.source, compiled.report, compiled.metadata
    assert report.quantization is not None
    report.quantization = replace(
        report.quantization, from_source=False, calibrated_on=plan.calibrated_on, left_out=plan.left_out
    )
    if first_step:
        settings.progress("Measuring the loss", 0, 0)
        subject = graph_subject(compiled, compiled.model, settings)
        found = verify_quantized(Reference(source), subject, settings.tolerance)
        report.verification = with_first_step(found, first_step.verification)
        report.notes = first_step.notes or report.notes
        metadata = msgspec.structs.replace(metadata, losses=losses_to_record(found))
        metadata.write(compiled.model.proto)
    result = Result(compiled.model, report)
    return Optimized(result, metadata, source, compiled.suits_packed_attention, settings, plan.recipes)


def from_quantized_source(model: LightModel, settings: Settings, paddings: Sequence[Padding]) -> Optimized:
    earlier = read_metadata(model.proto)
    if settings.quantize and not (earlier and earlier.quantize == settings.quantize):
        raise Unsupported("the model is quantized already; leave out --quantize to keep that, or give the float model")
    try:
        optimized = compile_and_verify(model, settings, paddings)
    except CheckFailed as error:
        # In fp32 and with its padding, a source can also keep every quantizer, and be compared with no loss.
        if settings.varlen != "off" or settings.precision not in (None, "fp32") or "quantizers" in settings.skip:
            raise
        untouched = replace(settings, skip=(*settings.skip, "quantizers", "fully-connected"))
        try:
            optimized = compile_and_verify(model, untouched, paddings)
        except CheckFailed:
            raise error from None
        optimized.result.report.notes.append(f"every quantizer stays where it was, since otherwise {error}")
    verification = optimized.result.report.verification
    if verification and verification.eight_bits and (loss := verification.eight_bits.source_loss or 0) > LIMIT:
        note = f"the source's own rounding of activations loses {loss:.2g}; to lose less, {START_FROM_FLOAT}"
        optimized.result.report.notes.append(note)
    return optimized
