"""What to try after an attempt has failed.

Each remedy returns the next attempt, or None if it does not apply. One that knows more about the failure raises a
better error, which the remedies after it get instead.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..compiler.stages import Attempt, Lowered, PrecisionPlan, Unpadded
from ..errors import BuildFailed, CheckFailed, Error, Unsupported
from ..onnx_model.quantizers import is_quantized
from ..options import Progress
from ..verification.compare import Mismatch
from ..verification.loss import LIMIT
from ..verification.tolerance import TOLERANCE
from .candidates import PLAIN, engine_name, engines_after, for_engines
from .fp32_nodes import nodes_to_keep_in_fp32

logger = logging.getLogger(__name__)

FAILURES = (BuildFailed, CheckFailed)  # after one of these, another engine may still work


@dataclass(frozen=True)
class Failure:
    error: Error
    first: Attempt  # which the loop began with
    attempt: Attempt
    # What the stages before the error gave
    unpadded: Unpadded | None
    plan: PrecisionPlan | None
    lowered: Lowered | None
    is_of_engine: bool  # whether the graph has passed
    progress: Progress

    @property
    def graph_differs(self) -> bool:
        return isinstance(self.error, CheckFailed) and not self.is_of_engine

    @property
    def source_is_quantized(self) -> bool:
        return self.unpadded is not None and is_quantized(self.unpadded.source.model)


def remedy(failure: Failure) -> Attempt:
    """The remedy that gives up the least comes first. Raises if none applies."""
    logger.info("the attempt failed: %s", failure.error)
    for mend in (
        _keep_nodes_in_fp32,
        _leave_more_out_of_8_bits,
        _keep_every_quantizer,
        _use_full_masks,
        _take_next_engine,
        _take_next_precision,
        _keep_padding,
    ):
        try:
            if retry := mend(failure):
                logger.info("trying again, to %s", mend.__name__.replace("_", " ").strip())
                return retry
        except Error as better:
            failure = replace(failure, error=better)
    raise failure.error from None


def _keep_nodes_in_fp32(failure: Failure) -> Attempt | None:
    error, attempt, unpadded, plan = failure.error, failure.attempt, failure.unpadded, failure.plan
    if not isinstance(error, Mismatch) or unpadded is None or plan is None or plan.eight_bits:
        return None
    if attempt.precision == "fp32":
        raise CheckFailed(f"{error}; --skip can leave out the pass at fault")
    attempt = replace(attempt, mismatches=(*attempt.mismatches, error))
    return replace(attempt, found_fp32=nodes_to_keep_in_fp32(unpadded, plan, attempt, failure.progress))


def _leave_more_out_of_8_bits(failure: Failure) -> Attempt | None:
    attempt, eight_bits = failure.attempt, failure.plan and failure.plan.eight_bits
    if not (eight_bits and failure.graph_differs) or attempt.loss_limit is not None:
        return None
    if eight_bits.loss > (attempt.tolerance or LIMIT):  # as much as may be is left out already
        return None
    return replace(attempt, loss_limit=0.75 * eight_bits.loss)


def _keep_every_quantizer(failure: Failure) -> Attempt | None:
    """In fp32 and with its padding, a quantized source can then be compared with no loss."""
    attempt = failure.attempt
    if not (failure.graph_differs and failure.source_is_quantized):
        return None
    if attempt.quantizers_failure:
        raise CheckFailed(attempt.quantizers_failure)
    if attempt.varlen != "off" or attempt.precision != "fp32" or "quantizers" in attempt.skip:
        return None
    skip = (*attempt.skip, "quantizers", "fully-connected")
    return replace(attempt, skip=skip, quantizers_failure=str(failure.error))


def _use_full_masks(failure: Failure) -> Attempt | None:
    """TensorRT's headers do not promise to broadcast a mask over the queries."""
    has_key_masks = failure.lowered is not None and failure.lowered.engine_form == "key mask"
    if not (has_key_masks and failure.is_of_engine and isinstance(failure.error, FAILURES)):
        return None
    return replace(failure.attempt, engine_form="as verified", key_mask_failure=str(failure.error))


