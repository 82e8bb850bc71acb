"""Infer what an input is from how the graph uses it.

A role chooses example values, and says which inputs are worth examining as masks. No rewrite rests on a role alone.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs
from onnx import TensorProto

from trtfuse.errors import Unsupported
from trtfuse.plugins.ops.base import Role
from trtfuse.plugins.ops.catalog import fused_op

from .signature import BATCH, Axis, Input, InputRole
from .traversal import (
    COMPARISONS,
    LAYOUTS,
    QUANTIZERS,
    RESHAPES,
    ancestors,
    before_quantizers,
    downstream,
    is_lookup,
    is_op,
)

_PRODUCTS = ("MatMul", "Gemm", "Einsum", "Conv", "MatMulInteger", "LayerNormalization", "RMSNormalization")
_MAX_MARKS = 32  # of one constant
_FIRST_CACHE_INPUT = {
    ("", "Attention"): 4,
    ("com.microsoft", "GroupQueryAttention"): 3,
    ("com.microsoft", "MultiHeadAttention"): 6,
}


def describe(tensor: gs.Variable, dims: tuple[int | Axis, ...]) -> Input:
    dtype = np.dtype(tensor.dtype)
    if dtype.kind in "OSU":
        raise Unsupported(f"input {tensor.name!r} holds strings; export the model without its tokenizer")
    copies = list(downstream(tensor, _copies))
    marks = tuple(dict.fromkeys(mark for node, _ in copies for mark in _marks(node)))
    if heights := [height for node, read in copies for height in _table_heights(node, read)]:
        return Input(tensor.name, dtype, dims, "ids", min(heights), marks)
    role = _integer_role(tensor, dims) if dtype.kind in "iub" else _float_role(tensor, dims)
    return Input(tensor.name, dtype, dims, role, marks=marks if role in ("switch", "opaque") else ())


def takes_any_id(tensor: gs.Variable, spec: Input, is_whole: Callable[[gs.Node], bool]) -> bool:
    """Whether ids outside the input's table may be valid. They are not if each reaches that table unchanged.

    `is_whole` says whether a Slice takes all of its input.
    """

    def keeps_all(node: gs.Node, read: gs.Tensor) -> bool:
        if is_op(node, "Cast"):
            return node.attrs["to"] in (TensorProto.INT32, TensorProto.INT64)
        moves = is_op(node, *RESHAPES, "Expand", "Tile", "Transpose") or (is_op(node, "Slice") and is_whole(node))
        return is_op(node, "Concat") or (moves and node.inputs[0] is read)

    heights = [height for node, read in downstream(tensor, keeps_all) for height in _table_heights(node, read)]
    return spec.limit not in heights or any(mark < 0 for mark in spec.marks)  # Gather takes -1 for the last row


class Cache(NamedTuple):
    axis: int  # that of the past tokens
    presents: list[str]  # the names of the tensors that hold it with the new tokens


def cache_of(tensor: gs.Variable) -> Cache | None:
    """The input as a cache, if it is [batch, heads, past, head_size] keys or values, which attention extends."""
    if len(tensor.shape or ()) != 4 or tensor.dtype is None or np.dtype(tensor.dtype).kind in "iub":
        return None
    for node, read in downstream(tensor, _passes_on):
        first = _FIRST_CACHE_INPUT.get((node.domain or "", node.op), len(node.inputs))
        for place, past in enumerate(node.inputs[first : first + 2]):
            if past is read:
                return Cache(2, _names_of(node.outputs[1 + place : 2 + place]))
        is_first = is_op(node, "Concat") and node.inputs[0] is read and not _passes_on(node, read)
        if is_first and (axis := node.attrs["axis"] % 4) and not isinstance(tensor.shape[axis], int):
            onward = downstream(node.outputs[0], lambda reader, _: not reader.domain)
            if any(_attends(reader) for reader, _ in onward):
                return Cache(axis, _names_of(node.outputs))
    return None


def _attends(node: gs.Node) -> bool:
    """Whether the node is attention's softmax, its product with V, or the whole of it."""
    if is_op(node, "MatMul"):
        steps = ancestors(node.inputs[:1], stop=lambda tensor: is_op(tensor.inputs[0], *_PRODUCTS))
        return any(is_op(step, "Softmax") for step in steps)
    return is_op(node, "Softmax") or node.op.endswith("Attention")


def _passes_on(node: gs.Node, read: gs.Tensor) -> bool:
    """Whether the node gives `read` again, in any type. Exporters also append it to an empty constant."""
    if is_op(node, "Concat"):
        return all(x is read or (isinstance(x, gs.Constant) and not x.values.size) for x in node.inputs)
    return is_op(node, "Cast", "Identity")


