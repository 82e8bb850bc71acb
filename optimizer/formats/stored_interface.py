"""Read an `Interface` from stored JSON. msgspec checks the types, and this module that the parts fit together."""

import math
import re
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import msgspec
from onnx import helper

from trtfuse.passes.ir.assumptions import Assumptions
from trtfuse.passes.ir.packing import CU_SEQLENS, MAX_SEQLEN, Packing

from .interface import TOKENS, Interface

# Earlier files of format 1 lack these.
_OPTIONAL_KEYS = {"pads_again", "limits", "assumes", "mixes_rows", "fills", "left_padding", "empty_caches"}
_AXIS = re.compile(r"(batch|seq)[0-9]*|tokens")
_DTYPES = {helper.tensor_dtype_to_np_dtype(code).name for code in helper.get_all_tensor_dtypes()}


def read_interface(stored: Mapping[str, Any]) -> Interface:
    """Raises ValueError, which names the fault, if `stored` is damaged."""
    for key in (field.name for field in fields(Interface)):
        _require(key in stored or key in _OPTIONAL_KEYS, f"`{key}` is missing")
    interface = msgspec.convert(stored, Interface)
    _check_tensors(interface)
    source_inputs = {tensor.name for tensor in interface.padded_inputs or interface.inputs}
    _require(all(padding.input in source_inputs for padding in interface.paddings), "`paddings` names no input")
    _require(set(interface.free_axes) <= {"batch", "seq"}, "`free_axes` may only hold batch and seq")
    assumed = {*interface.assumes.binary_masks, *interface.assumes.pad_ids, *interface.assumes.hidden_ids}
    _require(assumed <= source_inputs, "`assumes` names no input")
    _require(bool(interface.paddings) or interface.assumes == Assumptions(), "`assumes` needs `paddings`")
    _check_fills(interface)
    if interface.packing:
        _check_packing(interface, interface.packing)
    else:
        _require(not interface.token_outputs and not interface.padded_inputs, "`packing` is missing")
    return interface


def _check_tensors(interface: Interface) -> None:
    inputs = (*interface.inputs, *interface.padded_inputs)
    axes = {size for tensor in inputs for size in tensor.shape or () if isinstance(size, str)}
    for axis in axes:
        _require(bool(_AXIS.fullmatch(axis)) or axis == "batch+1", f"an input has the unknown axis {axis!r}")
    for tensor in (*inputs, *interface.outputs):
        _require(tensor.dtype in _DTYPES, f"{tensor.name!r} has the unknown type {tensor.dtype!r}")
    for tensor in interface.outputs:
        for size in tensor.shape or ():
            factors = re.split(r"[*+]", size) if isinstance(size, str) else []
            is_known = all(factor in axes or factor.isdecimal() for factor in factors)
            _require(is_known, f"output {tensor.name!r} has the size {size!r}, which the inputs do not determine")


def _check_fills(interface: Interface) -> None:
    shapes = {tensor.name: tensor.shape or [] for tensor in interface.outputs}
    for name, texts in interface.fills.items():
        _require(name in interface.token_outputs and name in shapes, "`fills` names no packed output")
        width = math.prod(size for size in shapes[name] if isinstance(size, int))
        _require(len([float(text) for text in texts]) in (1, width), f"`fills` do not fit output {name!r}")


def _check_packing(interface: Interface, packing: Packing) -> None:
    padded = {tensor.name: tensor.shape or [] for tensor in interface.padded_inputs}
    packed = {tensor.name: tensor.shape or [] for tensor in interface.inputs}
    outputs = {tensor.name: tensor.shape or [] for tensor in interface.outputs}
    wanted = set(padded) - {packing.dropped} | {CU_SEQLENS, MAX_SEQLEN}
    _require(set(packed) == wanted, "`inputs` are not the packed form of `padded_inputs`")
    _require((packed[CU_SEQLENS], packed[MAX_SEQLEN]) == (["batch+1"], ["seq"]), "the lengths have the wrong shapes")
    marker = packing.padding.input
    is_marked = marker in packing.orders if packing.dropped is None else marker == packing.dropped
    _require(is_marked and marker in padded and bool(packing.orders), "`packing` names the wrong inputs")
    _require({"batch", "seq"} <= set(padded[marker]), f"input {marker!r} lacks the batch or the sequence axis")
    for shapes, orders in ((packed, packing.orders), (outputs, interface.token_outputs)):
        for name, order in orders.items():
            shape = shapes.get(name, [])
            is_permutation = sorted(order) == list(range(len(shape) + 1))
            _require(shape[:1] == [TOKENS] and is_permutation, f"the order {order} does not fit tensor {name!r}")
    for name, order in packing.orders.items():
        shape = padded[name]
        fits = len(shape) == len(order) and [shape[axis] for axis in order] == ["batch", "seq", *packed[name][1:]]
        _require(fits, f"the order {order} does not fit input {name!r}")


def _require(condition: bool, fault: str) -> None:
    if not condition:
        raise ValueError(fault)
