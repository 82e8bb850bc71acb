"""Choose the way to optimize a model: in floats, into 8 bits, or from a source that is in 8 bits."""

from collections.abc import Sequence

from trtfuse.passes.ir.signature import Padding

from ..formats.profiles import for_whole_texts
from ..onnx_model.light_model import LightModel
from ..onnx_model.quantizers import is_quantized
from ..options import Settings
from ..result import Result
from .eight_bits import from_quantized_source, quantize_and_verify
from .varlen_fallback import packed_if_possible
from .verified import Optimized, compile_and_verify


def optimize_graph(model: LightModel, settings: Settings) -> Result:
    """What `optimize` gives."""
    return packed_if_possible(model, settings, lambda own: optimize_model(model, own).result)


def optimize_model(model: LightModel, settings: Settings, *, paddings: Sequence[Padding] = ()) -> Optimized:
    """`paddings` is as in `fuse`. Raises `CheckFailed` if the graph differs from the source."""
    settings = for_whole_texts(settings, model.default_length)
    if is_quantized(model):
        return from_quantized_source(model, settings, paddings)
    if settings.quantize:
        return quantize_and_verify(model, settings, paddings)
    return compile_and_verify(model, settings, paddings)
