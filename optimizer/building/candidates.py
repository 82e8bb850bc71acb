"""The engines that one source can become. Each is built in a scratch folder and, where it can run, verified there."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx

from trtfuse.passes.ir.signature import Padding
from trtfuse.plugins.launch.gpu import gpu_arch
from trtfuse.plugins.ops.base import PluginOp
from trtfuse.plugins.ops.catalog import OPS

from ..compiler.pipeline import Pipeline
from ..engine.builder import Job, describe_engine, run_builder
from ..engine.toolchain import Toolchain
from ..errors import BuildFailed, CheckFailed, Unsupported
from ..files import json_bytes
from ..formats.distributions import RTX
from ..formats.engine_metadata import EngineMetadata, metadata_path
from ..formats.metadata import Metadata
from ..formats.profiles import ProfileSpec
from ..formats.report import Verification
from ..onnx_model.cpu_runner import RunFailed
from ..onnx_model.light_model import LightModel
from ..optimizing import run_pipeline
from ..options import Options, Progress
from ..result import Result, light_model
from ..verification.compare import engine_subject, load_reference, verify_result
from ..verification.engine_trials import trials_in_child

PLAIN, NATIVE, PLUGIN = "plain engine", "native engine", "plugin engine"
PACKED_ATTENTION = "native engine with packed attention"
FAILURES = (BuildFailed, CheckFailed)  # after which another candidate is worth a try

_FUSIONS = ("attention", "fully-connected", "gated", "merge-qkv", "embed-norm", "skip-norm", "pick-early")


@dataclass(frozen=True)
class Built:
    name: str
    path: Path  # with its metadata beside it
    metadata: EngineMetadata
    result: Result


@dataclass(frozen=True)
class _Optimized:
    result: Result
    metadata: Metadata
    pipeline: Pipeline | None  # to verify an engine with. It holds a copy of the weights, so it is not kept otherwise.


@dataclass
class Candidates:
    source: LightModel
    options: Options  # whose target each candidate sets for itself
    sizes: ProfileSpec
    toolchain: Toolchain
    folder: Path
    progress: Progress
    verify: bool = True
    workspace: int | None = None
    timings: bytes | None = None  # full TensorRT's timing cache, which each build adds to
    _native_graph: _Optimized | CheckFailed | None = field(default=None, init=False)

    def fused(self, plugin: bool, native: bool) -> dict[str, Callable[[], Built | None]]:
        """What builds each, in the order to prefer them untimed. It gives None if its engine does not apply."""
        makers: dict[str, Callable[[], Built | None]] = {PLUGIN: self._plugin} if plugin else {}
        return makers | ({PACKED_ATTENTION: self._packed_attention, NATIVE: self._native} if native else {})

    def plain(self, sizes: ProfileSpec, paddings: Sequence[Padding]) -> Built:
        """What TensorRT makes of the source by itself: the same precision, with no fusion and with its padding."""
        skip = (*self.options.skip, *_FUSIONS)
        options = replace(self._native_options, varlen="off", skip=skip, dump=None)
        graph = self._optimize(Pipeline(self.source, options, paddings), sizes)
        return self._build(PLAIN, graph, light_model(graph.result), graph.metadata, sizes)

    @property
    def _runs_engines(self) -> bool:
        return self.verify and self.toolchain.why_not_run() is None

    @property
    def _native_options(self) -> Options:
        return replace(self.options, target="native", jit=False)

    def _plugin(self) -> Built:
        graph = self._optimize(Pipeline(self.source, replace(self.options, target="plugin")), self.sizes)
        return self._build(PLUGIN, graph, light_model(graph.result), graph.metadata, self.sizes)

    def _native(self) -> Built:
        graph = self._optimized_for_native()
        model = light_model(graph.result)
        if (lean := _without_expanded_masks(model)) is None:
            return self._build(NATIVE, graph, model, graph.metadata, self.sizes)
        try:
            return self._build(NATIVE, graph, lean, graph.metadata, self.sizes)
        except FAILURES as error:  # TensorRT's headers do not promise to broadcast a mask over the queries
            built = self._build(NATIVE, graph, model, graph.metadata, self.sizes)
            built.result.report.notes.append(f"attention has a [batch, 1, seq, seq] mask, since without it {error}")
            return built

    def _packed_attention(self) -> Built | None:
        """No CPU can run its graph, so it is built only where the engine is then verified."""
        if not (self.toolchain.has_packed_attention and self._runs_engines):
            return None
        try:
            graph = self._optimized_for_native()
        except CheckFailed:  # the native engine will report it
            return None
        if not (graph.pipeline and graph.pipeline.suits_packed_attention):
            return None
        pipeline = Pipeline(self.source, replace(self._native_options, packed_attention=True, dump=None))
        pipeline.fuse()
        model = pipeline.finish()
        model = _without_expanded_masks(model) or model
        built = self._build(PACKED_ATTENTION, graph, model, pipeline.metadata, self.sizes)
        verification = built.result.report.verification
        return built if verification and verification.ran == "engine" else None

    def _optimized_for_native(self) -> _Optimized:
        if self._native_graph is None:
            try:
                self._native_graph = self._optimize(Pipeline(self.source, self._native_options), self.sizes)
            except CheckFailed as error:
                self._native_graph = error
        if isinstance(self._native_graph, CheckFailed):
            raise self._native_graph
        return self._native_graph

    def _optimize(self, pipeline: Pipeline, sizes: ProfileSpec) -> _Optimized:
        if self.toolchain.distribution == RTX and pipeline.varlen == "inside":
            raise Unsupported("varlen inside needs NonZero, which TensorRT-RTX lacks; use varlen packed")
        result = run_pipeline(pipeline, sizes, self.verify, self.progress, to_serve=True)
        return _Optimized(result, pipeline.metadata, pipeline if self._runs_engines else None)

    def _build(self, name: str, graph: _Optimized, model: LightModel, metadata: Metadata, sizes: ProfileSpec) -> Built:
        """`model` and `metadata` are `graph`'s, in the form that TensorRT gets."""
        plugins = [function.name for function in model.proto.functions if isinstance(OPS[function.name], PluginOp)]
        profiles, gpus = sizes.profiles(metadata.interface), list(self.toolchain.gpus)
        job, path = Job(self.toolchain.distribution, profiles, gpus, self.workspace, plugins), self.folder / name
        self.progress("Building", 0, 0)
        facts, self.timings = run_builder(model, job, path, self.timings, self.progress)
        described = describe_engine(path, metadata, job, facts, self.options.jit)
        metadata_path(path).write_bytes(json_bytes(described.to_dict()))
        report = replace(graph.result.report, engine=described.to_dict(), built=name, notes=[])
        not_run = self.toolchain.why_not_run() if gpu_arch() else None
        if graph.pipeline:
            try:
                report.verification = self._verify(name, path, described, graph.pipeline)
            except Unsupported as error:  # the machine or our runtime cannot run it, which is no fault of the engine
                not_run = str(error).replace(str(path), "it")
        if not_run:
            report.notes.append(f"the engine did not run here: {not_run}")
        return Built(name, path, described, Result(light_model(graph.result), report))

    def _verify(self, name: str, path: Path, described: EngineMetadata, pipeline: Pipeline) -> Verification:
        self.progress("Verifying the engine", 0, 0)
        try:
            with trials_in_child(path) as trials:
                subject = engine_subject(trials, described.model, described.profiles, pipeline.graph.packing)
                return verify_result(pipeline, load_reference(pipeline), subject)
        except (CheckFailed, RunFailed) as error:
            reason = str(error).removeprefix("verification failed: ").replace(str(path), "it")
            raise CheckFailed(f"verification failed on the GPU, in the {name}: {reason}") from None


def _without_expanded_masks(model: LightModel) -> LightModel | None:
    """None if it has none. Attention broadcasts its mask, and TensorRT would store an expanded one in full."""
    proto = onnx.ModelProto()
    proto.CopyFrom(model.proto)
    expanded = {node.output[0]: node.input[0] for node in proto.graph.node if node.op_type == "Expand"}
    attentions = [node for node in proto.graph.node if node.op_type == "Attention" and not node.domain]
    masked = [node for node in attentions if len(node.input) > 3 and node.input[3] in expanded]
    for node in masked:
        node.input[3] = expanded[node.input[3]]
    return LightModel(proto, model.weights, model.files) if masked else None
