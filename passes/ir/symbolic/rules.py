"""The output shapes of the ops that compute with sizes. ONNX's own inference serves the ops that only copy them."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from ..traversal import ELEMENTWISE, optional_input
from .polynomial import Polynomial
from .sizes import Arithmetic, Size, Sizes, exact_quotient, plain, unknown
from .values import is_concrete

Inferred = Sequence[Size | None]  # a shape, with None for each size that is not known


class Requirement(NamedTuple):
    """A node runs only if two sizes are equal or, where it broadcasts them, if one is 1."""

    a: Size
    b: Size
    broadcasts: bool = False


@dataclass
class Call:
    """One node, and what is known of its inputs. An omitted input has the shape ()."""

    node: gs.Node
    shapes: list[Sizes]
    value_of: Callable[[gs.Tensor], np.ndarray | None]  # None for a tensor that is not small
    arithmetic: Arithmetic
    requirements: list[Requirement] = field(default_factory=list)

    def sizes(self, place: int, default: Sequence[Size] | None = None) -> list[Size]:
        """The elements of an input. Raises `NoRule` unless each is a size."""
        tensor = optional_input(self.node, place)
        if tensor is None and default is not None:
            return list(default)
        value = None if tensor is None else self.value_of(tensor)
        sizes: list[Any] = [None] if value is None else value.ravel().tolist()
        sizes = [int(size) if isinstance(size, float) and size.is_integer() else size for size in sizes]
        if not all(isinstance(size, int | Polynomial) for size in sizes):
            raise NoRule
        return sizes

    def numbers(self, place: int, default: Sequence[int] | None = None) -> list[int]:
        sizes = self.sizes(place, default)
        if not all(isinstance(size, int) for size in sizes):
            raise NoRule
        return [size for size in sizes if isinstance(size, int)]

    def require_equal(self, a: Size, b: Size) -> Size:
        if a != b:
            self.requirements.append(Requirement(a, b))
        return b if isinstance(b, int) else a

    def broadcast(self, *shapes: Sequence[Size]) -> list[Size]:
        rank = max(map(len, shapes))
        aligned = zip(*((1,) * (rank - len(shape)) + tuple(shape) for shape in shapes))
        return [functools.reduce(self._broadcast, sizes) for sizes in aligned]

    def _broadcast(self, a: Size, b: Size) -> Size:
        if a == b or 1 in (a, b):
            return b if a == 1 else a
        self.requirements.append(Requirement(a, b, broadcasts=True))
        if isinstance(a, int) or isinstance(b, int):
            return a if isinstance(a, int) else b
        if self.arithmetic.is_positive(a) and self.arithmetic.is_positive(b):
            return self.arithmetic.maximum(a, b)
        return unknown(("broadcast", frozenset((a, b))), (a, b))


class NoRule(Exception):
    """An input that decides the shape is not known well enough."""


def _elementwise(call: Call) -> list[Inferred]:
    return [call.broadcast(*call.shapes)]


def _like_its_input(call: Call) -> list[Inferred]:
    return [call.shapes[0]]


def _matmul(call: Call) -> list[Inferred]:
    a, b = call.shapes[:2]
    call.require_equal(a[-1], b[-2:][0])
    return [[*call.broadcast(a[:-2], b[:-2]), *a[-2:-1], *(b[-1:] if len(b) > 1 else ())]]


def _reshape(call: Call) -> list[Inferred]:
    before, target, copies_zeros = call.shapes[0], call.sizes(1), not call.node.attrs.get("allowzero")
    target = [before[axis] if size == 0 and copies_zeros else size for axis, size in enumerate(target)]
    given = [size for size in target if size != -1]
    if not all(map(call.arithmetic.is_never_negative, given)):  # another of them might be the -1
        return [[size if call.arithmetic.is_positive(size) else None for size in target]]
    if len(given) < len(target):
        missing = _missing_size(call, before, given)
        return [[missing if size == -1 else size for size in target]]
    call.require_equal(plain(math.prod(before)), plain(math.prod(target)))
    return [target]


def _missing_size(call: Call, before: Sizes, given: list[Size]) -> Size:
    """What a Reshape's -1 stands for."""
    left, divisors = list(before), []
    for size in given:
        if size in left:
            left.remove(size)
        else:
            divisors.append(size)
    total, divisor = plain(math.prod(left)), plain(math.prod(divisors))
    if (quotient := exact_quotient(total, divisor)) is not None:
        return quotient
    if isinstance(divisor, int) and divisor:
        return call.arithmetic.floor_divide(total, divisor)
    return unknown(("quotient", total, divisor), (total, divisor))


def _flatten(call: Call) -> list[Inferred]:
    shape, axis = call.shapes[0], call.node.attrs.get("axis", 1)
    return [[math.prod(shape[:axis]), math.prod(shape[axis:])]]


def _squeeze(call: Call) -> list[Inferred]:
    """With no axes, it is taken to keep the dynamic ones, as it does unless they are 1."""
    shape = call.shapes[0]
    axes = [axis % len(shape) for axis in call.numbers(1, [axis for axis, size in enumerate(shape) if size == 1])]
    for axis in axes:
        call.require_equal(shape[axis], 1)
    return [[size for axis, size in enumerate(shape) if axis not in axes]]


