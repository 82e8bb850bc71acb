"""A model's inputs: the role of each, inferred from how the graph uses it, and example values for them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import onnx_graphsurgeon as gs

from trtfuse.errors import Unsupported
from trtfuse.plugins.ops.base import Role
from trtfuse.plugins.ops.catalog import fused_op

from .traversal import LAYOUTS, downstream, is_lookup, is_op

InputRole = Literal["ids", "mask", "data"]
# Where example inputs have their padding. "wide" is right padding with three columns that no row uses.
# "mixed" draws different holes for each input, which shows whether attention masks by the ids or by the mask input.
# "extreme" has a full row and an almost empty one, so some row spans the whole length whether 1 means real or padding.
Pattern = Literal["right", "wide", "left", "holes", "mixed", "extreme"]

_PRODUCTS = ("MatMul", "Gemm", "Einsum", "Conv", "MatMulInteger", "LayerNormalization", "RMSNormalization")
_COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")


@dataclass(frozen=True, order=True)
class Axis:
    """A dynamic size. An `index` above 0 marks a further, independent axis of that kind, such as a decoder's length."""

    kind: Literal["batch", "seq"]
    index: int = 0


BATCH, SEQ = Axis("batch"), Axis("seq")


@dataclass(frozen=True)
class Input:
    name: str
    dtype: np.dtype
    dims: tuple[int | Axis, ...]
    role: InputRole
    limit: int = 0  # for ids: the rows of their smallest table
    marks: tuple[int, ...] = ()  # for ids: the constants that the graph compares them with

    def shape(self, sizes: Mapping[Axis, int]) -> tuple[int, ...]:
        return tuple(sizes[dim] if isinstance(dim, Axis) else dim for dim in self.dims)


@dataclass(frozen=True)
class Padding:
    """How an input marks padding. Real tokens differ from `value`, or equal it if `inverted`.

    If `counted`, the model uses only the number of real tokens, and treats that many on the left as real.
    """

    input: str
    value: int = 0
    inverted: bool = False
    counted: bool = False

    @property
    def fill(self) -> int:
        """The input's value at padded positions."""
        return self.value + self.inverted

    def marked(self, array: np.ndarray) -> np.ndarray:
        """bool [batch, seq]: the tokens that the input marks as real."""
        return ((array == self.value) if self.inverted else (array != self.value)).reshape(len(array), -1)

    def real(self, array: np.ndarray) -> np.ndarray:
        """bool [batch, seq]: the tokens that the model treats as real."""
        real = self.marked(array)
        return np.arange(real.shape[1]) < real.sum(1, keepdims=True) if self.counted else real


@dataclass
class Signature:
    inputs: list[Input]
    longest: int | None = None  # the longest sequence that was probed, if the length is dynamic
    paddings: list[Padding] = field(default_factory=list)  # those that attention masks by

    @property
    def axes(self) -> list[Axis]:
        return sorted({dim for spec in self.inputs for dim in spec.dims if isinstance(dim, Axis)})

    def sizes(self, batch: int, seq: int) -> dict[Axis, int]:
        """A size for each axis. Axes of the same kind get different sizes, and none exceeds `longest`."""
        sizes = {}
        for axis in self.axes:
            size = (batch if axis.kind == "batch" else seq) + 3 * axis.index
            too_long = axis.kind == "seq" and self.longest is not None and size > self.longest
            sizes[axis] = max(1, min(seq, self.longest or seq) - axis.index) if too_long else size
        return sizes

    def real(self, feed: Mapping[str, np.ndarray]) -> np.ndarray | None:
        """bool [batch, seq]: the real tokens of a feed, or None if no input marks padding."""
        return next((padding.real(feed[padding.input]) for padding in self.paddings), None)

    def feed(
        self, sizes: Mapping[Axis, int], pattern: Pattern, seed: int = 0, lengths: np.ndarray | None = None
    ) -> dict[str, np.ndarray]:
        """Example inputs like a tokenizer's. `lengths` overrides the pattern for inputs with a value a token."""
        feed = {}
        for index, spec in enumerate(self.inputs):
            rng, shape = np.random.default_rng([seed, index]), spec.shape(sizes)
            padding = next((padding for padding in self.paddings if padding.input == spec.name), None)
            if spec.role == "data":
                value: np.ndarray = rng.normal(size=shape)
            elif spec.role == "mask" and len(shape) < 2:  # lengths, or a switch
                value = rng.integers(1, sizes.get(SEQ, 1) + 1, shape)
            else:
                real = _spread(shape, pattern, seed + index * (pattern == "mixed"))
                if (
                    lengths is not None
                    and shape[:1] == lengths.shape
                    and math.prod(shape[1:]) == max(shape[1:], default=0)
                ):
                    real = (np.arange(max(shape[1:])) < lengths[:, None]).reshape(shape)
                if spec.role == "ids":
                    value = _ids(spec, real, padding, pattern, rng)
                else:
                    value = ~real if padding and padding.inverted else real
            feed[spec.name] = np.array(value, spec.dtype, order="C")
        return feed


def real_tokens(batch: int, seq: int, pattern: Pattern, seed: int) -> np.ndarray:
    """bool [batch, seq]. Each row has a real token."""
    rng = np.random.default_rng([seed, batch, seq])
    lengths = rng.integers(1, seq + 1, batch)
    lengths[0], lengths[-1] = (seq + 1) // 2, seq
    real = np.arange(seq) < np.maximum(1, lengths - 3 * (pattern == "wide"))[:, None]
    if pattern in ("holes", "mixed"):
        real &= (rng.random(real.shape) > 0.3) | (np.arange(seq) == 0)
    if pattern == "extreme":
        real[:-1] = np.arange(seq) == seq // 2
    return real[:, ::-1] if pattern == "left" else real


