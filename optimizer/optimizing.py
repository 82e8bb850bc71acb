"""Compile a model, and verify the compiled graph against it on the CPU."""

import contextlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from trtfuse.passes.ir.signature import Padding
from trtfuse.plugins.ops.base import DOMAIN

from .compiler.pipeline import compile_model
from .compiler.stages import Compiled, Source
from .errors import CheckFailed
from .formats.metadata import Metadata
from .formats.report import Verification
from .onnx_model.cpu_runner import GraphRunner, RunFailed
from .onnx_model.light_model import LightModel
from .options import Settings
from .result import Result
from .verification.compare import Subject, load_reference, verify_result
from .verification.quantizer_cuts import CutRunner, quantizer_inputs

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Optimized:
    """A `Result`, with what is needed to build, verify and serve it. The graph and its weights are not kept."""

    result: Result
    metadata: Metadata
    source: Source
    suits_packed_attention: bool


def optimize_model(model: LightModel, settings: Settings, *, paddings: Sequence[Padding] = ()) -> Optimized:
    """The keyword arguments are those of `compile_model`. Raises `CheckFailed` if the graph differs from the source."""
    settings.progress("Fusing", 0, 0)
    compiled = compile_model(model, settings, paddings=paddings)
    result, report = compiled.model, compiled.report
    if _asks_nothing_new(compiled, settings):
        logger.info("the model is already optimized with these settings, so it stays as it is")
        result, report.nodes_after = model, report.nodes_before
    if settings.verify:
        settings.progress("Verifying", 0, 0)
        report.verification = _verify_graph(compiled, result)
    return Optimized(Result(result, report), compiled.metadata, compiled.source, compiled.suits_packed_attention)


def _verify_graph(compiled: Compiled, result: LightModel) -> Verification:
    source, graph, report = compiled.source, compiled.graph, compiled.report
    reference = load_reference(source)
    try:
        runner = GraphRunner(result)
    except RunFailed as error:
        raise CheckFailed(f"verification failed: the result does not load: {error}") from None
    subject = Subject(
        run=runner.run,
        ran="graph",
        on=runner.name,
        precision=report.precision,
        packing=graph.packing,
        longest=report.longest,
    )
    try:
        return verify_result(source, reference, replace(subject, graph=graph))
    except CheckFailed:
        if subject.precision == "fp32" and not subject.packing and quantizer_inputs(graph, source.model):
            with contextlib.suppress(CheckFailed, RunFailed):  # the first failure is the more useful one
                pieces = CutRunner(graph, source.model)
                return verify_result(source, reference, replace(subject, run=pieces.run, on=pieces.name))
        raise


def _asks_nothing_new(compiled: Compiled, settings: Settings) -> bool:
    """Whether the source is trtfuse's own output, and was made with the same settings."""
    earlier, now = compiled.source.earlier, compiled.metadata
    if earlier is None or settings.keep_fp32 or settings.samples or settings.before or settings.after:
        return False
    if (earlier.precision, earlier.varlen, earlier.target) != (now.precision, now.varlen, now.target):
        return False
    if earlier.interface.free_axes != now.interface.free_axes:  # an earlier release recorded them only for engines
        return False
    nodes = compiled.source.model.proto.graph.node
    is_jit = any(attribute.name == "aot" and not attribute.i for node in nodes for attribute in node.attribute)
    fused = sum(node.domain == DOMAIN for node in nodes)
    return is_jit == settings.jit and (now.target == "native" or fused >= sum(compiled.report.counts.values()))
