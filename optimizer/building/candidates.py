"""The candidate engines for one source. Each is built in a scratch folder, and verified there if it can run."""

import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec
import onnx

from trtfuse.passes.ir.packing import MAX_SEQLEN
from trtfuse.passes.ir.signature import Padding
from trtfuse.plugins.launch.gpu import gpu_arch
from trtfuse.plugins.ops.base import PluginOp
from trtfuse.plugins.ops.catalog import OPS

from ..compiler.pass_list import FUSION
from ..compiler.pipeline import compile_model
from ..compiler.stages import Source
from ..engine.builder import Job, describe_engine, run_builder
from ..engine.toolchain import Toolchain
from ..engine.turing import require_fit_for_turing
from ..errors import BuildFailed, CheckFailed, Unsupported
from ..files import json_bytes
from ..formats.distributions import DISTRIBUTIONS, RTX
from ..formats.engine_metadata import EngineMetadata, metadata_path
from ..formats.metadata import Metadata, read_metadata
from ..formats.profiles import ProfileSpec
from ..formats.report import Verification
from ..onnx_model.cpu_runner import RunFailed
from ..onnx_model.light_model import LightModel
from ..optimizing.optimize import optimize_model
from ..optimizing.verified import Optimized
from ..options import Settings
from ..result import Result, light_model
from ..verification.compare import engine_subject
from ..verification.eight_bits import verify_any
from ..verification.engine_trials import trials_in_child, with_each_kernel_set
from ..verification.reference import Reference
from ..verification.unread_inputs import values_read

logger = logging.getLogger(__name__)

PLAIN, NATIVE, PLUGIN = "plain engine", "native engine", "plugin engine"
PACKED_ATTENTION = "native engine with packed attention"
FAILURES = (BuildFailed, CheckFailed)  # after one of these, the next candidate is tried


@dataclass(frozen=True)
class Built:
    name: str
    path: Path  # with its metadata beside it
    metadata: EngineMetadata
    result: Result
    source: Source


