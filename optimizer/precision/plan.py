"""Make the `PrecisionPlan` of one attempt."""

from dataclasses import dataclass, field

from ..compiler.stages import Attempt, PrecisionPlan, Ranges, Unpadded
from ..options import Progress
from .eight_bits import Calibration, calibrate_projections, plan_eight_bits
from .ranges import measure_ranges


@dataclass
class Measurements:
    """What has been measured on one unpadded graph. Running it is slow, so its attempts share these."""

    ranges: Ranges | None = None
    calibrations: dict[tuple[str, str], Calibration] = field(default_factory=dict)  # by format and precision


def plan_precision(unpadded: Unpadded, attempt: Attempt, measured: Measurements, progress: Progress) -> PrecisionPlan:
    keep_fp32 = (*attempt.keep_fp32, *attempt.found_fp32)
    ranges = Ranges()
    if attempt.precision == "fp16":  # bf16 has fp32's range
        measured.ranges = ranges = measured.ranges or measure_ranges(unpadded)

    eight_bits = None
    if attempt.quantize and not attempt.awaits_8_bits:
        key = attempt.quantize, attempt.precision
        if key not in measured.calibrations:
            progress("Calibrating", 0, 0)
            measured.calibrations[key] = calibrate_projections(unpadded, attempt.quantize, attempt.precision)
        limit = attempt.loss_limit or attempt.tolerance
        eight_bits = plan_eight_bits(unpadded, measured.calibrations[key], keep_fp32, limit, progress)
    return PrecisionPlan(keep_fp32, ranges, eight_bits)