def _take_next_engine(failure: Failure) -> Attempt | None:
    error, attempt = failure.error, failure.attempt
    if attempt.is_plain and attempt.failed_engines:  # it only stood in, so the others' failure decides what follows
        raise _all_failed(attempt.failed_engines)
    if not attempt.engines or not isinstance(error, FAILURES):
        return None
    # The native engines share a graph, so if that differs, both have failed.
    name = engine_name(attempt, failure.lowered if failure.is_of_engine else None)
    failed = (*attempt.failed_engines, (name, type(error)(str(error))))  # a copy, which holds no frames
    others = engines_after(attempt, name)
    is_packed = failure.unpadded is not None and failure.unpadded.varlen == "packed"
    if others == (PLAIN,) and (is_packed or attempt.quantize):  # it has other inputs, or no 8 bits
        others = ()
    if not others:
        raise _all_failed(failed)
    return replace(for_engines(attempt, others), failed_engines=failed)


def _all_failed(engines: Sequence[tuple[str, Error]]) -> Error:
    """The last failure, followed by the earlier ones that differ from it."""
    *earlier, (_, last) = engines
    others = [f"; before that, for the {name}, {error}" for name, error in earlier if str(error) != str(last)]
    return type(last)(f"{last}{''.join(others)}")


def _take_next_precision(failure: Failure) -> Attempt | None:
    """For precision "auto": fp16, then bf16, then fp32. A build that fails is not put down to fp16."""
    error, attempt = failure.error, failure.attempt
    if attempt.precision_reason is None or attempt.is_rival:
        return None
    varlen = "off" if attempt.packing_failure else failure.first.varlen  # not the attempt's, which may be the plain one
    afresh = replace(failure.first, varlen=varlen, packing_failure=attempt.packing_failure)
    advice = "for more speed, --precision fp16 tries longer to mend that, and --tolerance accepts a larger error"

    if attempt.precision == "fp16" and isinstance(error, CheckFailed):
        afresh = replace(afresh, fp16_failure=str(error))
        if attempt.quantize or failure.source_is_quantized:  # its tolerance is one for the loss, and so is no test
            return replace(afresh, precision="fp32", keep_fp32=(), precision_reason=f"in fp16 {error}; {advice}")
        # bf16 is as fast, and has the range that fp16 lacks. It rounds more coarsely, which must not be why it passes.
        tolerance, reason = attempt.tolerance or TOLERANCE["fp16"], f"it verifies at fp16's limit, and in fp16 {error}"
        return replace(afresh, precision="bf16", tolerance=tolerance, fp32_search="off", precision_reason=reason)
    if attempt.precision == "bf16" and isinstance(error, (*FAILURES, Unsupported)):
        reason = f"in fp16 {attempt.fp16_failure}; bf16 did not pass at that limit either; {advice}"
        afresh = replace(afresh, fp16_failure=attempt.fp16_failure)
        return replace(afresh, precision="fp32", keep_fp32=(), precision_reason=reason)
    if attempt.precision == "fp32" and isinstance(error, BuildFailed | Unsupported):
        raise CheckFailed(f"{attempt.fp16_failure}; that was in fp16, and in fp32 {error}")
    return None


def _keep_padding(failure: Failure) -> Attempt | None:
    """For varlen "auto": start again with padding, if anything about the packed result fails."""
    attempt, unpadded = failure.attempt, failure.unpadded
    if failure.first.varlen != "auto" or attempt.packing_failure or attempt.is_rival:
        return None
    # A quantized source has one more way to pass, which is open only with varlen off.
    if unpadded and unpadded.varlen != "packed" and not failure.source_is_quantized:
        return None
    return replace(failure.first, varlen="off", packing_failure=str(failure.error))
