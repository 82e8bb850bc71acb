"""Take one model through the stages: fuse -> unpad -> narrow -> finish. Each returns what the next one takes."""

import functools
from collections.abc import Sequence
from dataclasses import replace

from trtfuse.passes.analysis.padding_reach import free_axes
from trtfuse.passes.analysis.probe_setup import DEFAULT_LONGEST, cache_refusal, probe_as, set_up_probes
from trtfuse.passes.analysis.tokens import Tokens, tokens_of
from trtfuse.passes.canonicalize.contrib.expand import expand_contrib
from trtfuse.passes.canonicalize.heads import rotary_limit
from trtfuse.passes.canonicalize.simplify import simplify
from trtfuse.passes.canonicalize.widen import coarsest_step, precision_of, widen
from trtfuse.passes.ir.assumptions import Assumptions
from trtfuse.passes.ir.graph import Graph
from trtfuse.passes.ir.signature import SEQ, Padding
from trtfuse.passes.lower.bytes import has_bytes, widen_bytes
from trtfuse.passes.lower.length_guard import guard_lengths, is_guarded
from trtfuse.passes.lower.nan_guards import delay_nan_guards
from trtfuse.passes.lower.native import lower
from trtfuse.passes.lower.native_packed_attention import suits_packed_attention
from trtfuse.passes.lower.quantize import Recipe, quantize
from trtfuse.passes.varlen.remove_padding import CannotPack, Removal, plan_removal, remove_padding
from trtfuse.plugins.ops.catalog import count_families, fused_op

from ..errors import Error, Unsupported
from ..formats.metadata import Metadata, read_metadata
from ..formats.profiles import ProfileSpec
from ..formats.report import Report
from ..formats.tasks import tasks_of
from ..onnx_model.empty_caches import with_empty_caches
from ..onnx_model.light_model import LightModel
from ..onnx_model.normalize import import_graph
from ..options import Settings
from .caveats import assumptions_in_words, shape_notes, why_padded
from .eight_bits import describe_quantization
from .emit import export
from .infer_interface import axis_limits, packed_interface, padded_interface, padded_signature, pads_again
from .narrowing import narrow_graph
from .pass_list import FUSION, PASS_NAMES
from .pass_manager import PassManager
from .samples import read_samples, sentence_batches
from .stages import Compiled, Fused, Narrowed, Peaks, Source, Unpadded
from .text_source import cut_at, describe_text, fit_text


def compile_model(
    model: LightModel,
    settings: Settings,
    *,
    paddings: Sequence[Padding] = (),
    recipes: Sequence[Recipe | None] = (),
    packed_attention: bool = False,
) -> Compiled:
    """Run all the stages. The keyword arguments go to `fuse`, `narrow` and `finish`."""
    unpadded = unpad(fuse(model, settings, paddings=paddings), settings)
    return finish(narrow(unpadded, settings, recipes=recipes), settings, packed_attention=packed_attention)


