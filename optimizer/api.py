"""`optimize`, `build` and `verify`."""

import contextlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx

from trtfuse.builder import FULL, RTX, Job, Progress, choose_flavour, parse_bytes, parse_gpus, run_builder
from trtfuse.engine_metadata import describe_engine, metadata_path
from trtfuse.files import PathLike, json_bytes, replacing, require_writable, write_bytes
from trtfuse.graph_runner import GraphRunner, RunFailed
from trtfuse.options import Options
from trtfuse.passes.declined import Declined
from trtfuse.passes.unpad import obstacle, packing_of
from trtfuse.pipeline import Pipeline
from trtfuse.plugins.catalog import OPS
from trtfuse.plugins.errors import CheckFailed, Error, Unsupported
from trtfuse.plugins.op import PluginOp
from trtfuse.profiles import Ranges, Sizes
from trtfuse.report import Report, Verification
from trtfuse.session import open_session
from trtfuse.source import Model, read_model, resolve
from trtfuse.verification import Subject, load_reference, verify_result


@dataclass(frozen=True)
class Result:
    """An optimized model and the report on it. After `build`, the model is the one that TensorRT was given."""

    model: onnx.ModelProto
    report: Report

    def save(self, path: PathLike) -> None:
        """Write the ONNX file, whole or not at all."""
        write_bytes(path, self.model.SerializeToString())


def _silent(what: str, done: int, total: int) -> None:
    pass


def optimize(
    model: Model,
    precision: str | None = None,
    varlen: str = "off",
    target: str = "plugin",
    *,
    seq: Ranges = None,
    jit: bool = False,
    verify: bool = True,
    skip: Collection[str] = (),
    dump: PathLike | None = None,
    progress: Progress = _silent,
) -> Result:
    """Fuse a model and hold the result to it. `model` is never changed; `docs/usage.md` has the options."""
    sizes = Sizes(None, seq, None, varlen)
    options = Options(precision, varlen, target, sizes.longest, jit)
    return _optimize(Pipeline(read_model(model), options, skip, dump), sizes, verify, progress)


def _optimize(pipeline: Pipeline, sizes: Sizes, verify: bool, progress: Progress) -> Result:
    progress("Fusing", 0, 0)
    pipeline.fuse()
    sizes.check(pipeline.graph.signature)
    model = pipeline.finish()
    report = pipeline.report(model)
    if verify:
        progress("Verifying", 0, 0)
        graph = pipeline.graph
        reference = load_reference(pipeline)
        try:
            runner = GraphRunner(model)
        except RunFailed as error:
            raise CheckFailed(f"verification failed: the result does not load: {error}") from None
        subject = Subject(runner.run, "graph", runner.name, report.precision, graph.packing, report.longest)
        report.verification = verify_result(pipeline, reference, subject)
    return Result(model, report)


def build(
    model: Model,
    output: PathLike,
    precision: str | None = "fp16",
    varlen: str = "off",
    target: str | None = None,
    *,
    batch: Ranges = None,
    seq: Ranges = None,
    tokens: Ranges = None,
    gpus: Sequence[str | int] = (),
    workspace: str | int | None = None,
    timing_cache: PathLike | None = None,
    jit: bool = False,
    verify: bool = True,
    skip: Collection[str] = (),
    dump: PathLike | None = None,
    progress: Progress = _silent,
) -> Result:
    """Optimize, verify, and write a TensorRT engine with its metadata beside it in `<output>.json`."""
    sizes, archs, limit = Sizes(batch, seq, tokens, varlen), parse_gpus(gpus), parse_bytes(workspace)
    flavour = choose_flavour(wants_gpus=bool(archs))
    options = Options(precision, varlen, target or ("plugin" if flavour == FULL else "native"), sizes.longest, jit)
    _require_buildable(flavour, options, archs)
    model = resolve(model)
    for path in (output, metadata_path(output)):
        require_writable(path, model, timing_cache)
    timings = _read_timings(timing_cache, model) if flavour == FULL else None  # TensorRT-RTX times nothing

    pipeline = Pipeline(read_model(model), options, skip, dump)
    result = _optimize(pipeline, sizes, verify, progress)
    plugins = [f.name for f in result.model.functions if isinstance(OPS[f.name], PluginOp)]
    job = Job(flavour, sizes.profiles(pipeline.graph.signature, pipeline.graph.packing), archs, limit, plugins)
    del pipeline  # the builder needs the memory
    progress("Building", 0, 0)
    with replacing(metadata_path(output)) as metadata, replacing(output) as engine:
        built, timings = run_builder(result.model, job, engine, timings, progress)
        result.report.engine = describe_engine(engine, result.model, result.report, job, built, jit)
        metadata.write_bytes(json_bytes(result.report.engine))
    if timing_cache is not None and timings:
        write_bytes(timing_cache, timings)
    return result


def _require_buildable(flavour: str, options: Options, archs: list[int]) -> None:
    if flavour == RTX and options.target == "plugin":
        raise Unsupported("plugins need full TensorRT and a GPU; use the native target, which TensorRT-RTX builds")
    if flavour == RTX and options.varlen == "inside":
        raise Unsupported("varlen inside needs NonZero, which TensorRT-RTX lacks; use varlen packed")
    if flavour == FULL and archs:
        raise Unsupported("full TensorRT builds only for the GPU it runs on; install tensorrt-rtx to name others")


def _read_timings(path: PathLike | None, model: Model) -> bytes | None:
    if path is None:
        return None
    require_writable(path, model)
    try:
        return Path(path).read_bytes() if Path(path).exists() else b""
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None


def verify(source: Model, result: Model, runtime: str | None = None) -> Verification:
    """Run a fused ONNX file or an engine beside its source. Raises `CheckFailed` if they differ."""
    with contextlib.closing(open_session(result, runtime, exact=True)) as session:
        pipeline = Pipeline(read_model(source), Options(longest=session.longest or 0))
        pipeline.fuse()
        graph, packing = pipeline.graph, None
        if session.varlen == "packed":
            with contextlib.suppress(Declined):
                packing = None if obstacle(graph) else packing_of(graph)
        signature = graph.signature
        sample = signature.feed(signature.sizes(1, 1), "right")
        if set(session.inputs) != (wanted := set(packing.pack(sample) if packing else sample)):
            raise CheckFailed(f"verification failed: the inputs are {sorted(session.inputs)}, not {sorted(wanted)}")
        longest = None if session.is_slow else min(filter(None, (signature.longest, session.longest)), default=None)
        sizes = session.sizes(signature)
        subject = Subject(
            session.run, session.ran, session.on, session.precision, packing, longest, session.takes, sizes
        )
        return verify_result(pipeline, load_reference(pipeline), subject)
