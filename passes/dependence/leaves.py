"""Elements of the graph's inputs and constants."""

import itertools
import math
from collections.abc import Hashable

import numpy as np
import onnx_graphsurgeon as gs

from ..ir.signature import SEQ, Axis, Input
from ..ir.symbolic.polynomial import Index, Polynomial, flatten, sources_of, symbols_of
from .by_distance import Grid
from .context import Context
from .element import Element, Source, Token, Value, bounded, from_polynomial, from_table, number

# Larger constants are weights, and are not read. An attention bias may have a stored [seq, seq] mask in it.
_MAX_READ, _MAX_READ_IN_A_BIAS = 1 << 16, 1 << 25


def input_element(context: Context, tensor: gs.Tensor, index: Index) -> Element:
    spec = next(spec for spec in context.graph.signature.inputs if spec.name == tensor.name)
    value, premises = _any_value(context, spec, index), context.premises
    if (padding := premises.padding) is None:
        return value
    if spec.name == padding.input:
        position = flatten(index[1:], context.shape(tensor)[1:])
        marked = number(padding.value)
        other = number(1) if premises.is_binary and spec.role != "ids" else _other_than(value, padding.value)
        token = Token(index[0], position, as_marked=padding.counted and not premises.is_packed)
        context.note_read(position)
        return context.at_token(token, *((marked, other) if padding.inverted else (other, marked)))
    if spec.name in premises.hidden_ids and index[1] == context.shown_token(index[0]):
        return _other_than(value, premises.hidden_ids[spec.name])
    element: Element = value
    if premises.is_packed or spec.name in premises.pad_ids:
        rows = [at for at, size in zip(index, context.shape(tensor)) if size == context.batch]
        for position in (at for at, dim in zip(index, spec.dims) if dim == SEQ):
            token = Token(rows[0] if rows else context.row, position)
            padded = Value(value.low, value.high, context.lost_at(token))
            if spec.name in premises.pad_ids:
                padded = number(premises.pad_ids[spec.name])
            context.note_read(position)
            element = context.at_token(token, element, padded)
    return element


def _any_value(context: Context, spec: Input, index: Index) -> Value:
    sources: set[Hashable] = {spec.name}
    for at, dim in zip(index, spec.dims):
        if isinstance(dim, Axis) and dim.kind == "seq":
            sources |= context.position_sources(at)
        elif not isinstance(dim, Axis):
            sources |= at.sources
        elif at != context.row:
            sources |= at.sources | {Source.OTHER_ROWS}
    if spec.dtype.kind == "b":
        return Value(0, 1, frozenset(sources))
    is_in_a_table = spec.role == "ids" and not spec.takes_any_id
    return Value(0 if is_in_a_table or spec.dtype.kind == "u" else -math.inf, math.inf, frozenset(sources))


def _other_than(value: Value, excluded: int) -> Value:
    low = value.low + 1 if value.low == excluded else value.low
    return number(low) if low == value.high else Value(low, value.high, value.sources, excluded=excluded)


def stored_element(context: Context, values: np.ndarray, index: Index) -> Value:
    """A constant's element. Exporters fold positions and masks into constants, so their patterns are recognized."""
    picks = [at.constant for at in index]
    if values.dtype.kind in "OSUc" or any(at is not None and not 0 <= at < n for at, n in zip(picks, values.shape)):
        return Value()
    array = np.asarray(values[tuple(slice(None) if at is None else at for at in picks)])
    free = [at for at in index if at.constant is None]
    if len(free) > 1 and free[-1] == free[-2]:  # a stored mask, where the key is the query
        array, free = np.diagonal(array, axis1=-2, axis2=-1), free[:-1]
    is_by_pair = context.grid is not None and context.grid.key.symbols | context.grid.query.symbols <= symbols_of(free)
    if not 0 < array.size <= (_MAX_READ_IN_A_BIAS if is_by_pair else _MAX_READ):
        return Value(sources=sources_of(free))
    array = array if array.dtype.kind in "iubf" else array.astype(np.float32)
    for axis in reversed(range(array.ndim)):
        if np.all(array == array.take([0], axis)):
            array = np.asarray(array.take(0, axis))
            del free[axis]
    if not array.ndim:
        return number(array.item())
    if array.dtype.kind == "i" and (linear := _as_linear(array, free)) is not None:
        return from_polynomial(linear)
    if context.grid and (table := _as_table(context.grid, array, free)) is not None:
        return from_table(table)
    if np.isnan(array).any():
        return Value(sources=sources_of(free))
    low, high = array.min().item(), array.max().item()
    return bounded(low, high, sources_of(free), math.inf if math.isinf(high - low) else 0)


def _as_linear(array: np.ndarray, index: list[Polynomial]) -> Polynomial | None:
    total = Polynomial.of(array.item(0))
    for axis, at in enumerate(index):
        steps = np.diff(array, axis=axis)
        if not np.all(steps == steps.item(0)):
            return None
        total += at * steps.item(0)
    return total


def _as_table(grid: Grid, array: np.ndarray, index: list[Polynomial]) -> np.ndarray | None:
    """Distances outside the constant, at which the source cannot run, repeat its edge."""
    tables = [grid.tabulate(at) for at in index]
    for a, b in itertools.combinations([axis for axis, table in enumerate(tables) if table is None], 2):
        offsets, matrix = grid.tabulate(index[b] - index[a]), np.moveaxis(array, (a, b), (0, 1))
        if offsets is not None and np.array_equal(matrix[1:, 1:], matrix[:-1, :-1]):  # each diagonal is constant
            tables[a], tables[b] = -offsets, offsets  # the diagonal's first element, once they are clipped at 0
    known = [table.clip(0, size - 1) for table, size in zip(tables, array.shape) if table is not None]
    return array[tuple(known)] if len(known) == array.ndim else None
