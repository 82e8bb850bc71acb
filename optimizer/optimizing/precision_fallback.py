"""`precision="auto"`: take the fastest precision that verifies."""

import logging
from collections.abc import Callable
from dataclasses import replace

from ..errors import BuildFailed, CheckFailed, Unsupported
from ..onnx_model.light_model import LightModel
from ..onnx_model.quantizers import is_quantized
from ..options import Settings
from ..result import Result
from ..verification.tolerance import TOLERANCE

logger = logging.getLogger(__name__)


def in_fastest_precision(source: LightModel, settings: Settings, make: Callable[[Settings], Result]) -> Result:
    """What `make` gives for these settings. With "auto", the report says why it has its precision."""
    if settings.precision != "auto":
        return make(settings)
    try:
        result = make(replace(settings, precision="fp16", fp32_search="if promising"))
    except CheckFailed as error:
        logger.info("trying other precisions, since in fp16 %s", error)
        failure = error
    else:
        verdict = "it verifies" if settings.verify else "nothing was to be verified"
        result.report.precision_reason = f"it is the fastest, and {verdict}"
        return result
    reason = f"in fp16 {failure}"

    # bf16 is as fast, and has the range that fp16 lacks. It rounds more coarsely, which must not be why it passes.
    if not (settings.quantize or is_quantized(source)):  # there, the tolerance is one for the loss
        tolerance = settings.tolerance or TOLERANCE["fp16"]
        try:
            result = make(replace(settings, precision="bf16", tolerance=tolerance, fp32_search="off"))
        except (CheckFailed, BuildFailed, Unsupported) as error:
            logger.info("trying fp32, since in bf16 %s", error)
            reason += "; bf16 did not pass at that limit either"
        else:
            result.report.precision_reason = f"it verifies at fp16's limit, and {reason}"
            return result

    try:
        result = make(replace(settings, precision="fp32", keep_fp32=()))
    except (BuildFailed, Unsupported) as error:
        raise CheckFailed(f"{failure}; that was in fp16, and in fp32 {error}") from None
    advice = "for more speed, --precision fp16 tries longer to mend that, and --tolerance accepts a larger error"
    result.report.precision_reason = f"{reason}; {advice}"
    return result
