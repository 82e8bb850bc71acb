"""Rules for ops that move, pick or make up elements. Each maps an index of its output to one of an input."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx_graphsurgeon as gs
from onnx import numpy_helper

from ..ir.symbolic.polynomial import (
    ZERO,
    Index,
    Polynomial,
    Sources,
    Symbol,
    flatten,
    some_index,
    symbols_of,
    unflatten,
)
from ..ir.symbolic.sizes import plain
from ..ir.traversal import RESHAPES, Level, optional_input
from .arithmetic import at_least_zero, is_zero, select
from .context import Context, spread, with_coordinate
from .element import (
    Element,
    Source,
    Trace,
    Value,
    combine,
    either,
    from_polynomial,
    given,
    number,
    sources_in,
    split,
    tokens_in,
)

Rule = Callable[[Context, gs.Node, gs.Tensor, Index], Trace[Element | None]]  # None if it does not apply


def _reshape(context: Context, node: gs.Node, output: gs.Tensor, index: Index) -> Trace[Element]:
    before, after = context.shape(node.inputs[0]), context.shape(output)
    if [size for size in before if size != 1] == [size for size in after if size != 1]:
        kept = (at for at, size in zip(index, after) if size != 1)
        return (yield node.inputs[0], tuple(ZERO if size == 1 else next(kept) for size in before))
    return (yield node.inputs[0], unflatten(flatten(index, after), before))


def _transpose(context: Context, node: gs.Node, output: gs.Tensor, index: Index) -> Trace[Element]:
    perm = list(node.attrs.get("perm", reversed(range(len(index)))))
    return (yield node.inputs[0], tuple(index[perm.index(axis)] for axis in range(len(index))))


def _expand(context: Context, node: gs.Node, output: gs.Tensor, index: Index) -> Trace[Element]:
    return (yield node.inputs[0], spread(index, context.shape(node.inputs[0]), context.shape(output)))


def _tile(context: Context, node: gs.Node, output: gs.Tensor, index: Index) -> Trace[Element]:
    axes = zip(index, context.shape(node.inputs[0]), context.shape(output))
    return (yield node.inputs[0], tuple(at if a == b else unflatten(at, (b, a))[1] for at, a, b in axes))


def _split(context: Context, node: gs.Node, output: gs.Tensor, index: Index) -> Trace[Element]:
    axis, at = node.attrs.get("axis", 0) % len(index), ZERO
    for earlier in node.outputs:
        if earlier is output:
            break
        at += context.shape(earlier)[axis]
    return (yield node.inputs[0], with_coordinate(index, axis, index[axis] + at))


def _concat(context: Context, node: gs.Node, output: gs.Tensor, index: Index) -> Trace[Element]:
    axis = node.attrs["axis"] % len(index)
    at, pieces = index[axis], []
    if at.constant is None and (continued := (yield from _continued_backward(context, node, index, axis))):
        return continued
    for tensor in node.inputs:
        size = context.shape(tensor)[axis]
        if at.is_within(size) and not (at.constant is not None and context.may_be_empty(size)):
            return (yield tensor, with_coordinate(index, axis, at))
        if size != 0 and at.highest >= 0 and (size - 1 - at).highest >= 0:
            pieces.append((yield tensor, with_coordinate(index, axis, some_index("piece", size, at))))
        at -= size
    sources = index[axis].sources | context.shape(output)[axis].sources
    return combine(lambda *values: either(values, sources), *pieces) if pieces else Value(sources=sources)


def _continued_backward(context: Context, node: gs.Node, index: Index, axis: int) -> Trace[Value | None]:
    """The element, if one number is put before a count and extends it, as -1 does before the positions in a diff."""
    if len(node.inputs) != 2 or context.shape(node.inputs[0])[axis] != 1:
        return None
    if context.graph.levels.of(node.outputs[0]) > Level.SHAPE:
        return None
    first = context.value((yield node.inputs[0], with_coordinate(index, axis, ZERO)))
    before = context.value((yield node.inputs[1], with_coordinate(index, axis, Polynomial.of(-1))))
    rest = context.value((yield node.inputs[1], with_coordinate(index, axis, index[axis] - 1)))
    return rest if first.equals(before) and rest.polynomial is not None else None


def _pad(context: Context, node: gs.Node, output: gs.Tensor, index: Index) -> Trace[Element | None]:
    x, pads, fill = node.inputs[0], context.graph.fixed(node.inputs[1]), optional_input(node, 2)
    if pads is None or optional_input(node, 3) is not None:
        return None
    sizes, sources = context.shape(x), Sources()
    for axis in np.flatnonzero(pads.reshape(2, -1).any(0)).tolist():
        sources |= index[axis].sources | sizes[axis].sources
        index = with_coordinate(index, axis, some_index(("padded", *pads.tolist()), sizes[axis], index[axis]))
    inside = yield x, index
    outside = number(0) if fill is None else (yield fill, (ZERO,) * len(context.shape(fill)))
    return combine(lambda *values: either(values, sources), inside, outside) if pads.any() else inside


def _slice(context: Context, node: gs.Node, output: gs.Tensor, index: Index) -> Trace[Element | None]:
    count, sizes = context.graph.static_size(node.inputs[1]), context.shape(node.inputs[0])
    axes, steps = (
        default if (tensor := optional_input(node, place)) is None else context.graph.fixed(tensor)
        for place, default in ((3, np.arange(count)), (4, np.ones(count, int)))
    )
    if axes is None or steps is None:
        return None
    for place, (axis, step) in enumerate(zip((axes % len(index)).tolist(), steps.tolist())):
        start = context.value((yield node.inputs[1], (Polynomial.of(place),)))
        index = with_coordinate(index, axis, _sliced(context, start, step, sizes[axis], index[axis]))
    return (yield node.inputs[0], index)


def _sliced(context: Context, start: Value, step: int, size: Polynomial, at: Polynomial) -> Polynomial:
    """The coordinate that a Slice reads for `at`. It moves a start that lies outside the axis to the axis's edge."""
    holds = context.graph.is_never_negative
    if (exact := start.polynomial) is None or not (exact.lowest >= 0 or exact.highest < 0):
        return _coordinate(Value(sources=start.sources), size, ()) + at * step
    first = exact if exact.lowest >= 0 else exact + size
    if first.is_within(size) or (step > 0 and exact.lowest >= 0):  # a start past the end leaves nothing to read
        return first + at * step
    if holds(first) and holds(size - 1 - first):
        return first + at * step
    if holds(-first) or holds(first - size + 1):
        return (ZERO if holds(-first) else size - 1) + at * step
    return _coordinate(Value(sources=start.sources), size, ()) + at * step


