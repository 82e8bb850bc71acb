"""Say in words how a result differs from its source: in the inputs that it takes, and in its outputs."""

import onnx_graphsurgeon as gs

from trtfuse.passes.ir.traversal import LAYOUTS, NORMS, is_op, kind_of, producer
from trtfuse.passes.varlen.remove_padding import Removal
from trtfuse.plugins.ops.base import Kind

from ..formats.interface import Interface
from .stages import Fused, Source


def assumptions_in_words(interface: Interface) -> list[str]:
    lines = [f"at most {interface.longest} tokens a sequence"] if interface.longest else []
    lines += [f"at most {limit} along the axis {axis}" for axis, limit in interface.limits.items()]
    if interface.packing:
        lines.append("no padding lies between real tokens" if interface.left_padding else "padding is on the right")
    if interface.empty_caches:
        lines.append("the key-value cache is empty, so its inputs and outputs are left out")
    return lines + interface.assumes.in_words()


def has_bare_squeeze(source: Source) -> bool:
    """Whether the source squeezes with no axes, so that its shapes change rank at a batch of 1."""
    nodes = source.model.proto.graph.node
    sizes = {node.output[0] for node in nodes if node.op_type == "Shape"}  # squeezing one of these is harmless
    squeezes = (node for node in nodes if node.op_type == "Squeeze" and node.input[0] not in sizes)
    return any(not any(node.input[1:]) and not node.attribute for node in squeezes)


def shape_notes(source: Source) -> list[str]:
    if has_bare_squeeze(source) and source.signature.axes:
        return ["the source has a Squeeze with no axes; the result keeps a dynamic axis even where its size is 1"]
    return []


def padding_notes(fused: Fused, removal: Removal) -> list[str]:
    """Call this before padding is removed."""
    names = [
        spec.name
        for spec, output in zip(fused.interface.outputs, fused.graph.outputs)
        if spec.name in fused.source.token_outputs and _holds_logits(output) and removal.reach.is_lost(output)
    ]
    where = "docs/variable-length.md shows how to mask"
    return [f"padding holds zeros in {', '.join(names)}, so an argmax can land there; {where}"] if names else []


def _holds_logits(output: gs.Tensor) -> bool:
    """Whether a per-token output comes from a head, and is not the hidden states."""
    while (node := producer(output, *LAYOUTS, "Cast")) is not None:
        output = node.inputs[0]
    node = producer(output)
    return node is not None and not is_op(node, *NORMS) and kind_of(node) not in (Kind.NORM, Kind.EMBEDDING)
