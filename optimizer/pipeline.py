"""The pass manager: a plain list of named passes, a record of what each did, and a dump after each on request."""

from collections import Counter
from collections.abc import Callable, Collection
from pathlib import Path

import onnx

from trtfuse.dialect import split_weights, to_dialect
from trtfuse.export import export
from trtfuse.files import PathLike, write_bytes
from trtfuse.metadata import Metadata, read_metadata
from trtfuse.options import Options
from trtfuse.passes.attention import fuse_attention
from trtfuse.passes.convert import from_proto
from trtfuse.passes.embed_norm import fuse_embed_norm
from trtfuse.passes.expand import expand_products
from trtfuse.passes.fully_connected import fuse_fully_connected
from trtfuse.passes.graph import Graph
from trtfuse.passes.layouts import collapse_layouts
from trtfuse.passes.lower import lower
from trtfuse.passes.merge_qkv import merge_qkv
from trtfuse.passes.norms import canonical_norms
from trtfuse.passes.precision import set_precision
from trtfuse.passes.probing import DEFAULT_LONGEST, set_up_probes
from trtfuse.passes.shape_reads import resolve_shape_reads
from trtfuse.passes.signature import SEQ
from trtfuse.passes.simplify import simplify
from trtfuse.passes.sizes import axis_sizes
from trtfuse.passes.skip_norm import fuse_skip_norm
from trtfuse.passes.tokens import Tokens, tokens_of
from trtfuse.passes.unpad import obstacle, remove_padding
from trtfuse.passes.widen import precision_of, widen
from trtfuse.plugins.catalog import FAMILIES, fused_op
from trtfuse.plugins.errors import Error, Unsupported
from trtfuse.report import PassRecord, Report

Step = Callable[[Graph], None]

# A name may stand twice. Any of these can be skipped: the result is then less fused, and still right.
FUSION: list[tuple[str, Step]] = [
    ("simplify", simplify),
    ("expand-products", expand_products),
    ("resolve-shapes", resolve_shape_reads),
    ("simplify", simplify),
    ("norms", canonical_norms),
    ("attention", fuse_attention),
    ("collapse-layouts", collapse_layouts),
    ("fully-connected", fuse_fully_connected),
    ("collapse-layouts", collapse_layouts),
    ("merge-qkv", merge_qkv),
    ("embed-norm", fuse_embed_norm),
    ("skip-norm", fuse_skip_norm),
    ("collapse-layouts", collapse_layouts),
]
PASS_NAMES = tuple(dict(FUSION))


class Pipeline:
    """One model on its way through the passes. `fuse` comes first, and leaves all that is known about the source."""

    def __init__(
        self, source: onnx.ModelProto, options: Options, skip: Collection[str] = (), dump: PathLike | None = None
    ):
        if unknown := [name for name in skip if name not in PASS_NAMES]:
            raise Error(f"there is no pass {unknown[0]!r} to skip; the passes are {', '.join(PASS_NAMES)}")
        self.earlier = read_metadata(source)
        if self.earlier and self.earlier.varlen != "off":
            raise Unsupported(
                f"trtfuse has removed this model's padding already ({self.earlier.varlen}); give its source"
            )
        self.source, self.options, self._skip, self._dump = source, options, skip, dump
        light, weights = split_weights(source)
        surgeon = from_proto(to_dialect(light).graph, weights)
        self._output_types = [tensor.dtype for tensor in surgeon.outputs]
        self.graph = Graph(surgeon)
        self.records: list[PassRecord] = []
        self.token_outputs: dict[str, Tokens] = {}

    def fuse(self) -> None:
        graph = self.graph
        self._run("simplify", simplify)
        self.source_precision = precision_of(graph)
        self._run("widen", lambda graph: widen(graph, self._output_types))
        longest = max(DEFAULT_LONGEST, self.options.longest)
        if self.earlier and self.earlier.longest:  # its fusions hold only as far as they were probed
            longest = self.earlier.longest
        set_up_probes(graph, longest)
        self.shortest = axis_sizes(graph, SEQ)[0] if SEQ in graph.signature.axes else 1
        for name, step in FUSION:
            if name not in self._skip:
                self._run(name, step)
        families = Counter(op.family for node in graph.nodes() if (op := fused_op(node.domain, node.op)))
        self.counts = {family: families[family] for family in FAMILIES}
        self.varlen_applies = obstacle(graph) is None
        found = {info.name: tokens_of(graph, tensor) for info, tensor in zip(self.source.graph.output, graph.outputs)}
        self.token_outputs = {name: tokens for name, tokens in found.items() if tokens}

    def finish(self) -> onnx.ModelProto:
        graph, options = self.graph, self.options
        self.precision = options.precision or self.source_precision
        if options.varlen != "off":
            self._run("remove-padding", lambda graph: remove_padding(graph, packed_inputs=options.varlen == "packed"))
        if self.precision != "fp32":
            self._run("precision", lambda graph: set_precision(graph, self.precision))
        if options.target == "native":
            self._run("lower", lower)
        for node in graph.nodes():
            if fused_op(node.domain, node.op) and "aot" in node.attrs:
                node.attrs["aot"] = int(not options.jit)
        model = export(graph, self.source, self.token_outputs)
        Metadata(self.precision, options.varlen, options.target, graph.signature.longest).write(model)
        return model

    def report(self, model: onnx.ModelProto) -> Report:
        return Report(
            counts=self.counts,
            missed=list(dict.fromkeys(self.graph.missed)),
            nodes_before=len(self.source.graph.node),
            nodes_after=len(model.graph.node),
            precision=self.precision,
            varlen=self.options.varlen,
            target=self.options.target,
            longest=self.graph.signature.longest,
            varlen_applies=self.varlen_applies,
            passes=self.records,
        )

    def _run(self, name: str, step: Step) -> None:
        graph = self.graph
        before, missed = len(graph.nodes()), len(graph.missed)
        step(graph)
        graph.tidy()
        self.records.append(PassRecord(name, before, len(graph.nodes()), len(graph.missed) - missed))
        if self._dump is not None:
            model = export(graph, self.source, self.token_outputs)
            write_bytes(Path(self._dump) / f"{len(self.records):02}-{name}.onnx", model.SerializeToString())