def _concat(call: Call) -> list[Inferred]:
    joined = call.node.attrs["axis"] % len(call.shapes[0])
    by_axis = enumerate(zip(*call.shapes))
    return [[sum(sizes) if axis == joined else functools.reduce(call.require_equal, sizes) for axis, sizes in by_axis]]


def _split(call: Call) -> list[Inferred]:
    shape, count = call.shapes[0], len(call.node.outputs)
    axis = call.node.attrs.get("axis", 0) % len(shape)
    each = call.arithmetic.count(0, shape[axis], count)
    parts = call.sizes(1, [*[each] * (count - 1), plain(shape[axis] - each * (count - 1))])
    return [[*shape[:axis], part, *shape[axis + 1 :]] for part in parts]


def _slice(call: Call) -> list[Inferred]:
    shape: list[Any] = list(call.shapes[0])
    starts, ends = call.sizes(1), call.sizes(2)
    for start, end, axis, step in zip(
        starts, ends, call.numbers(3, range(len(starts))), call.numbers(4, [1] * len(ends))
    ):
        size = shape[axis]
        highest = size if step > 0 else size - 1
        first = _clamped(call.arithmetic, start, size, 0, highest)
        stop = _clamped(call.arithmetic, end, size, 0 if step > 0 else -1, highest)
        if first is None or stop is None:
            shape[axis] = unknown(("slice", size, start, end, step), (size, start, end))
        else:
            shape[axis] = call.arithmetic.count(first, stop, step)
    return [shape]


def _clamped(arithmetic: Arithmetic, index: Size, size: Size, lowest: Size, highest: Size) -> Size | None:
    """A Slice's start or end, counted from the front. None if its sign may change."""
    if arithmetic.is_positive(-index):
        index = arithmetic.maximum(index + size, lowest)
    elif not arithmetic.is_never_negative(index):
        return None
    return arithmetic.minimum(index, highest)


def _range(call: Call) -> list[Inferred]:
    (start,), (stop,), (step,) = call.sizes(0), call.sizes(1), call.sizes(2)
    if isinstance(step, int):
        return [[call.arithmetic.count(start, stop, step)]]
    count = exact_quotient(stop - start, step)
    return [[None if count is None else call.arithmetic.excess(count)]]


def _pad(call: Call) -> list[Inferred]:
    shape, pads = list(call.shapes[0]), call.sizes(1)
    for axis, before, after in zip(call.numbers(3, range(len(shape))), pads, pads[len(pads) // 2 :]):
        shape[axis] += before + after
    return [shape]


def _top_k(call: Call) -> list[Inferred]:
    shape = list(call.shapes[0])
    (shape[call.node.attrs.get("axis", -1)],) = call.sizes(1)
    return [shape, shape]


def _windows(call: Call) -> list[Inferred]:
    """A convolution or a pooling."""
    (batch, channels, *sizes), attrs, is_conv = call.shapes[0], call.node.attrs, call.node.op == "Conv"
    kernel, count = call.shapes[1][2:] if is_conv else attrs["kernel_shape"], len(sizes)
    strides, dilations = (attrs.get(name, [1] * count) for name in ("strides", "dilations"))
    pads, shape = attrs.get("pads", [0] * 2 * count), [batch, call.shapes[1][0] if is_conv else channels]
    for axis, (size, stride) in enumerate(zip(sizes, strides)):
        if attrs.get("ceil_mode") and stride > 1:
            raise NoRule
        if not attrs.get("auto_pad", "").startswith("SAME"):
            size += pads[axis] + pads[axis + count] - dilations[axis] * (kernel[axis] - 1)
        shape.append(call.arithmetic.floor_divide(size + stride - 1, stride))
    return [shape] * len(call.node.outputs)


def _resize(call: Call) -> list[Inferred]:
    shape, attrs, scales = list(call.shapes[0]), call.node.attrs, call.value_of(call.node.inputs[2])
    axes = attrs.get("axes", range(len(shape)))
    if attrs.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise NoRule
    if scales is None or not is_concrete(scales) or not scales.size:
        for axis, size in zip(axes, call.sizes(3)):
            shape[axis] = size
        return [shape]
    for axis, scale in zip(axes, scales.tolist()):
        size = shape[axis]
        if scale.is_integer() or isinstance(size, int):
            shape[axis] = int(np.float32(scale) * size) if isinstance(size, int) else size * int(scale)
        else:
            shape[axis] = unknown(("resized", size, scale), [size])
    return [shape]


RULES: dict[str, Callable[[Call], list[Inferred]]] = {
    **dict.fromkeys((*ELEMENTWISE, "Mean", "Mod"), _elementwise),
    **dict.fromkeys(("GroupNormalization", "MeanVarianceNormalization"), _like_its_input),
    **dict.fromkeys(("AveragePool", "Conv", "LpPool", "MaxPool"), _windows),
    **dict.fromkeys(("MatMul", "MatMulInteger"), _matmul),
    "Concat": _concat,
    "ConstantOfShape": lambda call: [call.sizes(0)],
    "Expand": lambda call: [call.broadcast(call.shapes[0], call.sizes(1))],
    "Flatten": _flatten,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Resize": _resize,
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": lambda call: [[size * count for size, count in zip(call.shapes[0], call.sizes(1))]],
    "TopK": _top_k,
}