def _coordinate(value: Value, size: Polynomial, computed_at: Index) -> Polynomial:
    """A value as an index into an axis of this size, where a negative one counts from the end."""
    if (exact := value.polynomial) is not None and (exact.lowest >= 0 or exact.highest < 0):
        return exact if exact.lowest >= 0 else exact + size
    table = None
    if isinstance(value.exact, np.ndarray) and size.constant is not None:
        table = np.where(value.exact < 0, value.exact + size.constant, value.exact)
    sources = value.sources | (size.sources if value.low < 0 else frozenset())
    return ZERO if size == 1 else Polynomial.of(Symbol(object(), size, sources, symbols_of(computed_at), table=table))


def _read_at(
    context: Context, data: gs.Tensor, index: Index, axis: int, picks: Sequence[Element], computed_at: Index
) -> Trace[Element]:
    """The element of `data` at `index`, with `picks` put in as the coordinates from `axis` on."""
    if token := next((token for pick in picks for token in tokens_in(pick)), None):
        sides = []
        for is_real in (True, False):
            known = [given(pick, token, is_real=is_real) for pick in picks]
            sides.append((yield from _read_at(context, data, index, axis, known, computed_at)))
        return split(token, *sides)
    values, sizes = [context.value(pick) for pick in picks], context.shape(data)[axis:]
    coordinates = []
    for value, size in zip(values, sizes):
        if context.grid and value.polynomial is not None and value.low < 0 <= value.high:  # a distance, as it is
            value = Value(value.low, value.high, value.sources, context.grid.table(value))
        coordinates.append(_coordinate(value, size, computed_at))
    element = yield data, (*index[:axis], *coordinates, *index[axis:])
    counts_tokens = any(context.row_of_last_token(symbol) is not None for symbol in symbols_of(coordinates))
    if counts_tokens and len(picks) == 1 and Source.OTHER_ROWS in sources_in(values):  # row * seq + length - 1
        return combine(lambda value: Value(value.low, value.high, value.sources | {Source.NONEMPTY}), element)
    return element


def _gather(context: Context, node: gs.Node, output: gs.Tensor, index: Index) -> Trace[Element]:
    data, indices = node.inputs
    axis = node.attrs.get("axis", 0) % len(context.shape(data))
    end = axis + len(context.shape(indices))
    pick = yield indices, index[axis:end]
    return (yield from _read_at(context, data, (*index[:axis], *index[end:]), axis, [pick], index[axis:end]))


