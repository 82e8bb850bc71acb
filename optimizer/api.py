"""`optimize`, `build` and `verify`."""

import contextlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from trtfuse.passes.ir.declined import Declined
from trtfuse.passes.varlen.remove_padding import obstacle, packing_of

from .building.write import BuildSettings, write_engine
from .compiler.pipeline import Pipeline
from .engine.builder import parse_bytes
from .engine.toolchain import find_toolchain, parse_gpus
from .errors import CheckFailed
from .files import PathLike
from .formats.profiles import ProfileSpec, Ranges
from .formats.report import Verification
from .onnx_model.read import Model, read_model
from .optimizing import run_pipeline
from .options import Options, Progress, UserPass, silent
from .result import Result
from .runtime.backends import open_backend
from .verification.compare import Subject, engine_subject, load_reference, verify_result
from .verification.engine_trials import EngineTrials

TrtexecShapes = str | Mapping[str, Sequence[int]] | None  # trtexec's "input_ids:1x8,attention_mask:1x8"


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
    sizes = ProfileSpec(None, seq, None, varlen)
    options = Options(precision, varlen, target, sizes.longest, jit, samples, keep_fp32, skip, before, after, dump)
    return run_pipeline(Pipeline(read_model(model), options), sizes, verify, progress)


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
    min_shapes: TrtexecShapes = None,
    opt_shapes: TrtexecShapes = None,
    max_shapes: TrtexecShapes = None,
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
    """Optimize, verify, and write a TensorRT engine with its metadata beside it in `<output>.json`.

    With a GPU, the engine is run beside the source before it is written. `target` is "plugin", "native", "fastest",
    or None for the first of plugin and native that builds and verifies.
    """
    sizes = ProfileSpec(batch, seq, tokens, varlen, (min_shapes, opt_shapes, max_shapes))
    graph_target = "native" if target == "native" else "plugin"
    options = Options(
        precision, varlen, graph_target, sizes.longest, jit, samples, keep_fp32, skip, before, after, dump
    )
    settings = BuildSettings(
        workspace=parse_bytes(workspace),
        toolchain=find_toolchain(parse_gpus(gpus)),
        target=target or ("plugin" if jit else None),
        verify=verify,
        timing_cache=timing_cache,
    )
    return write_engine(read_model(model), output, options, sizes, settings, progress)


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
        if backend.ran == "engine":
            subject = engine_subject(EngineTrials(backend), backend.metadata, backend.profiles, packing)
            subject = replace(subject, longest=longest)
        else:
            subject = Subject(backend.compute, backend.ran, backend.on, backend.metadata.precision, packing, longest)
        return verify_result(pipeline, load_reference(pipeline), subject)
