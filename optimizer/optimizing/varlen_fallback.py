"""`varlen="auto"`: pack the inputs, and start again with padding if anything about the packed result fails."""

import logging
from collections.abc import Callable
from dataclasses import replace

from ..compiler.caveats import KEEPS_PADDING
from ..compiler.pipeline import fuse
from ..errors import Error, SlowerIn8Bits
from ..formats.metadata import read_metadata
from ..onnx_model.light_model import LightModel
from ..onnx_model.quantizers import is_quantized
from ..options import Settings
from ..result import Result

logger = logging.getLogger(__name__)


def packed_if_possible(source: LightModel, settings: Settings, make: Callable[[Settings], Result]) -> Result:
    """What `make` gives for these settings. If "auto" keeps the padding, the report says why."""
    if settings.varlen != "auto":
        return make(settings)
    if (earlier := read_metadata(source.proto)) and earlier.varlen != "off":  # there is no way back to padding
        return make(replace(settings, varlen=earlier.varlen))
    if settings.tokens:  # only packed inputs have that axis
        return make(replace(settings, varlen="packed"))
    try:
        return make(settings)
    except SlowerIn8Bits:  # padding could win only by being slower without them too
        raise
    except Error as error:
        # A quantized source has one more way to pass, which is open only with varlen off.
        if not (is_quantized(source) or _would_pack(source, settings)):
            raise
        logger.info("starting again with padding, since %s", error)
        failure = str(error)
    result = make(replace(settings, varlen="off"))
    report = result.report
    report.varlen_applies, report.varlen_obstacle = False, report.varlen_obstacle or failure
    report.notes.append(KEEPS_PADDING + report.varlen_obstacle)
    return result


def _would_pack(source: LightModel, settings: Settings) -> bool:
    return fuse(source, replace(settings, dump=None, max_length=None)).packs_by_default
