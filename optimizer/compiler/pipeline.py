"""Take one model through the stages: fuse -> unpad -> narrow -> finish. Each returns what the next one takes."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from trtfuse.passes.analysis.dims import axis_sizes
from trtfuse.passes.analysis.padding_reach import free_axes
from trtfuse.passes.analysis.probe_setup import DEFAULT_LONGEST, probe_as, set_up_probes
from trtfuse.passes.analysis.tokens import Tokens, tokens_of
from trtfuse.passes.canonicalize.contrib import expand_contrib
from trtfuse.passes.canonicalize.simplify import simplify
from trtfuse.passes.canonicalize.widen import coarsest_step, precision_of, widen
from trtfuse.passes.ir.graph import Graph
from trtfuse.passes.ir.signature import SEQ, Padding
from trtfuse.passes.lower.nan_guards import delay_nan_guards
from trtfuse.passes.lower.native import lower
from trtfuse.passes.lower.native_packed_attention import suits_packed_attention
from trtfuse.passes.varlen.remove_padding import CannotPack, obstacle, remove_padding
from trtfuse.plugins.ops.catalog import count_families, fused_op

from ..errors import Error, Unsupported
from ..formats.metadata import Metadata, read_metadata
from ..formats.profiles import ProfileSpec
from ..formats.report import Report
from ..onnx_model.light_model import LightModel
from ..onnx_model.normalize import import_graph
from ..options import Settings
from .emit import export
from .infer_interface import packed_interface, padded_interface, padded_signature, pads_again
from .narrowing import narrow_graph
from .pass_list import FUSION, PASS_NAMES
from .pass_manager import PassManager
from .samples import read_samples
from .stages import Compiled, Fused, Narrowed, Source, Unpadded

logger = logging.getLogger(__name__)


def compile_model(
    model: LightModel,
    settings: Settings,
    *,
    to_serve: bool = False,
    paddings: Sequence[Padding] = (),
    packed_attention: bool = False,
) -> Compiled:
    """Run all the stages. The keyword arguments go to `unpad`, `fuse` and `finish`."""
    fused = fuse(model, settings, paddings=paddings)
    try:
        unpadded = unpad(fused, settings, to_serve=to_serve)
    except Unsupported as error:
        if not settings.pack_if_possible:
            raise
        logger.info("starting again with padding, since packing failed part of the way: %s", error)
        settings = replace(settings, pack_if_possible=False)
        unpadded = unpad(fuse(model, settings, paddings=paddings), settings, to_serve=to_serve)
    return finish(narrow(unpadded, settings), settings, packed_attention=packed_attention)


def fuse(model: LightModel, settings: Settings, *, paddings: Sequence[Padding] = (), longest: int = 0) -> Fused:
    """Import the model, find out what its inputs are, and run the fusion passes.

    `paddings` come from another run, for one that skips the attention pass and so cannot find them. `longest` is a
    length to probe at, if the profiles in `settings` do not ask for more.
    """
    if unknown := [name for name in settings.skip if name not in PASS_NAMES]:
        raise Error(f"there is no pass {unknown[0]!r} to skip; the passes are {', '.join(PASS_NAMES)}")
    sizes, earlier = ProfileSpec(settings), read_metadata(model.proto)
    if earlier and earlier.varlen != "off" and settings.varlen not in ("off", earlier.varlen):
        raise Unsupported(f"this model has varlen {earlier.varlen} already; give its source")

    surgeon, passes = import_graph(model), PassManager(model, settings.dump)
    output_types = [tensor.dtype for tensor in surgeon.outputs]
    graph = passes.run_user_passes(Graph(surgeon), settings.before)
    passes.run(graph, "simplify", simplify)
    precision, rounding = earlier.precision if earlier else precision_of(graph), coarsest_step(graph)
    passes.run(graph, "expand-contrib", expand_contrib)
    passes.run(graph, "widen", lambda graph: widen(graph, output_types))

    is_unpadded = earlier is not None and earlier.varlen != "off"
    if earlier and is_unpadded:  # the fusions need padded probes, and have run already
        interface, shortest, token_outputs = earlier.interface, 1, {}
        probe_as(graph, padded_signature(interface), interface.packing)
    else:
        known = earlier.interface if earlier else None
        # An earlier run's fusions are only known to hold up to the length that it probed.
        set_up_probes(graph, (known and known.longest) or max(DEFAULT_LONGEST, longest, sizes.longest))
        graph.signature.paddings += known.paddings if known else paddings
        shortest = axis_sizes(graph, SEQ)[0] if SEQ in graph.signature.axes else 1
        for step in FUSION:
            if step.name not in settings.skip:
                passes.run(graph, step.name, step.run)
        graph = passes.run_user_passes(graph, settings.after)
        token_outputs = _token_outputs(graph, model)
        interface = padded_interface(graph, model.proto.graph.output)

    sizes.check(graph.signature)
    source = Source(
        model=model,
        earlier=earlier,
        precision=precision,
        rounding=rounding,
        signature=graph.signature,
        shortest=shortest,
        token_outputs=token_outputs,
        samples=[] if settings.samples is None else read_samples(settings.samples, graph.signature),
    )
    return Fused(
        source=source,
        graph=graph,
        passes=replace(passes, token_outputs=token_outputs),
        interface=interface,
        counts=count_families(op for node in graph.nodes() if (op := fused_op(node.domain, node.op))),
        varlen_applies=is_unpadded or obstacle(graph) is None,
    )


def unpad(fused: Fused, settings: Settings, *, to_serve: bool = False) -> Unpadded:
    """Remove padding as `settings.varlen` asks.

    With `to_serve`, also find the axes along which a runtime may pad or split a batch. That runs the whole graph.
    """
    graph, interface = fused.graph, fused.interface
    if fused.source.varlen != "off":
        return Unpadded(fused, fused.source.varlen, interface)
    if settings.varlen == "packed" or settings.pack_if_possible:
        try:
            fused.passes.run(graph, "remove-padding", lambda graph: remove_padding(graph, packed_inputs=True))
        except CannotPack as error:
            if not settings.pack_if_possible:
                raise
            logger.info("the model keeps its padding: %s", error)
            graph.remove_dead_nodes()
        else:
            assert graph.packing is not None
            return Unpadded(fused, "packed", packed_interface(interface, graph.packing, fused.source.token_outputs))
    if to_serve:
        interface = replace(interface, free_axes=free_axes(graph))
    if settings.varlen == "inside":
        fused.passes.run(graph, "remove-padding", lambda graph: remove_padding(graph, packed_inputs=False))
    return Unpadded(fused, settings.varlen, interface)


def narrow(unpadded: Unpadded, settings: Settings) -> Narrowed:
    """Convert the graph to half precision, if the settings or the source call for it."""
    fused = unpadded.fused
    precision = settings.precision or fused.source.precision
    if precision == "fp32":
        if settings.keep_fp32:
            raise Error("keep-fp32 applies only with precision fp16 or bf16")
        return Narrowed(unpadded, precision, kept_wide=[], ranges_from=None)
    kept_wide, ranges_from = fused.passes.run(
        fused.graph, "precision", lambda graph: narrow_graph(graph, fused.source, precision, settings.keep_fp32)
    )
    return Narrowed(unpadded, precision, kept_wide, ranges_from)


def finish(narrowed: Narrowed, settings: Settings, *, packed_attention: bool = False) -> Compiled:
    """Lower the graph to its target, and write it as an ONNX model with its metadata.

    With `packed_attention`, the native target uses TensorRT's own packed attention op where it can.
    """
    unpadded, fused = narrowed.unpadded, narrowed.unpadded.fused
    graph, source, interface = fused.graph, fused.source, unpadded.interface
    casts = sum(graph.is_activation(node.outputs[0]) for node in graph.nodes("Cast"))
    target, could_pack_attention = "native" if settings.target == "native" else "plugin", False
    if target == "native":
        if narrowed.precision != "fp32":
            fused.passes.run(graph, "nan-guards", delay_nan_guards)
        could_pack_attention = any(suits_packed_attention(graph, node) for node in graph.nodes())
        fused.passes.run(graph, "lower", lambda graph: lower(graph, packed_attention))
    if graph.packing:
        interface = replace(interface, pads_again=pads_again(graph))
    for node in graph.nodes():
        if fused_op(node.domain, node.op) and "aot" in node.attrs:
            node.attrs["aot"] = int(not settings.jit)

    metadata = Metadata(narrowed.precision, unpadded.varlen, target, interface)
    model = export(graph, source.model, source.token_outputs)
    metadata.write(model.proto)
    report = Report(
        counts=fused.counts,
        missed=list(dict.fromkeys(graph.missed)),
        nodes_before=len(source.model.proto.graph.node),
        nodes_after=len(model.proto.graph.node),
        precision=narrowed.precision,
        varlen=unpadded.varlen,
        target=target,
        longest=source.signature.longest,
        varlen_applies=fused.varlen_applies,
        casts=casts,
        kept_fp32=narrowed.kept_wide,
        ranges_from=narrowed.ranges_from,
        passes=fused.passes.records,
    )
    return Compiled(source, graph, model, metadata, report, could_pack_attention)


def _token_outputs(graph: Graph, model: LightModel) -> dict[str, Tokens]:
    layouts = {info.name: tokens_of(graph, tensor) for info, tensor in zip(model.proto.graph.output, graph.outputs)}
    return {name: tokens for name, tokens in layouts.items() if tokens}