def _names_of(tensors: list[gs.Tensor]) -> list[str]:
    """Their names, and those of their copies in any type."""
    copies = [
        node.outputs[0] for tensor in tensors for node, read in downstream(tensor, _passes_on) if _passes_on(node, read)
    ]
    return [tensor.name for tensor in (*tensors, *copies)]


def _integer_role(tensor: gs.Variable, dims: tuple[int | Axis, ...]) -> InputRole:
    def stays_glue(node: gs.Node, read: gs.Tensor) -> bool:
        return not (node.domain or is_lookup(node) or node.op in ("Shape", "Softmax", "Attention"))

    reaches_scores = any(_is_score_input(node, read) for node, read in downstream(tensor, stays_glue))
    is_integer = np.dtype(tensor.dtype).kind != "b"
    if all(dim in (1, BATCH) for dim in dims):
        is_length = is_integer and BATCH in dims and reaches_scores
        return "lengths" if is_length else "opaque" if is_integer and not reaches_scores else "switch"
    if is_integer and _holds_positions(tensor):
        return "positions"
    return "mask" if reaches_scores and len(dims) > 1 else "opaque"


def _holds_positions(tensor: gs.Variable) -> bool:
    """Whether the input becomes an angle, or is subtracted from itself."""
    copies = list(downstream(tensor, _copies))
    for node, _ in copies:
        if is_op(node, "Sub") and sum(reader is node for reader, _ in copies) == 2:
            return True

    def scales(node: gs.Node, read: gs.Tensor) -> bool:
        return _copies(node, read) or is_op(node, "Concat", "Div", "Einsum", "MatMul", "Mul")

    return any(is_op(node, "Sin", "Cos") for node, _ in downstream(tensor, scales))


def _float_role(tensor: gs.Variable, dims: tuple[int | Axis, ...]) -> InputRole:
    def is_before_a_product(node: gs.Node, read: gs.Tensor) -> bool:
        is_outer = dims[2:] == (1,) and is_op(node, "MatMul") and any(x is tensor for x in node.inputs)  # mask @ mask^T
        return is_outer or not (node.domain or node.op in (*_PRODUCTS, "Shape"))

    masks = any(_is_score_input(node, read) for node, read in downstream(tensor, is_before_a_product))
    return "mask" if masks and len(dims) > 1 else "data"


def _copies(node: gs.Node, read: gs.Tensor) -> bool:
    """Whether the node's output holds the values of `read`, perhaps with a few replaced."""
    picks = is_op(node, "Where") and node.inputs[0] is not read
    return picks or (is_op(node, *LAYOUTS, "Cast", "Expand", "Tile", "Concat") and node.inputs[0] is read)


def _table_heights(node: gs.Node, read: gs.Tensor) -> list[int]:
    """The number of entries in each stored table that the node indexes with `read`."""
    if op := fused_op(node.domain, node.op):
        given = op.bind(node.inputs)
        lookups = zip(op.inputs_with(Role.IDS), op.inputs_with(Role.TABLE))
        return [given[table].shape[0] for ids, table in lookups if given[ids] is read]
    if is_op(node, "OneHot") and node.inputs[0] is read and isinstance(node.inputs[1], gs.Constant):
        return [int(node.inputs[1].values.item())]
    if is_op(node, "Gather") and node.inputs[1] is read:
        table, axis = node.inputs[0], node.attrs.get("axis", 0)
    elif node.op == "RotaryEmbedding" and not node.domain and node.inputs[-1] is read:
        table, axis = node.inputs[1], 0
    else:
        return []
    table = before_quantizers(table)
    is_table = isinstance(table, gs.Constant) and -len(table.shape) <= axis < len(table.shape)
    return [table.shape[axis]] if is_table else []


def _marks(node: gs.Node) -> list[int]:
    """The integers that the node compares its input with, one of which may be the pad id."""
    if is_op(node, "Cast") and node.attrs["to"] == 9:  # to bool
        return [0]
    constants = [t.values for t in node.inputs if isinstance(t, gs.Constant)] if is_op(node, *COMPARISONS) else []
    return [int(value) for array in constants for value in np.unique(array)[:_MAX_MARKS] if np.isfinite(value)]


def _is_score_input(node: gs.Node, read: gs.Tensor) -> bool:
    """Whether the node uses `read` to mask or bias attention."""
    if op := fused_op(node.domain, node.op):
        given = op.bind(node.inputs)
        return any(given[name] is read for name in op.inputs_with(Role.KEY_MASK, Role.LENGTHS, Role.SCORE_BIAS))
    if node.op.endswith("Attention"):
        return any(tensor is read for tensor in node.inputs[3:])  # those after Q, K and V
    onward = downstream(node.outputs[0], lambda reader, x: _copies(reader, x) or is_op(reader, *QUANTIZERS))
    return is_op(node, "Softmax") and any(reader.op in _PRODUCTS for reader, _ in onward)
