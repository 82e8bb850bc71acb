"""Compile a model with the settings as they are, and verify the graph."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import msgspec

from trtfuse.passes.ir.signature import Padding
from trtfuse.passes.lower.quantize import Recipe
from trtfuse.plugins.ops.base import DOMAIN

from ..compiler.pipeline import compile_model
from ..compiler.stages import Compiled, Source
from ..errors import CheckFailed
from ..formats.metadata import Metadata
from ..onnx_model.light_model import LightModel
from ..options import Settings
from ..result import Result
from ..runtime.backends.ort import ExactGraph
from ..verification.compare import Mismatch
from ..verification.reference import Reference
from .fp32_fallback import with_nodes_in_fp32
from .graph_check import verify_graph
from .library_check import with_library_check

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Optimized:
    """A `Result`, with what is needed to build, verify and serve it. The graph and its weights are not kept."""

    result: Result
    metadata: Metadata
    source: Source
    suits_packed_attention: bool
    settings: Settings  # with the nodes that had to stay in fp32
    recipes: Sequence[Recipe | None] = ()


def compile_and_verify(model: LightModel, settings: Settings, paddings: Sequence[Padding]) -> Optimized:
    settings.progress("Fusing", 0, 0)
    compiled = compile_model(model, settings, paddings=paddings)
    result = compiled.model
    if (earlier := compiled.source.earlier) and _asks_nothing_new(compiled, settings):
        if earlier.is_upgraded:  # it is written anew, with the same weights and so the same losses
            msgspec.structs.replace(compiled.metadata, losses=earlier.losses).write(result.proto)
        else:
            logger.info("the model is already optimized with these settings, so it stays as it is")
            result, compiled.report.nodes_after = model, compiled.report.nodes_before
    if settings.verify:
        settings.progress("Verifying", 0, 0)
        reference = Reference(compiled.source)
        try:
            compiled.report.verification = verify_graph(reference, compiled, result, settings)
        except Mismatch as mismatch:
            if compiled.report.precision == "fp32":
                raise CheckFailed(f"{mismatch}; --skip can leave out the pass at fault") from None
            compiled, kept = with_nodes_in_fp32(reference, settings, paddings, compiled.peaks, mismatch)
            result, settings = compiled.model, replace(settings, keep_fp32=(*settings.keep_fp32, *kept))
        if (found := compiled.report.verification) and model.answers:
            backend = ExactGraph(result, compiled.metadata)
            compiled.report.verification = with_library_check(found, model.answers, backend)
    return Optimized(
        Result(result, compiled.report), compiled.metadata, compiled.source, compiled.suits_packed_attention, settings
    )


def _asks_nothing_new(compiled: Compiled, settings: Settings) -> bool:
    """Whether the source is trtfuse's own output, and was made with the same settings."""
    earlier, now = compiled.source.earlier, compiled.metadata
    if earlier is None or settings.keep_fp32 or settings.samples or settings.before or settings.after:
        return False
    if earlier.text != now.text:
        return False
    if (earlier.precision, earlier.varlen, earlier.target) != (now.precision, now.varlen, now.target):
        return False
    nodes = compiled.source.model.proto.graph.node
    is_jit = any(attribute.name == "aot" and not attribute.i for node in nodes for attribute in node.attribute)
    fused = sum(node.domain == DOMAIN for node in nodes)
    return is_jit == settings.jit and (now.target == "native" or fused >= sum(compiled.report.counts.values()))