def _gather_elements(context: Context, node: gs.Node, output: gs.Tensor, index: Index) -> Trace[Element]:
    axis = node.attrs.get("axis", 0) % len(index)
    pick = yield node.inputs[1], index
    return (yield from _read_at(context, node.inputs[0], (*index[:axis], *index[axis + 1 :]), axis, [pick], index))


def _gather_nd(context: Context, node: gs.Node, output: gs.Tensor, index: Index) -> Trace[Element]:
    data, indices = node.inputs
    lead, depth = context.shape(indices)[:-1], context.graph.static_size(indices)
    shared, picks = node.attrs.get("batch_dims", 0), []
    for place in range(depth):
        picks.append((yield indices, (*index[: len(lead)], Polynomial.of(place))))
    rest = (*index[:shared], *index[len(lead) :])
    return (yield from _read_at(context, data, rest, shared, picks, index[: len(lead)]))


def _scatter_nd(context: Context, node: gs.Node, output: gs.Tensor, index: Index) -> Trace[Element | None]:
    """Exporters write an assignment to a slice in this way. The slice is often the whole tensor."""
    data, indices, updates = node.inputs
    *lead, depth = context.shape(indices)
    if depth != len(lead) or node.attrs.get("reduction", "none") != "none":
        return None
    at, sources = index, Sources()
    for axis, (count, size) in enumerate(zip(lead, context.shape(data))):
        general = context.variables(tuple(lead))
        target = context.value((yield indices, (*general, Polynomial.of(axis))))
        if count != size or target.polynomial != general[axis]:
            at = with_coordinate(at, axis, some_index("scattered", count, *index[: len(lead)][axis : axis + 1]))
            sources |= target.sources | count.sources | size.sources | index[axis].sources
    new = yield updates, at
    if at is index:
        return new
    return combine(lambda *values: either(values, sources), new, (yield data, index))


def _triangle(context: Context, node: gs.Node, output: gs.Tensor, index: Index) -> Trace[Element | None]:
    offset = optional_input(node, 1)
    diagonal = (
        ZERO if offset is None else context.value((yield offset, (ZERO,) * len(context.shape(offset)))).polynomial
    )
    if diagonal is None:
        return None
    above = index[-1] - index[-2] - diagonal
    is_kept = at_least_zero(context, above if node.attrs.get("upper", 1) else -above)
    return combine(lambda kept, x: select(context, kept, x, number(0)), is_kept, (yield node.inputs[0], index))


def _range(context: Context, node: gs.Node, output: gs.Tensor, index: Index) -> Trace[Element]:
    start, step = context.value((yield node.inputs[0], ())), context.value((yield node.inputs[2], ()))
    if start.polynomial is None or step.polynomial is None:
        return Value(sources=sources_in([start, step]) | index[0].sources)
    return from_polynomial(start.polynomial + index[0] * step.polynomial)


def made_up_element(context: Context, node: gs.Node, index: Index) -> Value | None:
    """The element, if the node is one of those that read nothing but shapes."""
    if node.op == "ConstantOfShape":
        return number(numpy_helper.to_array(node.attrs["value"]).item() if "value" in node.attrs else 0)
    if node.op == "EyeLike":
        return is_zero(context, index[1] - index[0] - node.attrs.get("k", 0))
    if node.op == "Size":
        return context.size_as_value(plain(math.prod(context.graph.shape(node.inputs[0]))))
    if node.op == "Shape":
        sizes = context.graph.shape(node.inputs[0])[node.attrs.get("start", 0) : node.attrs.get("end")]
        if (axis := index[0].constant) is not None:
            return context.size_as_value(sizes[axis]) if 0 <= axis < len(sizes) else Value()
        return either([context.size_as_value(size) for size in sizes], index[0].sources)
    return None


RULES: dict[str, Rule] = {
    **dict.fromkeys(RESHAPES, _reshape),
    "Concat": _concat,
    "Expand": _expand,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "Pad": _pad,
    "Range": _range,
    "ScatterND": _scatter_nd,
    "Slice": _slice,
    "Split": _split,
    "Tile": _tile,
    "Transpose": _transpose,
    "Trilu": _triangle,
}
# For the ops whose output's shape depends on values: the first of the inputs that decide it.
FIRST_SHAPE_INPUT = {"ConstantOfShape": 0, "Expand": 1, "Range": 0, "Reshape": 1, "Slice": 1, "Split": 1, "Tile": 1}
