"""The pass manager: a plain list of named passes, a record of what each did, and a dump after each on request."""

import fnmatch
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import onnx_graphsurgeon as gs

from trtfuse.passes.analysis.dims import axis_sizes
from trtfuse.passes.analysis.padding_reach import free_axes
from trtfuse.passes.analysis.probe_setup import DEFAULT_LONGEST, probe_as, set_up_probes
from trtfuse.passes.analysis.tokens import Tokens, tokens_of
from trtfuse.passes.canonicalize.activations import canonical_activations
from trtfuse.passes.canonicalize.broadcasts import delay_broadcasts
from trtfuse.passes.canonicalize.collapse_layouts import collapse_layouts
from trtfuse.passes.canonicalize.contrib import expand_contrib
from trtfuse.passes.canonicalize.decompose import expand_products
from trtfuse.passes.canonicalize.norms import canonical_norms
from trtfuse.passes.canonicalize.pick_early import pick_early
from trtfuse.passes.canonicalize.shape_reads import resolve_shape_reads
from trtfuse.passes.canonicalize.simplify import simplify
from trtfuse.passes.canonicalize.widen import coarsest_step, precision_of, widen
from trtfuse.passes.fuse.attention import fuse_attention
from trtfuse.passes.fuse.embed_norm import fuse_embed_norm
from trtfuse.passes.fuse.fully_connected import fuse_fully_connected
from trtfuse.passes.fuse.gated import fuse_gated
from trtfuse.passes.fuse.merge_qkv import merge_qkv
from trtfuse.passes.fuse.skip_norm import fuse_skip_norm
from trtfuse.passes.ir.declined import Declined
from trtfuse.passes.ir.graph import Graph, origin
from trtfuse.passes.ir.signature import SEQ, Padding
from trtfuse.passes.lower.nan_guards import delay_nan_guards
from trtfuse.passes.lower.native import lower
from trtfuse.passes.lower.native_packed_attention import suits_packed_attention
from trtfuse.passes.lower.precision import set_precision
from trtfuse.passes.varlen.remove_padding import obstacle, remove_padding
from trtfuse.plugins.ops.catalog import FAMILIES, fused_op

from ..errors import Error, Unsupported
from ..formats.metadata import Metadata, read_metadata
from ..formats.report import KeptWide, PassRecord, Report
from ..onnx_model.cpu_runner import RunFailed
from ..onnx_model.light_model import LightModel
from ..onnx_model.normalize import import_graph
from ..options import Options, UserPass
from .emit import export, export_taps
from .fp16_overflow import too_large
from .infer_interface import packed_interface, padded_interface, padded_signature, pads_again
from .samples import Feed, read_samples
from .trials import generated, sampled
from .user_passes import run_user_pass

Pass = Callable[[Graph], None]

# A name may stand twice. Any of these can be skipped: the result is then less fused, and still right.
FUSION: list[tuple[str, Pass]] = [
    ("simplify", simplify),
    ("expand-products", expand_products),
    ("resolve-shapes", resolve_shape_reads),
    ("simplify", simplify),
    ("norms", canonical_norms),
    ("attention", fuse_attention),
    ("collapse-layouts", collapse_layouts),
    ("fully-connected", fuse_fully_connected),
    ("collapse-layouts", collapse_layouts),
    ("activations", canonical_activations),
    ("gated", fuse_gated),
    ("merge-qkv", merge_qkv),
    ("embed-norm", fuse_embed_norm),
    ("skip-norm", fuse_skip_norm),
    ("collapse-layouts", collapse_layouts),
    ("broadcasts", delay_broadcasts),
    ("pick-early", pick_early),
]
PASS_NAMES = tuple(dict(FUSION))


