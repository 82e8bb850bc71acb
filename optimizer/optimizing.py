"""Take a source through the passes and verification, to a `Result`."""

import contextlib
from dataclasses import replace

from trtfuse.plugins.ops.base import DOMAIN

from .compiler.pipeline import Pipeline
from .errors import CheckFailed
from .formats.profiles import ProfileSpec
from .formats.report import Verification
from .onnx_model.cpu_runner import GraphRunner, RunFailed
from .options import Progress
from .result import Result
from .verification.compare import Subject, load_reference, verify_result
from .verification.quantizer_cuts import CutRunner, quantizer_inputs


def run_pipeline(
    pipeline: Pipeline, sizes: ProfileSpec, verify: bool, progress: Progress, to_serve: bool = False
) -> Result:
    progress("Fusing", 0, 0)
    pipeline.fuse()
    sizes.check(pipeline.graph.signature)
    if to_serve:
        pipeline.find_free_axes()
    model = pipeline.finish()
    if _asks_nothing_new(pipeline):
        model = pipeline.source
    report = pipeline.report(model)
    if verify:
        progress("Verifying", 0, 0)
        reference = load_reference(pipeline)
        try:
            runner = GraphRunner(model)
        except RunFailed as error:
            raise CheckFailed(f"verification failed: the result does not load: {error}") from None
        subject = Subject(runner.run, "graph", runner.name, report.precision, pipeline.graph.packing, report.longest)
        report.verification = _verify_graph(pipeline, reference, subject)
    return Result(model, report)


def _verify_graph(pipeline: Pipeline, reference: GraphRunner, subject: Subject) -> Verification:
    try:
        return verify_result(pipeline, reference, replace(subject, is_the_graph=True))
    except CheckFailed:
        if subject.precision == "fp32" and not subject.packing and quantizer_inputs(pipeline):
            with contextlib.suppress(CheckFailed, RunFailed):  # the first failure tells more
                pieces = CutRunner(pipeline)
                return verify_result(pipeline, reference, replace(subject, run=pieces.run, on=pieces.name))
        raise


def _asks_nothing_new(pipeline: Pipeline) -> bool:
    """Whether the source is our own output, made as it is asked for now."""
    earlier, now, options = pipeline.earlier, pipeline.metadata, pipeline.options
    if earlier is None or options.keep_fp32 or options.samples or options.before or options.after:
        return False
    nodes = pipeline.source.proto.graph.node
    is_jit = any(attribute.name == "aot" and not attribute.i for node in nodes for attribute in node.attribute)
    fused = sum(node.domain == DOMAIN for node in nodes)
    same = (earlier.precision, earlier.varlen, earlier.target) == (now.precision, now.varlen, now.target)
    return same and is_jit == options.jit and (now.target == "native" or fused >= sum(pipeline.counts.values()))
