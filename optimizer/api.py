"""`optimize`, `build` and `verify`."""

import contextlib
import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import onnx

from trtfuse.builder import FULL, RTX, Job, Progress, choose_flavour, parse_bytes, parse_gpus, run_builder, silent
from trtfuse.engine_metadata import describe_engine, metadata_path
from trtfuse.files import PathLike, json_bytes, replacing, require_writable, write_bytes
from trtfuse.graph_runner import GraphRunner, RunFailed
from trtfuse.light_model import LightModel, lighten
from trtfuse.options import Options, UserPass
from trtfuse.passes.declined import Declined
from trtfuse.passes.unpad import obstacle, packing_of
from trtfuse.pipeline import Pipeline
from trtfuse.plugins.catalog import OPS
from trtfuse.plugins.errors import CheckFailed, Error, Unsupported
from trtfuse.plugins.op import DOMAIN, PluginOp
from trtfuse.profiles import Ranges, Sizes, trial_sizes
from trtfuse.report import Report, Verification
from trtfuse.runtimes import open_backend
from trtfuse.source import Model, read_model
from trtfuse.verification import Subject, load_reference, verify_result

Shapes = str | Mapping[str, Sequence[int]] | None  # trtexec's "input_ids:1x8,attention_mask:1x8"


class Result:
    """An optimized model and the report on it. After `build`, the model is the one that TensorRT was given."""

    def __init__(self, light: LightModel, report: Report) -> None:
        self._light, self.report = light, report

    @functools.cached_property
    def model(self) -> onnx.ModelProto:
        """Made on first use, since it holds a copy of every weight."""
        return self._light.whole()

    def save(self, path: PathLike) -> None:
        """Write the ONNX file, whole or not at all. Weights over 2 GB go to `<path>.data`."""
        require_writable(path, *self._light.paths)
        light_model(self).save(path)


def light_model(result: Result) -> LightModel:
    """With any changes that were made to `result.model`."""
    return lighten(result.model) if "model" in vars(result) else result._light


def optimize(
    model: Model,
    precision: str | None = None,
    varlen: str = "off",
    target: str = "plugin",
    *,
    seq: Ranges = None,
    jit: bool = False,
    verify: bool = True,
    samples: PathLike | None = None,
    keep_fp32: Collection[str] = (),
    skip: Collection[str] = (),
    before: Sequence[UserPass] = (),
    after: Sequence[UserPass] = (),
    dump: PathLike | None = None,
    progress: Progress = silent,
) -> Result:
    """Fuse a model and hold the result to it. `model` is never changed; `docs/usage.md` has the options."""
    sizes = Sizes(None, seq, None, varlen)
    options = Options(precision, varlen, target, sizes.longest, jit, samples, keep_fp32, skip, before, after, dump)
    return run_pipeline(Pipeline(read_model(model), options), sizes, verify, progress)


def run_pipeline(pipeline: Pipeline, sizes: Sizes, verify: bool, progress: Progress, to_serve: bool = False) -> Result:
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
        report.verification = verify_result(pipeline, reference, replace(subject, is_the_graph=True))
    return Result(model, report)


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
    min_shapes: Shapes = None,
    opt_shapes: Shapes = None,
    max_shapes: Shapes = None,
    gpus: Sequence[str | int] = (),
    workspace: str | int | None = None,
    timing_cache: PathLike | None = None,
    jit: bool = False,
    verify: bool = True,
    samples: PathLike | None = None,
    keep_fp32: Collection[str] = (),
    skip: Collection[str] = (),
    before: Sequence[UserPass] = (),
    after: Sequence[UserPass] = (),
    dump: PathLike | None = None,
    progress: Progress = silent,
) -> Result:
    """Optimize, verify, and write a TensorRT engine with its metadata beside it in `<output>.json`."""
    sizes = Sizes(batch, seq, tokens, varlen, (min_shapes, opt_shapes, max_shapes))
    archs, limit = parse_gpus(gpus), parse_bytes(workspace)
    flavour = choose_flavour(wants_gpus=bool(archs))
    target = target or ("plugin" if flavour == FULL else "native")
    options = Options(precision, varlen, target, sizes.longest, jit, samples, keep_fp32, skip, before, after, dump)
    _require_buildable(flavour, options.target, options.varlen, archs)
    source = read_model(model)
    for path in (output, metadata_path(output)):
        require_writable(path, *source.paths, timing_cache, samples)
    timings = _read_timings(timing_cache, source) if flavour == FULL else None  # TensorRT-RTX times nothing

    pipeline = Pipeline(source, options)
    _require_buildable(flavour, options.target, pipeline.varlen, archs)
    result = run_pipeline(pipeline, sizes, verify, progress, to_serve=True)
    light, metadata = light_model(result), pipeline.metadata
    plugins = [function.name for function in light.proto.functions if isinstance(OPS[function.name], PluginOp)]
    job = Job(flavour, sizes.profiles(metadata.interface), archs, limit, plugins)
    del pipeline, source  # the builder needs the memory
    progress("Building", 0, 0)
    with replacing(metadata_path(output)) as sidecar, replacing(output) as engine:
        built, timings = run_builder(light, job, engine, timings, progress)
        result.report.engine = describe_engine(engine, metadata, job, built, jit).to_dict()
        sidecar.write_bytes(json_bytes(result.report.engine))
    if timing_cache is not None and timings:
        write_bytes(timing_cache, timings)
    return result


def _require_buildable(flavour: str, target: str, varlen: str, archs: list[int]) -> None:
    if flavour == RTX and target == "plugin":
        raise Unsupported("plugins need full TensorRT and a GPU; use the native target, which TensorRT-RTX builds")
    if flavour == RTX and varlen == "inside":
        raise Unsupported("varlen inside needs NonZero, which TensorRT-RTX lacks; use varlen packed")
    if flavour == FULL and archs:
        raise Unsupported("full TensorRT builds only for the GPU it runs on; install tensorrt-rtx to name others")


def _read_timings(path: PathLike | None, source: LightModel) -> bytes | None:
    if path is None:
        return None
    require_writable(path, *source.paths)
    try:
        return Path(path).read_bytes() if Path(path).exists() else b""
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None


def verify(
    source: Model, result: Model, runtime: str | None = None, *, samples: PathLike | None = None
) -> Verification:
    """Run a fused ONNX file or an engine beside its source. Raises `CheckFailed` if they differ."""
    with contextlib.closing(open_backend(result, runtime, exact=True)) as backend:
        interface = backend.metadata.interface
        pipeline = Pipeline(read_model(source), Options(longest=interface.longest or 0, samples=samples))
        pipeline.fuse()
        graph, packing = pipeline.graph, pipeline.graph.packing
        if interface.packing and not packing:
            with contextlib.suppress(Declined):
                packing = None if obstacle(graph) else packing_of(graph)
        signature = graph.signature
        sample = signature.feed(signature.sizes(1, 1), "right")
        names = sorted(tensor.name for tensor in interface.inputs)
        wanted = sorted(packing.pack(sample) if packing else sample)
        if names != wanted:
            raise CheckFailed(f"verification failed: the inputs are {names}, not {wanted}")
        longest = None if backend.is_slow else min(filter(None, (signature.longest, interface.longest)), default=None)
        sizes, precision = trial_sizes(backend.profiles, interface), backend.metadata.precision
        subject = Subject(backend.compute, backend.ran, backend.on, precision, packing, longest, backend.takes, sizes)
        return verify_result(pipeline, load_reference(pipeline), subject)