class Pipeline:
    """One model on its way through the passes. `fuse` comes first, and leaves all that is known about the source."""

    def __init__(self, source: LightModel, options: Options, paddings: Sequence[Padding] = ()) -> None:
        """`paddings` are what another run found, for one that skips the attention pass and so finds none."""
        if unknown := [name for name in options.skip if name not in PASS_NAMES]:
            raise Error(f"there is no pass {unknown[0]!r} to skip; the passes are {', '.join(PASS_NAMES)}")
        self.source, self.options, self.earlier = source, options, read_metadata(source.proto)
        self.source_varlen = self.earlier.varlen if self.earlier else "off"
        self.varlen = self.source_varlen if options.varlen == "off" else options.varlen
        if self.source_varlen not in ("off", self.varlen):
            raise Unsupported(f"this model has varlen {self.source_varlen} already; give its source")
        self._paddings = list(paddings)
        surgeon = import_graph(source)
        self._output_types = [tensor.dtype for tensor in surgeon.outputs]
        self.graph = Graph(surgeon)
        self.records: list[PassRecord] = []
        self.token_outputs: dict[str, Tokens] = {}
        self.kept_wide: list[KeptWide] = []
        self.ranges_from: str | None = None
        self.shortest = 1
        self.suits_packed_attention = False  # whether `Options.packed_attention` changes the result

    def fuse(self) -> None:
        self._run_users(self.options.before)
        self._run("simplify", simplify)
        self.source_precision = self.earlier.precision if self.earlier else precision_of(self.graph)
        self.source_rounding = coarsest_step(self.graph)
        self._run("expand-contrib", expand_contrib)
        self._run("widen", lambda graph: widen(graph, self._output_types))
        if self.earlier and self.source_varlen != "off":  # its padding is gone, so it is as fused as it gets
            self.interface = self.earlier.interface
            probe_as(self.graph, padded_signature(self.interface), self.interface.packing)
        else:
            self._fuse_padded()
        families = Counter(op.family for node in self.graph.nodes() if (op := fused_op(node.domain, node.op)))
        self.counts = {family: families[family] for family in FAMILIES}
        self.varlen_applies = self.source_varlen != "off" or obstacle(self.graph) is None
        path = self.options.samples
        self.samples: list[Feed] = [] if path is None else read_samples(path, self.graph.signature)

    def _fuse_padded(self) -> None:
        graph, known = self.graph, self.earlier and self.earlier.interface
        # Earlier fusions hold only as far as they were probed.
        set_up_probes(graph, (known and known.longest) or max(DEFAULT_LONGEST, self.options.longest))
        graph.signature.paddings += known.paddings if known else self._paddings
        self.shortest = axis_sizes(graph, SEQ)[0] if SEQ in graph.signature.axes else 1
        for name, step in FUSION:
            if name not in self.options.skip:
                self._run(name, step)
        self._run_users(self.options.after)
        graph, outputs = self.graph, self.source.proto.graph.output
        found = {info.name: tokens_of(graph, tensor) for info, tensor in zip(outputs, graph.outputs)}
        self.token_outputs = {name: tokens for name, tokens in found.items() if tokens}
        self.interface = padded_interface(graph, outputs)

    def find_free_axes(self) -> None:
        """It runs the whole graph, and only a runtime that splits or pads batches needs the answer."""
        if self.source_varlen == "off" and self.varlen != "packed":
            self.interface = replace(self.interface, free_axes=free_axes(self.graph))

    def finish(self) -> LightModel:
        graph, options = self.graph, self.options
        self.precision = options.precision or self.source_precision
        if self.varlen != self.source_varlen:
            self._run("remove-padding", lambda graph: remove_padding(graph, packed_inputs=self.varlen == "packed"))
            if graph.packing:
                self.interface = packed_interface(self.interface, graph.packing, self.token_outputs)
        if self.precision != "fp32":
            self._run("precision", self._set_precision)
        elif options.keep_fp32:
            raise Error("keep-fp32 applies only with precision fp16 or bf16")
        self.casts = _count_casts(graph)
        if options.target == "native":
            if self.precision != "fp32":
                self._run("nan-guards", delay_nan_guards)
            self.suits_packed_attention = any(suits_packed_attention(graph, node) for node in graph.nodes())
            self._run("lower", lambda graph: lower(graph, options.packed_attention))
        if graph.packing:
            self.interface = replace(self.interface, pads_again=pads_again(graph))
        for node in graph.nodes():
            if fused_op(node.domain, node.op) and "aot" in node.attrs:
                node.attrs["aot"] = int(not options.jit)
        self.metadata = Metadata(self.precision, self.varlen, options.target, self.interface)
        model = export(graph, self.source, self.token_outputs)
        self.metadata.write(model.proto)
        return model

    def with_taps(self, taps: dict[str, gs.Tensor]) -> LightModel:
        return export_taps(self.graph, self.source, taps)

    def report(self, model: LightModel) -> Report:
        return Report(
            counts=self.counts,
            missed=list(dict.fromkeys(self.graph.missed)),
            nodes_before=len(self.source.proto.graph.node),
            nodes_after=len(model.proto.graph.node),
            precision=self.precision,
            varlen=self.varlen,
            target=self.options.target,
            longest=self.graph.signature.longest,
            varlen_applies=self.varlen_applies,
            casts=self.casts,
            kept_fp32=self.kept_wide,
            ranges_from=self.ranges_from,
            passes=self.records,
        )

    def _set_precision(self, graph: Graph) -> None:
        kept = [node for pattern in self.options.keep_fp32 for node in _matching(graph, pattern)]
        large = self._measure() if self.precision == "fp16" else []  # bf16 has fp32's range
        self.kept_wide = [KeptWide(_name(graph, t), peak) for t, peak in large if graph.is_activation(t)]
        self.kept_wide += [KeptWide(_name(graph, node.outputs[0]), None) for node in kept]
        set_precision(graph, self.precision, [tensor for tensor, _ in large], kept)

    def _measure(self) -> list[tuple[gs.Tensor, float]]:
        signature, packing = self.graph.signature, self.graph.packing
        trials = [*generated(signature, self.shortest, signature.longest, bool(packing))]
        trials = [trial for trial in trials if not trial.optional] or trials
        feeds = [trial.feed for trial in (*trials, *sampled(signature, self.samples, bool(packing)))]
        try:
            large = too_large(self.graph, self.with_taps, map(packing.pack, feeds) if packing else feeds)
        except RunFailed:  # a custom op, for one. The report says that nothing was measured.
            return []
        self.ranges_from = "generated inputs" + " and the samples" * bool(self.samples)
        return large

    def _run_users(self, passes: Sequence[UserPass]) -> None:
        for user_pass in passes:
            before = len(self.graph.nodes())
            self.graph = run_user_pass(self.graph, user_pass)
            self._record(getattr(user_pass, "__name__", "user"), before, 0)

    def _run(self, name: str, step: Pass) -> None:
        graph = self.graph
        before, missed = len(graph.nodes()), len(graph.missed)
        try:
            step(graph)
        except Declined as reason:
            raise Unsupported(f"pass {name} cannot go on: {reason}") from None
        graph.remove_dead_nodes()
        self._record(name, before, len(graph.missed) - missed)

    def _record(self, name: str, before: int, declined: int) -> None:
        self.records.append(PassRecord(name, before, len(self.graph.nodes()), declined))
        if self.options.dump is not None:
            path = Path(self.options.dump) / f"{len(self.records):02}-{name.strip('<>')}.onnx"
            export(self.graph, self.source, self.token_outputs).save(path)


def _name(graph: Graph, tensor: gs.Tensor) -> str:
    return graph.source_name(tensor) or tensor.name


def _matching(graph: Graph, pattern: str) -> list[gs.Node]:
    """The nodes with a name, an op type or an output that is `pattern` or matches it."""

    def matches(node: gs.Node) -> bool:
        names = (node.op, origin(node.name), *(_name(graph, tensor) for tensor in node.outputs))
        return any(name == pattern or fnmatch.fnmatchcase(name, pattern) for name in names)

    if found := [node for node in graph.nodes() if graph.is_activation(node.outputs[0]) and matches(node)]:
        return found
    raise Error(f"keep-fp32 {pattern!r} matches no node; `trtfuse explain` lists them, and * stands for any text")


def _count_casts(graph: Graph) -> int:
    return sum(graph.is_activation(node.outputs[0]) for node in graph.nodes("Cast"))