def _spread(shape: tuple[int, ...], pattern: Pattern, seed: int) -> np.ndarray:
    """The result of `real_tokens`, extended to an input's shape."""
    if len(shape) < 2:
        return np.ones(shape, bool)
    if max(shape[1:]) == math.prod(shape[1:]):
        return real_tokens(shape[0], max(shape[1:]), pattern, seed).reshape(shape)
    keys = real_tokens(shape[0], shape[-1], pattern, seed).reshape(shape[0], *[1] * (len(shape) - 2), -1)
    return keys & (np.random.default_rng(seed).random(shape) > 0.3) | np.eye(shape[-2], shape[-1], dtype=bool)


def _ids(
    spec: Input, real: np.ndarray, padding: Padding | None, pattern: Pattern, rng: np.random.Generator
) -> np.ndarray:
    """Random ids. Half follow Zipf's law, and a long input includes the first and last ids of the table.

    Those are the frequent and the special tokens, which cause a model's largest activations.
    """
    ordinary = np.delete(np.arange(spec.limit), [mark for mark in spec.marks if 0 <= mark < spec.limit])
    count = max(1, len(ordinary))
    frequent = np.exp(rng.uniform(0, np.log(count + 1), real.shape)).astype(int).clip(max=count) - 1
    ranks = np.where(rng.random(real.shape) < 0.5, frequent, rng.integers(0, count, real.shape))
    if real.size >= 256:
        ranks.flat[rng.choice(real.size, 128, replace=False)] = np.arange(-8, 120) % count
    ids = ordinary[ranks] if len(ordinary) else ranks
    marks = [mark for mark in spec.marks if 0 <= mark < spec.limit] or [0]
    fill = padding.value if padding else rng.choice(marks, real.shape) if pattern == "mixed" else marks[0]
    return np.where(real, ids, fill)


def describe(tensor: gs.Variable, dims: tuple[int | Axis, ...]) -> Input:
    """Infer an input's role from the nodes that read it."""
    dtype = np.dtype(tensor.dtype)
    if dtype.kind in "OSU":
        raise Unsupported(f"input {tensor.name!r} holds strings; export the model without its tokenizer")
    copies = list(downstream(tensor, _copies))
    heights = [height for node, read in copies for height in _table_heights(node, read)]
    if heights:
        marks = tuple(dict.fromkeys(mark for node, _ in copies for mark in _marks(node)))
        return Input(tensor.name, dtype, dims, "ids", min(heights), marks)
    if dtype.kind in "iub":
        return Input(tensor.name, dtype, dims, "mask")

    def is_before_a_product(node: gs.Node, read: gs.Tensor) -> bool:
        is_outer = dims[2:] == (1,) and is_op(node, "MatMul") and any(x is tensor for x in node.inputs)  # mask @ mask^T
        return is_outer or not (node.domain or node.op in (*_PRODUCTS, "Shape"))

    before_a_product = downstream(tensor, is_before_a_product)
    masks = any(_is_score_input(node, read) for node, read in before_a_product)
    return Input(tensor.name, dtype, dims, "mask" if masks and len(dims) > 1 else "data")


def _copies(node: gs.Node, read: gs.Tensor) -> bool:
    """Whether the node's output holds the values of `read`, perhaps with a few replaced."""
    picks = is_op(node, "Where") and node.inputs[0] is not read
    return picks or (is_op(node, *LAYOUTS, "Cast", "Expand", "Tile", "Concat") and node.inputs[0] is read)


def _table_heights(node: gs.Node, read: gs.Tensor) -> list[int]:
    """The number of rows of each table that the node indexes with `read`."""
    if op := fused_op(node.domain, node.op):
        given = op.bind(node.inputs)
        lookups = zip(op.inputs_with(Role.IDS), op.inputs_with(Role.TABLE))
        return [given[table].shape[0] for ids, table in lookups if given[ids] is read]
    if not is_lookup(node) or node.inputs[1] is not read:
        return []
    table = node.inputs[0]
    return [(table if isinstance(table, gs.Constant) else table.inputs[0].inputs[0]).shape[0]]


def _marks(node: gs.Node) -> list[int]:
    """The integers that the node compares its input with, one of which may be the pad id."""
    if is_op(node, "Cast") and node.attrs["to"] == 9:  # to bool
        return [0]
    constants = [t.values for t in node.inputs if isinstance(t, gs.Constant)] if is_op(node, *_COMPARISONS) else []
    return [int(value) for array in constants for value in np.unique(array)[:8] if np.isfinite(value)]


def _is_score_input(node: gs.Node, read: gs.Tensor) -> bool:
    """Whether the node uses `read` to mask or bias attention."""
    if op := fused_op(node.domain, node.op):
        given = op.bind(node.inputs)
        return any(given[name] is read for name in op.inputs_with(Role.KEY_MASK, Role.LENGTHS, Role.SCORE_BIAS))
    if node.op == "Attention":
        return any(tensor is read for tensor in node.inputs[3:])  # those after Q, K and V
    return is_op(node, "Softmax") and any(reader.op in _PRODUCTS for reader, _ in downstream(node.outputs[0], _copies))