@dataclass(kw_only=True)
class Candidates:
    source: LightModel
    settings: Settings  # each candidate sets its own target
    toolchain: Toolchain
    folder: Path
    timings: bytes | None = None  # full TensorRT's timing cache, which each build adds to
    _native_graph: Optimized | CheckFailed | None = field(default=None, init=False)  # two candidates share it

    def fused(self, plugin: bool, native: bool) -> dict[str, Callable[[], Built | None]]:
        """A function to build each fused engine, in order of preference. It returns None if it does not apply."""
        makers: dict[str, Callable[[], Built | None]] = {PLUGIN: self._plugin} if plugin else {}
        return makers | ({PACKED_ATTENTION: self._packed_attention, NATIVE: self._native} if native else {})

    def plain(self, settings: Settings, paddings: Sequence[Padding]) -> Built:
        """The baseline: what TensorRT makes of the source in the same precision, with its padding and no fusion."""
        skip = (*settings.skip, *(step.name for step in FUSION if not step.only_respells))
        settings = replace(_for_native(settings), varlen="off", skip=skip, dump=None, quantize=None)
        graph = self._optimize(settings, paddings)
        return self._build(PLAIN, graph, light_model(graph.result), graph.metadata, settings)

    def unquantized(self) -> "Candidates":
        """The same candidates in their precision alone, in a folder of their own."""
        (folder := self.folder / "unquantized").mkdir()
        settings = replace(self.settings, quantize=None, tolerance=None, dump=None)
        return Candidates(
            source=self.source, settings=settings, toolchain=self.toolchain, folder=folder, timings=self.timings
        )

    @property
    def _runs_engines(self) -> bool:
        return self.settings.verify and self.toolchain.why_not_run() is None

    def _plugin(self) -> Built:
        graph = self._optimize(replace(self.settings, target="plugin"))
        return self._build(PLUGIN, graph, light_model(graph.result), graph.metadata, self.settings)

    def _native(self) -> Built:
        graph = self._optimized_for_native()
        model = light_model(graph.result)
        if (lean := _without_expanded_masks(model)) is None:
            return self._build(NATIVE, graph, model, graph.metadata, self.settings)
        try:
            return self._build(NATIVE, graph, lean, graph.metadata, self.settings)
        except FAILURES as error:  # TensorRT's headers do not promise to broadcast a mask over the queries
            built = self._build(NATIVE, graph, model, graph.metadata, self.settings)
            built.result.report.notes.append(f"attention has a [batch, 1, seq, seq] mask, since without it {error}")
            return built

    def _packed_attention(self) -> Built | None:
        """No CPU runtime knows its attention op, so it is built only where the engine can then be verified."""
        if not (self.toolchain.has_packed_attention and self._runs_engines):
            return None
        try:
            graph = self._optimized_for_native()
        except CheckFailed:  # the native engine will report it
            return None
        if not graph.suits_packed_attention:
            return None
        settings = replace(graph.settings, dump=None)
        compiled = compile_model(self.source, settings, recipes=graph.recipes, packed_attention=True)
        model = _without_expanded_masks(compiled.model) or compiled.model
        metadata = msgspec.structs.replace(compiled.metadata, losses=graph.metadata.losses)
        built = self._build(PACKED_ATTENTION, graph, model, metadata, self.settings)
        verification = built.result.report.verification
        return built if verification and verification.ran == "engine" else None

    def _optimized_for_native(self) -> Optimized:
        if self._native_graph is None:
            try:
                self._native_graph = self._optimize(_for_native(self.settings))
            except CheckFailed as error:
                self._native_graph = error
        if isinstance(self._native_graph, CheckFailed):
            raise self._native_graph
        return self._native_graph

    def _optimize(self, settings: Settings, paddings: Sequence[Padding] = ()) -> Optimized:
        earlier = read_metadata(self.source.proto)
        varlen = earlier.varlen if earlier and settings.varlen == "off" else settings.varlen
        if self.toolchain.distribution == RTX and varlen == "inside":
            raise Unsupported("varlen inside needs NonZero, which TensorRT-RTX lacks; use varlen packed, or else off")
        return optimize_model(self.source, settings, paddings=paddings)

    def _build(self, name: str, graph: Optimized, model: LightModel, metadata: Metadata, settings: Settings) -> Built:
        """Build and verify one engine. `model` and `metadata` are `graph` in the form that TensorRT gets."""
        require_fit_for_turing(model, self.toolchain, metadata.precision)
        path = self.folder / name
        job = Job(
            distribution=self.toolchain.distribution,
            profiles=ProfileSpec(settings).profiles(metadata.interface),
            gpus=list(self.toolchain.gpus),
            workspace=settings.workspace,
            plugins=[function.name for function in model.proto.functions if isinstance(OPS[function.name], PluginOp)],
        )
        logger.info("building the %s with %s, for the profiles %s", name, DISTRIBUTIONS[job.distribution], job.profiles)
        settings.progress("Building", 0, 0)
        facts, self.timings = run_builder(model, job, path, self.timings, settings.progress)
        _require_inputs_used(model, facts["unused_inputs"], job.distribution)
        described = describe_engine(path, metadata, job, facts, settings.jit)
        metadata_path(path).write_bytes(json_bytes(described.to_dict()))
        engine = {key: value for key, value in described.to_dict().items() if key != "text"}  # it is megabytes long
        report = replace(graph.result.report, engine=engine, built=name, notes=[*graph.result.report.notes])
        if self._runs_engines:
            of_graph = report.verification.library if report.verification else None
            report.verification = replace(self._verify(name, path, described, graph.source), library=of_graph)
        elif gpu_arch() and (not_run := self.toolchain.why_not_run()):
            report.notes.append(f"the engine did not run here: {not_run}")
        return Built(name, path, described, Result(light_model(graph.result), report), graph.source)

    def _verify(self, name: str, path: Path, described: EngineMetadata, source: Source) -> Verification:
        self.settings.progress("Verifying the engine", 0, 0)
        try:
            with trials_in_child(path) as trials:
                reference, subject = Reference(source), engine_subject(trials, described.model, described.profiles)
                verify = functools.partial(verify_any, reference, subject, None, self.settings.tolerance)
                return with_each_kernel_set(trials, verify)
        except (CheckFailed, RunFailed) as error:
            reason = str(error).removeprefix("verification failed: ").replace(str(path), "it")
            raise CheckFailed(f"verification failed on the GPU, in the {name}: {reason}") from None
        except Unsupported as error:
            reason = str(error).replace(str(path), "it")
            advice = "to write an engine that has not run, as for another machine, use --no-verify"
            raise BuildFailed(f"the {name} is for this GPU, and does not run on it: {reason}; {advice}") from None


def _require_inputs_used(model: LightModel, unused: Sequence[str], distribution: str) -> None:
    """TensorRT builds some ops without an input that it does not support, and only warns that the input is unused."""
    read = values_read(model.proto.graph) - {MAX_SEQLEN}  # only its length counts
    if ignored := [name for name in unused if name in read]:
        cause = f"built an engine that ignores input {ignored[0]!r}, whose values the graph reads"
        raise BuildFailed(f"{DISTRIBUTIONS[distribution]} {cause}; export the node that reads it as plain ops")


def _for_native(settings: Settings) -> Settings:
    return replace(settings, target="native", jit=False)


def _without_expanded_masks(model: LightModel) -> LightModel | None:
    """Drop the Expand before each Attention's mask, or return None if there is none.

    Attention broadcasts its mask by itself, and TensorRT would store an expanded one in full.
    """
    proto = onnx.ModelProto()
    proto.CopyFrom(model.proto)
    expanded = {node.output[0]: node.input[0] for node in proto.graph.node if node.op_type == "Expand"}
    attentions = [node for node in proto.graph.node if node.op_type == "Attention" and not node.domain]
    masked = [node for node in attentions if len(node.input) > 3 and node.input[3] in expanded]
    for node in masked:
        node.input[3] = expanded[node.input[3]]
    return LightModel(proto, model.weights, model.files) if masked else None
