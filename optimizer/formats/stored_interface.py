"""Read an `Interface` from stored JSON. msgspec checks the types, and this module that the parts fit together."""

import math
import re
from dataclasses import replace

import msgspec
from onnx import helper

from trtfuse.passes.ir.assumptions import Assumptions
from trtfuse.passes.ir.packing import CU_SEQLENS, MAX_SEQLEN, Packing

from .interface import TOKENS, Interface, NotRecorded, TensorSpec
from .stored_json import Stored, require, require_keys

_AXIS = re.compile(r"(batch|seq)[0-9]*|tokens")
_DTYPES = {helper.tensor_dtype_to_np_dtype(code).name for code in helper.get_all_tensor_dtypes()}


def read_interface(stored: Stored) -> Interface:
    """Raises one of `DAMAGED`, which names the fault, if `stored` is damaged."""
    if stored.get("assumes") is None:
        interface = replace(msgspec.convert(stored | {"assumes": {}}, Interface), assumes=NotRecorded())
    else:
        interface = msgspec.convert(stored, Interface)
    require_keys(stored, interface)
    _check_tensors(interface)
    source_inputs = {tensor.name for tensor in interface.padded_inputs or interface.inputs}
    require(all(padding.input in source_inputs for padding in interface.paddings), "`paddings` names no input")
    require(set(interface.free_axes) <= {"batch", "seq"}, "`free_axes` may only hold batch and seq")
    assumed = {*interface.assumes.binary_masks, *interface.assumes.pad_ids, *interface.assumes.hidden_ids}
    require(assumed <= source_inputs, "`assumes` names no input")
    assumes_nothing = interface.assumes in (Assumptions(), NotRecorded())
    require(assumes_nothing or bool(interface.paddings), "`assumes` needs `paddings`")
    _check_fills(interface)
    if interface.packing:
        _check_packing(interface, interface.packing)
    else:
        require(not interface.token_outputs and not interface.padded_inputs, "`packing` is missing")
        require(not interface.mixes_rows and not interface.left_padding, "`packing` is missing")
    return interface


def _check_tensors(interface: Interface) -> None:
    require(bool(interface.inputs and interface.outputs), "`inputs` or `outputs` is empty")
    inputs = (*interface.inputs, *interface.padded_inputs)
    axes = {size for tensor in inputs for size in tensor.shape or () if isinstance(size, str)}
    for axis in axes:
        require(bool(_AXIS.fullmatch(axis)) or axis == "batch+1", f"an input has the unknown axis {axis!r}")
    for tensor in inputs:
        require(tensor.shape is not None and None not in tensor.shape, f"input {tensor.name!r} has an unknown size")
    for tensor in (*inputs, *interface.outputs):
        require(tensor.dtype in _DTYPES, f"{tensor.name!r} has the unknown type {tensor.dtype!r}")
    for tensor in interface.outputs:
        is_plain = tensor == TensorSpec(tensor.name, tensor.dtype, tensor.shape)
        require(is_plain, f"output {tensor.name!r} is described as ids")
        for size in tensor.shape or ():
            if isinstance(size, str):
                own_axes = {factor for factor in re.split(r"[*+]", size) if not factor.isdecimal()}
                is_known = bool(own_axes) and own_axes <= axes
                require(is_known, f"output {tensor.name!r} has the size {size!r}, which the inputs do not determine")


def _check_fills(interface: Interface) -> None:
    shapes = {tensor.name: tensor.shape or [] for tensor in interface.outputs}
    for name, texts in interface.fills.items():
        require(name in interface.token_outputs and name in shapes, "`fills` names no packed output")
        width = math.prod(size for size in shapes[name] if isinstance(size, int))
        require(len([float(text) for text in texts]) in (1, width), f"`fills` do not fit output {name!r}")


def _check_packing(interface: Interface, packing: Packing) -> None:
    padded = {tensor.name: tensor.shape or [] for tensor in interface.padded_inputs}
    packed = {tensor.name: tensor.shape or [] for tensor in interface.inputs}
    outputs = {tensor.name: tensor.shape or [] for tensor in interface.outputs}
    wanted = set(padded) - {packing.dropped} | {CU_SEQLENS, MAX_SEQLEN}
    require(set(packed) == wanted, "`inputs` are not the packed form of `padded_inputs`")
    for lengths in (TensorSpec(CU_SEQLENS, "int32", ["batch+1"]), TensorSpec(MAX_SEQLEN, "int32", ["seq"])):
        require(lengths in interface.inputs, f"input {lengths.name!r} is not int32 of shape {lengths.shape}")
    marker = packing.padding.input
    is_marked = marker in packing.orders if packing.dropped is None else marker == packing.dropped
    require(is_marked and marker in padded and bool(packing.orders), "`packing` names the wrong inputs")
    require({"batch", "seq"} <= set(padded[marker]), f"input {marker!r} lacks the batch or the sequence axis")
    require(packing.padding in interface.paddings, "the padding of `packing` is not one of `paddings`")
    for shapes, orders in ((packed, packing.orders), (outputs, interface.token_outputs)):
        for name, shape in shapes.items():
            require(name in orders or TOKENS not in shape, f"the packed tensor {name!r} has no order")
        for name, order in orders.items():
            shape = shapes.get(name, [])
            is_permutation = sorted(order) == list(range(len(shape) + 1))
            require(shape[:1] == [TOKENS] and is_permutation, f"the order {order} does not fit tensor {name!r}")
    for own in interface.inputs:
        source = next((tensor for tensor in interface.padded_inputs if tensor.name == own.name), None)
        if source:
            require(replace(source, shape=own.shape) == own, f"input {own.name!r} differs from its padded form")
    for name, order in packing.orders.items():
        shape = padded[name]
        fits = len(shape) == len(order) and [shape[axis] for axis in order] == ["batch", "seq", *packed[name][1:]]
        require(fits, f"the order {order} does not fit input {name!r}")
