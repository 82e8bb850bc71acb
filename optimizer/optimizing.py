"""Compile a model, and verify the compiled graph against it on the CPU."""

import contextlib
import itertools
import logging
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace

from trtfuse.passes.ir.signature import Padding
from trtfuse.plugins.ops.base import DOMAIN

from .compiler.narrowing import names_matching, narrowed_names
from .compiler.pass_list import PASS_NAMES
from .compiler.pipeline import compile_model, finish, fuse, narrow, unpad
from .compiler.stages import Compiled, Peaks, Source
from .errors import CheckFailed
from .formats.metadata import Metadata
from .formats.profiles import ProfileSpec, for_whole_texts
from .formats.report import Verification
from .onnx_model.cpu_runner import GraphRunner, RunFailed
from .onnx_model.light_model import LightModel
from .options import Settings
from .result import Result
from .verification.compare import Mismatch, Subject, in_results_form, limit_for, verify_result
from .verification.fp32_search import fewest_that_pass
from .verification.quantizer_cuts import CutRunner, quantizer_inputs
from .verification.reference import Reference
from .verification.unread_inputs import require_inputs_read

logger = logging.getLogger(__name__)

_ROUNDS = 3
_MARGIN = 0.6  # of the tolerance, which the search aims for so that other inputs pass too


@dataclass(frozen=True)
class Optimized:
    """A `Result`, with what is needed to build, verify and serve it. The graph and its weights are not kept."""

    result: Result
    metadata: Metadata
    source: Source
    suits_packed_attention: bool


def optimize_model(model: LightModel, settings: Settings, *, paddings: Sequence[Padding] = ()) -> Optimized:
    """`paddings` is as in `fuse`. Raises `CheckFailed` if the graph differs from the source."""
    settings = for_whole_texts(settings, model.default_length)
    settings.progress("Fusing", 0, 0)
    compiled = compile_model(model, settings, paddings=paddings)
    result = compiled.model
    if _asks_nothing_new(compiled, settings):
        logger.info("the model is already optimized with these settings, so it stays as it is")
        result, compiled.report.nodes_after = model, compiled.report.nodes_before
    if settings.verify:
        settings.progress("Verifying", 0, 0)
        reference = Reference(compiled.source)
        try:
            compiled.report.verification = _verify_graph(reference, compiled, result, settings)
        except Mismatch as mismatch:
            if compiled.report.precision == "fp32":
                raise CheckFailed(f"{mismatch}; --skip can leave out the pass at fault") from None
            compiled = _with_nodes_in_fp32(reference, settings, paddings, compiled.peaks, mismatch)
            result = compiled.model
    return Optimized(
        Result(result, compiled.report), compiled.metadata, compiled.source, compiled.suits_packed_attention
    )


def _with_nodes_in_fp32(
    reference: Reference, settings: Settings, paddings: Sequence[Padding], peaks: Peaks, mismatch: Mismatch
) -> Compiled:
    """Compile again in half precision, with the nodes kept in fp32 that it takes to pass verification."""
    model, quiet = reference.source.model, replace(settings, dump=None)
    # Each try starts from the fused fp32 model, since fusing is the slowest stage.
    in_fp32 = compile_model(model, replace(quiet, precision="fp32", target="plugin", keep_fp32=()), paddings=paddings)
    names, precision = narrowed_names(in_fp32.graph), settings.precision or reference.source.precision
    asked_for = names_matching(in_fp32.graph, settings.keep_fp32)
    fused_already = replace(
        quiet, precision=precision, keep_fp32=asked_for, skip=PASS_NAMES, before=(), after=(), samples=None
    )
    failed, tries = [mismatch], itertools.count(1)

    def compiled_with(kept: list[str], start: LightModel, settings: Settings) -> Compiled:
        settings = replace(settings, keep_fp32=(*settings.keep_fp32, *kept))
        return finish(narrow(unpad(fuse(start, settings, paddings=paddings), settings), settings, peaks), settings)

    def passes(kept: list[str]) -> bool:
        settings.progress(f"Looking for nodes to keep in fp32, try {next(tries)}", 0, 0)
        compiled = compiled_with(kept, in_fp32.model, fused_already)
        runner, interface = GraphRunner(compiled.model), compiled.metadata.interface
        limit = _MARGIN * limit_for(reference.source, compiled.report.precision, settings.tolerance)
        for expected in (failure.expected for failure in failed if failure.expected):
            actual = runner.run(in_results_form(interface, expected.feed))
            if any(apart.fault(limit) for _, apart in expected.distances(actual, limit)):
                return False
        return True

    for _ in range(_ROUNDS):  # the search uses only the trials that have failed so far
        if (kept := fewest_that_pass(names, passes)) is None:
            raise CheckFailed(f"{failed[-1]}; keeping nodes in fp32 does not help, so --skip may find a pass at fault")
        if len(kept) > max(2, len(names) // 2):
            break
        compiled = compiled_with(kept, model, settings)
        try:
            compiled.report.verification = _verify_graph(reference, compiled, compiled.model, settings)
        except Mismatch as another:
            failed.append(another)
            if len(kept) > max(2, len(names) // 4):  # the error is spread over the model, and more trials need more
                break
            continue
        flags = " ".join(f"--keep-fp32 {shlex.quote(name)}" for name in kept)
        compiled.report.notes.append(f"{compiled.report.precision} failed verification without {flags}")
        return compiled
    advice = "no small set of nodes in fp32 mends that; use --precision fp32, or accept the error with --tolerance"
    raise CheckFailed(f"{failed[-1]}; {advice}")


def _verify_graph(reference: Reference, compiled: Compiled, result: LightModel, settings: Settings) -> Verification:
    source, graph, metadata = compiled.source, compiled.graph, compiled.metadata
    try:
        runner = GraphRunner(result)
    except RunFailed as error:
        raise CheckFailed(f"verification failed: the result does not load: {error}") from None
    require_inputs_read(source.model.proto.graph, result.proto.graph, graph.packing)
    profiles = ProfileSpec(settings).ranges_to_verify(metadata.interface)
    subject = Subject(run=runner.run, ran="graph", on=runner.name, metadata=metadata, profiles=profiles)
    try:
        return verify_result(reference, replace(subject, graph=graph), settings.tolerance)
    except CheckFailed:
        if metadata.precision == "fp32" and not graph.packing and quantizer_inputs(graph, source.model):
            with contextlib.suppress(CheckFailed, RunFailed):  # the first failure is the more useful one
                pieces = CutRunner(graph, source.model)
                return verify_result(reference, replace(subject, run=pieces.run, on=pieces.name), settings.tolerance)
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