def fuse(model: LightModel, settings: Settings, *, paddings: Sequence[Padding] = (), longest: int = 0) -> Fused:
    """Import the model, find out what its inputs are, and run the fusion passes.

    `paddings` come from another run, for one that skips the attention pass and so cannot find them. `longest` is a
    length to probe at, if the profiles in `settings` do not ask for more.
    """
    if unknown := [name for name in settings.skip if name not in PASS_NAMES]:
        raise Error(f"there is no pass {unknown[0]!r} to skip; the passes are {', '.join(PASS_NAMES)}")
    sizes, earlier = ProfileSpec(settings), read_metadata(model.proto)
    if earlier and earlier.varlen != "off" and settings.varlen not in ("auto", "off", earlier.varlen):
        raise Unsupported(f"this model has varlen {earlier.varlen} already; give its source")

    model = with_empty_caches(model)
    surgeon, passes = import_graph(model), PassManager(model, settings.dump)
    output_types = [tensor.dtype for tensor in surgeon.outputs]
    graph = passes.run_user_passes(Graph(surgeon), settings.before)
    passes.run(graph, "simplify", simplify)
    precision, rounding = earlier.precision if earlier else precision_of(graph), coarsest_step(graph)
    most_positions = rotary_limit(graph)
    passes.run(graph, "expand-contrib", expand_contrib)
    passes.run(graph, "widen", lambda graph: widen(graph, output_types))

    packable: Removal | CannotPack | None
    if earlier and earlier.varlen != "off":  # the fusions need padded probes, and have run already
        interface, shortest, token_outputs, packable = earlier.interface, 1, {}, None
        probe_as(graph, padded_signature(interface), interface.packing)
    else:
        known = earlier.interface if earlier else None
        longest = max(DEFAULT_LONGEST, longest, sizes.longest)
        # An earlier run's fusions are only known to hold up to the length that it probed.
        set_up_probes(graph, min(longest, most_positions or longest), axis_limits(known) if known else None)
        if model.empty_caches and _predicts_tokens(graph):
            raise cache_refusal(model.empty_caches[0])
        graph.signature.needs_limit |= is_guarded(graph)  # a pass may take the guard for the identity
        graph.signature.paddings += known.paddings if known else paddings
        graph.signature.assumes = known.assumes if known else Assumptions()
        shortest = _shortest_probe(graph)
        for step in FUSION:
            if step.name not in settings.skip:
                passes.run(graph, step.name, step.run)
        graph = passes.run_user_passes(graph, settings.after)
        token_outputs = _token_outputs(graph, model)
        interface = padded_interface(graph, model.proto.graph.output)
        interface = replace(interface, empty_caches=known.empty_caches if known else model.empty_caches)
        try:
            packable = plan_removal(graph, packed_inputs=True)
            graph.signature.pads_on_left = -1 in packable.assumes.real_columns
        except CannotPack as error:
            packable = error.with_traceback(None)

    text, text_notes = fit_text(model, earlier, graph.signature, sizes.longest)
    takes_pairs = "logits" in interface.pooled_outputs
    if settings.max_length:
        text = cut_at(settings.max_length, text, graph.signature, sizes.longest, takes_pairs)
    sizes.check(graph.signature)
    source = Source(
        model=model,
        earlier=earlier,
        precision=precision,
        rounding=rounding,
        signature=graph.signature,
        shortest=shortest,
        token_outputs=token_outputs,
        samples=[] if settings.samples is None else read_samples(settings.samples, graph.signature, text, takes_pairs),
        text=text,
        takes_pairs=takes_pairs,
        sentences=sentence_batches(graph.signature, text, takes_pairs) if text else [],
        notes=[*model.notes, *text_notes],
    )
    return Fused(
        source=source,
        graph=graph,
        passes=replace(passes, token_outputs=token_outputs),
        interface=interface,
        counts=count_families(op for node in graph.nodes() if (op := fused_op(node.domain, node.op))),
        packable=packable,
    )


def unpad(fused: Fused, settings: Settings) -> Unpadded:
    """Remove padding as `settings.varlen` asks, and find the axes along which a runtime may pad or split a batch."""
    graph, interface, packable = fused.graph, fused.interface, fused.packable
    if packable is None:
        return Unpadded(fused, fused.source.varlen, interface)
    if isinstance(packable, CannotPack) and settings.varlen == "packed":
        raise packable
    wants_packed = settings.varlen == "auto" and fused.packs_by_default
    if isinstance(packable, Removal) and (settings.varlen == "packed" or wants_packed):
        interface = packed_interface(interface, packable, fused.source.token_outputs)
        _remove_padding(fused, packable)
        return Unpadded(fused, "packed", interface)
    axes, assumes = free_axes(graph, packable.reach if isinstance(packable, Removal) else None)
    graph.signature.assumes |= assumes
    if settings.varlen == "inside":
        _remove_padding(fused, plan_removal(graph, packed_inputs=False))
    return Unpadded(fused, "inside" if settings.varlen == "inside" else "off", replace(interface, free_axes=axes))


def _remove_padding(fused: Fused, removal: Removal) -> None:
    fused.passes.run(fused.graph, "remove-padding", functools.partial(remove_padding, removal=removal))


