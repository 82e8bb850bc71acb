"""Work out a result's interface from its graph."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from trtfuse.passes.analysis.tokens import Tokens
from trtfuse.passes.ir.declined import Declined
from trtfuse.passes.ir.dims import Dim, dims
from trtfuse.passes.ir.graph import Graph
from trtfuse.passes.ir.packing import CU_SEQLENS, MAX_SEQLEN
from trtfuse.passes.ir.serde import CAPTURES
from trtfuse.passes.ir.signature import Axis, Input, InputRole, Signature
from trtfuse.passes.ir.traversal import DATA_DEPENDENT, ancestors
from trtfuse.passes.varlen.remove_padding import Removal

from ..formats.interface import TOKENS, DimExpr, Interface, TensorSpec, declared


def padded_interface(graph: Graph, outputs: Sequence[onnx.ValueInfoProto]) -> Interface:
    """The interface of a graph whose padding has not been removed."""
    signature = graph.signature
    described = [_output(graph, tensor, said) for tensor, said in zip(graph.outputs, declared(outputs))]
    limits = {axis_name(axis): size for axis, size in signature.limits.items()}
    return Interface(
        input_tensors(signature), described, signature.longest, paddings=list(signature.paddings), limits=limits
    )


def axis_limits(interface: Interface) -> dict[Axis, int]:
    """The limit of each sequence axis of a stored interface."""
    names = {size for spec in interface.padded_inputs or interface.inputs for size in spec.shape or ()}
    return {_axis(name): limit for name in names if isinstance(name, str) and (limit := interface.limit(name))}


def input_tensors(signature: Signature) -> list[TensorSpec]:
    return [
        TensorSpec(
            spec.name,
            spec.dtype.name,
            [axis_name(d) if isinstance(d, Axis) else d for d in spec.dims],
            spec.limit or None,
            list(spec.marks) if spec.role == "ids" else [],
            spec.takes_any_id,
        )
        for spec in signature.inputs
    ]


def padded_signature(interface: Interface) -> Signature:
    """Rebuild the source's signature from a stored interface, for a result whose inputs are packed."""
    inputs = []
    for tensor in interface.padded_inputs or interface.inputs:
        shape = tuple(_axis(size) if isinstance(size, str) else size or 1 for size in tensor.shape or ())
        padding = next((padding for padding in interface.paddings if padding.input == tensor.name), None)
        role: InputRole = "opaque" if np.dtype(tensor.dtype).kind in "iub" else "data"
        if tensor.limit or padding:
            role = "ids" if tensor.limit else "mask"
        marks = tuple(dict.fromkeys([padding.value, *tensor.marks] if padding and tensor.limit else tensor.marks))
        inputs.append(
            Input(tensor.name, np.dtype(tensor.dtype), shape, role, tensor.limit or 0, marks, tensor.takes_any_id)
        )
    assumes, paddings = interface.assumes, list(interface.paddings)
    return Signature(inputs, interface.longest, paddings, assumes=assumes, pads_on_left=-1 in assumes.real_columns)


def packed_interface(padded: Interface, removal: Removal, token_outputs: Mapping[str, Tokens]) -> Interface:
    packing = removal.packing
    assert packing is not None

    def packed(tensor: TensorSpec, orders: Mapping[str, list[int]]) -> TensorSpec:
        if tensor.name not in orders or tensor.shape is None:
            return tensor
        return replace(tensor, shape=[TOKENS, *(tensor.shape[axis] for axis in orders[tensor.name][2:])])

    inputs = [packed(tensor, packing.orders) for tensor in padded.inputs if tensor.name != packing.dropped]
    inputs += [TensorSpec(CU_SEQLENS, "int32", ["batch+1"]), TensorSpec(MAX_SEQLEN, "int32", ["seq"])]
    orders = {name: tokens.order for name, tokens in token_outputs.items()}
    outputs = [packed(tensor, orders) for tensor in padded.outputs]
    fills = {spec.name: [*map(str, map(float, fill))] for spec, fill in zip(outputs, removal.output_fills) if any(fill)}
    return replace(
        padded,
        inputs=inputs,
        outputs=outputs,
        packing=packing,
        token_outputs=orders,
        padded_inputs=padded.inputs,
        mixes_rows=removal.mixes_rows,
        fills=fills,
        left_padding=removal.takes_left_padding,
    )


def pads_again(graph: Graph) -> bool:
    """Whether a packed graph gathers the rows of any activation into [batch, seq, ...]."""
    gathers = [node for node in graph.nodes("Gather") if graph.is_activation(node.inputs[0])]
    try:
        return any(graph.rank(node.inputs[1]) > 1 for node in gathers)
    except Declined:
        return True


def _output(graph: Graph, tensor: gs.Tensor, said: TensorSpec) -> TensorSpec:
    try:
        shape, dtype = [*map(_size, dims(graph, tensor))], graph.dtype(tensor).name
    except Declined:
        return said
    if any(n.op in DATA_DEPENDENT or CAPTURES in n.attrs for n in ancestors([tensor])):
        is_declared = said.shape is not None and len(said.shape) == len(shape)
        if is_declared and said.shape:  # past such a node, only the file may know a size
            shape = [stated if size is None else size for size, stated in zip(shape, said.shape)]
    return TensorSpec(said.name, dtype, shape)


def _size(dim: Dim | None) -> DimExpr:
    if dim is None or not dim.axes:
        return dim and dim.factor
    axes = "*".join(map(axis_name, dim.axes))
    return axes if dim.factor == 1 else f"{dim.factor}*{axes}"


def _axis(name: str) -> Axis:
    kind = name.rstrip("0123456789")
    return Axis("batch" if kind == "batch" else "seq", int(name[len(kind) :] or 0))


def axis_name(axis: Axis) -> str:
    return f"{axis.kind}{axis.index or ''}"
