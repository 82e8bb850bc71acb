"""Optimize with `--quantize`, or from a source that is quantized already."""

from collections.abc import Sequence
from dataclasses import replace

from trtfuse.passes.ir.signature import Padding

from ..compiler.pipeline import finish, fuse, narrow, unpad
from ..errors import CheckFailed, Unsupported
from ..formats.metadata import read_metadata
from ..onnx_model.light_model import LightModel
from ..options import Settings
from ..quantizing.planning import plan_quantization
from ..result import Result
from ..verification.compare import limit_for
from ..verification.eight_bits import START_FROM_FLOAT, losses_to_record, verify_quantized, with_first_step
from ..verification.loss import LIMIT
from ..verification.reference import Reference
from ..verification.tolerance import TOLERANCE
from .graph_check import graph_subject
from .verified import Optimized, compile_and_verify


def quantize_and_verify(model: LightModel, settings: Settings, paddings: Sequence[Padding]) -> Optimized:
    """The graph is verified as usual first, and then again by its loss once it is in 8 bits."""
    settings.progress("Fusing", 0, 0)
    unpadded = unpad(fuse(model, settings, paddings=paddings), settings)
    source, first_step, notes = unpadded.fused.source, None, []
    if settings.verify:
        usual = limit_for(source, settings.precision or source.precision, None)
        # A tolerance is one for the loss. One that is no stricter than the default also serves for half precision.
        tolerance = settings.tolerance if (settings.tolerance or 0) >= LIMIT and usual > TOLERANCE["fp32"] else None
        unrounded = compile_and_verify(model, replace(settings, tolerance=tolerance, dump=None), paddings)
        settings = replace(settings, keep_fp32=unrounded.settings.keep_fp32)
        first_step, notes = unrounded.result.report.verification, unrounded.result.report.notes
        del unrounded
    plan = plan_quantization(unpadded, settings)
    settings.progress("Quantizing", 0, 0)
    compiled = finish(narrow(unpadded, settings, recipes=plan.recipes), settings)
    report, metadata = compiled.report, compiled.metadata
    assert report.quantization is not None
    report.notes = notes or report.notes
    report.quantization = replace(
        report.quantization, from_source=False, calibrated_on=plan.calibrated_on, left_out=plan.left_out
    )
    if settings.verify:
        settings.progress("Measuring the loss", 0, 0)
        subject = graph_subject(compiled, compiled.model, settings)
        found = verify_quantized(Reference(source), subject, settings.tolerance)
        report.verification = with_first_step(found, first_step)
        metadata = replace(metadata, losses=losses_to_record(found))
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