def narrow(
    unpadded: Unpadded, settings: Settings, peaks: Peaks | None = None, recipes: Sequence[Recipe | None] = ()
) -> Narrowed:
    """Quantize by the `recipes`, and convert the rest to half precision if the settings or the source call for it."""
    fused = unpadded.fused
    if recipes:
        fused.passes.run(fused.graph, "quantize", lambda graph: quantize(graph, recipes))
    precision = settings.precision or fused.source.precision
    if precision == "fp32":
        if settings.keep_fp32:
            raise Error("keep-fp32 applies only with precision fp16 or bf16")
        return Narrowed(unpadded, precision, kept_wide=[], peaks=Peaks({}, None))
    kept_wide, measured = fused.passes.run(
        fused.graph, "precision", lambda graph: narrow_graph(graph, fused.source, precision, settings.keep_fp32, peaks)
    )
    return Narrowed(unpadded, precision, kept_wide, measured)


def finish(narrowed: Narrowed, settings: Settings, *, packed_attention: bool = False) -> Compiled:
    """Lower the graph to its target, and write it as an ONNX model with its metadata.

    With `packed_attention`, the native target uses TensorRT's own packed attention op where it can.
    """
    unpadded, fused = narrowed.unpadded, narrowed.unpadded.fused
    graph, source = fused.graph, fused.source
    interface = replace(unpadded.interface, assumes=source.signature.assumes)
    casts = sum(graph.is_activation(node.outputs[0]) for node in graph.nodes("Cast"))
    quantization = describe_quantization(graph)
    target, could_pack_attention = "native" if settings.target == "native" else "plugin", False
    if target == "native":
        if narrowed.precision != "fp32":
            fused.passes.run(graph, "nan-guards", delay_nan_guards)
        could_pack_attention = any(suits_packed_attention(graph, node) for node in graph.nodes())
        fused.passes.run(graph, "lower", lambda graph: lower(graph, packed_attention))
    if has_bytes(graph):
        fused.passes.run(graph, "widen-bytes", widen_bytes)
    if source.signature.needs_limit:
        fused.passes.run(graph, "guard-lengths", guard_lengths)
    if graph.packing:
        interface = replace(interface, pads_again=pads_again(graph))
    for node in graph.nodes():
        if fused_op(node.domain, node.op) and "aot" in node.attrs:
            node.attrs["aot"] = int(not settings.jit)

    rounds_to = source.earlier.quantize if source.earlier else None
    if quantization and quantization.scaling != "weights only":
        rounds_to = quantization.format
    metadata = Metadata(
        precision=narrowed.precision,
        varlen=unpadded.varlen,
        target=target,
        interface=interface,
        tasks=tasks_of(interface),
        pooling=source.pooling,
        normalize=source.normalize,
        text=source.text,
        quantize=rounds_to,
        losses=None,
        origin=source.origin,
    )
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
        ranges_from=narrowed.peaks.measured_on,
        passes=fused.passes.records,
        notes=[*source.notes, *shape_notes(source)],
        explicit_biases=graph.explicit_biases,
        padded_again=graph.padded_again,
        pooling=source.pooling,
        normalize=source.normalize,
        origin=source.origin,
        quantization=quantization,
        text=describe_text(source.text, source.signature, ProfileSpec(settings).longest) if source.text else None,
        assumes=assumptions_in_words(interface),
        varlen_obstacle=fused.obstacle,
    )
    if settings.varlen == "auto" and unpadded.varlen == "off":
        report.notes.append(why_padded(fused))
    return Compiled(source, graph, model, metadata, report, narrowed.peaks, could_pack_attention)


def _shortest_probe(graph: Graph) -> int:
    for tensor, spec in zip(graph.inputs, graph.signature.inputs):
        if SEQ in spec.dims:
            return graph.probes[0].shape(tensor)[spec.dims.index(SEQ)]
    return 1


def _token_outputs(graph: Graph, model: LightModel) -> dict[str, Tokens]:
    layouts = {info.name: tokens_of(graph, tensor) for info, tensor in zip(model.proto.graph.output, graph.outputs)}
    return {name: tokens for name, tokens in layouts.items() if tokens}


def _predicts_tokens(graph: Graph) -> bool:
    """Whether an output has a logit for each id. A cache is then there for decoding, and would not stay empty."""
    vocabulary = max(spec.limit for spec in graph.signature.inputs)
    return not vocabulary or any(graph.probes[0].shape(output)[-1:] == (vocabulary,) for output in graph.outputs)
