"""Rules for ops that read a whole axis. Padding drops out of one only where it holds that op's neutral value."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np
import onnx_graphsurgeon as gs

from ..ir.symbolic.polynomial import ZERO, Index, Polynomial, Symbol, symbols_of
from ..ir.traversal import REDUCTIONS, optional_input, producer
from .arithmetic import FIRST_PADDING, product_bounds
from .context import Context, broadcast, with_coordinate
from .element import (
    HIDDEN,
    Element,
    Source,
    Split,
    Token,
    Trace,
    Value,
    any_of,
    bounded,
    cases,
    combine,
    from_polynomial,
    given,
    number,
    sources_in,
    tokens_in,
)
from .moves import Rule

IsNeutral = Callable[[Value, Value], bool]  # takes a term at a real token, and one at padding


def is_never_neutral(real: Value, padded: Value) -> bool:
    return False


def is_never_read(real: Value, padded: Value) -> bool:
    return True


def adds_nothing(real: Value, padded: Value) -> bool:
    return padded.is_zero


def _is_hidden_alone(real: Value, padded: Value) -> bool:
    """Enough for a softmax that is known to see some real token."""
    return padded.is_hidden and not real.is_hidden


def _is_outscored(real: Value, padded: Value) -> bool:
    """Where a fill may hide every real token too, padding gets a weight unless its own fill is far lower."""
    return _is_hidden_alone(real, padded) and padded.high <= HIDDEN - real.largest_fill


def _is_no_higher(real: Value, padded: Value) -> bool:
    is_lowest_fill = padded.is_constant and _is_hidden_alone(real, padded) and padded.high <= -real.largest_fill
    return padded.high <= real.low or is_lowest_fill or _is_outscored(real, padded)


def _is_no_lower(real: Value, padded: Value) -> bool:
    return _is_no_higher(*(replace(value, low=-value.high, high=-value.low) for value in (real, padded)))


def over(context: Context, terms: Element, variable: Polynomial, is_neutral: IsNeutral = is_never_neutral) -> Element:
    """Bounds for the terms that count as `variable` runs through its axis, and all that a reduction of them reads."""
    if (symbol := variable.symbol) is None:  # the axis has one element
        return terms
    assert symbol.size is not None
    count_sources = symbol.size.sources

    def has_variable(token: Token) -> bool:
        return symbol in token.symbols

    token = _running_token(context, terms, variable)
    if token is None:
        return combine(lambda x: any_of([x], count_sources), context.merge(terms, has_variable))
    mask_sources = context.token_sources(token)
    # A row has a token, but some of its columns may hold none.
    meets_a_token = token.position == variable and (symbol.size == context.marker_shape[1] or context.is_left_aligned)

    def summary(real: Value, padded: Value) -> Value:
        if is_neutral(real if meets_a_token else Value(fill=math.inf), padded):
            return any_of([real], mask_sources)
        return any_of([real, padded], mask_sources | count_sources)

    sides = (context.merge(given(terms, token, is_real=is_real), has_variable) for is_real in (True, False))
    return combine(summary, *sides)


def witnesses(context: Context, tensor: gs.Tensor, index: Index, axis: int) -> Trace[list[Element]]:
    """The scores that may show that a query sees some key along `axis`: its own, the first token's, a shown id's."""
    size, found = context.shape(tensor)[axis], []
    others = with_coordinate(index, axis, ZERO)
    if own := [at for at in others if at.symbol is not None and at.symbol.size == size and at != context.row]:
        found.append((yield tensor, with_coordinate(index, axis, own[-1])))
    if own and context.is_left_aligned and size == context.marker_shape[1]:
        first = yield tensor, others
        for token in tokens_in(first):
            first = given(first, token, is_real=True) if token.position == 0 else first
        found.append(first)
    premises, shape = context.premises, context.shape(tensor)
    # An id that a softmax of the head hides is assumed not to fill a row only if it is the pad id.
    may_ask = premises.hidden_ids and (len(shape) == 4 or premises.hidden_ids == premises.pad_ids)
    if may_ask and size == context.marker_shape[1] and context.batch in shape:
        shown = context.shown_token(index[shape.index(context.batch)])
        found.append((yield tensor, with_coordinate(index, axis, shown)))
    return found


def if_any_is_visible(scores: Sequence[Element], then: Element, otherwise: Element) -> Element:
    def choose(a: Value, b: Value, *values: Value) -> Value:
        return a if any(value.is_visible for value in values) else b

    return combine(choose, then, otherwise, *scores)


def _running_token(context: Context, terms: Element, variable: Polynomial) -> Token | None:
    """The token that runs along a row with `variable`, to its end or to a fixed column, if the terms depend on one."""
    for token in tokens_in(terms):
        if context.first_column(variable, token.position) is not None and variable.symbol not in token.row.symbols:
            return token
    return None


def _runs_backward(terms: Element, variable: Polynomial, size: Polynomial) -> bool:
    """Whether the terms come from a flipped row of tokens."""
    return size.constant is None and any(token.position == size - 1 - variable for token in tokens_in(terms))


def along(
    context: Context, tensor: gs.Tensor, index: Index, axes: Iterable[int], is_neutral: IsNeutral = is_never_neutral
) -> Trace[Element]:
    """`over` for some axes of a tensor. The coordinates of `index` on those axes are ignored."""
    shape, variables = context.shape(tensor), []
    axes = sorted(axis % len(shape) for axis in axes)
    for axis in axes:
        index = with_coordinate(index, axis, ZERO)
    for axis in axes:
        variables.append(context.variable(shape[axis], *index))
        index = with_coordinate(index, axis, variables[-1])
    terms = yield tensor, index
    if len(axes) == 1 and _runs_backward(terms, variables[0], shape[axes[0]]):  # the order does not matter here
        terms = yield tensor, with_coordinate(index, axes[0], shape[axes[0]] - 1 - variables[0])
    for variable in reversed(variables):
        terms = over(context, terms, variable, is_neutral)
    return terms


def _reduce(context: Context, node: gs.Node, output: gs.Tensor, index: Index) -> Trace[Element | None]:
    x, listed = node.inputs[0], optional_input(node, 1)
    shape, chosen = context.shape(x), np.zeros(0, int) if listed is None else context.graph.fixed(listed)
    if chosen is None:
        return None
    if not len(chosen) and node.attrs.get("noop_with_empty_axes"):
        return None
    axes = sorted(int(axis) % len(shape) for axis in chosen) or list(range(len(shape)))
    index = _with_axes(index, axes, node)
    is_glue_vector = len(axes) == 1 and not context.graph.is_activation(x)
    if is_glue_vector and node.op == "ReduceSum" and (count := (yield from _token_count(context, x, index, axes[0]))):
        return count
    is_neutral = {
        "ReduceMax": _is_no_higher,
        "ReduceMin": _is_no_lower,
        "ReduceMean": is_never_neutral,
        "ReduceLogSumExp": _is_outscored,
        "ReduceProd": is_never_neutral,
    }.get(node.op, adds_nothing)
    terms = yield from along(context, x, index, axes, is_neutral)
    if any(context.may_be_empty(shape[axis]) for axis in axes):  # the terms' bounds then say nothing of the result
        return combine(lambda x: x if x.is_zero and is_neutral is adds_nothing else Value(sources=x.sources), terms)
    # A mask may ask whether a query sees any key. One key is enough to show that it does: the query's own.
    witness = terms
    if is_glue_vector:
        own = [at for at in index if at.symbol is not None and at.symbol.size == shape[axes[0]] and at != context.row]
        if own:
            witness = yield x, with_coordinate(index, axes[0], own[-1])
    return combine(lambda summary, one: _reduced(node.op, summary, one), terms, witness)


def _with_axes(index: Index, axes: list[int], node: gs.Node) -> Index:
    """An index of a reduction's output, extended to the rank of its input."""
    for axis in () if node.attrs.get("keepdims", 1) else axes:
        index = (*index[:axis], ZERO, *index[axis:])
    return index


def _reduced(op: str, terms: Value, witness: Value) -> Value:
    low, high = -math.inf, math.inf
    if op == "ReduceMax":
        low, high = max(terms.low, witness.low), terms.high
    elif op == "ReduceMin":
        low, high = terms.low, min(terms.high, witness.high)
    elif op == "ReduceMean":
        low, high = terms.low, terms.high
    elif op in REDUCTIONS and terms.is_zero:
        low = high = 0
    elif op == "ReduceSum" and terms.low >= 0:
        low = max(terms.low, witness.low)
    elif op in ("ReduceL1", "ReduceL2", "ReduceSumSquare"):
        low = 0
    return bounded(low, max(low, high), terms.sources)


def _token_count(context: Context, x: gs.Tensor, index: Index, axis: int) -> Trace[Value | None]:
    """The sum along the axis, if it counts the real tokens of a row."""
    variable = context.variable(context.shape(x)[axis], *index)
    terms = yield x, with_coordinate(index, axis, variable)
    token = _running_token(context, terms, variable)
    if token is None or token.position != variable or not isinstance(terms, Split) or len(tokens_in(terms)) > 1:
        return None
    if context.shape(x)[axis] != context.marker_shape[1]:
        return None
    real, padded = context.value(terms.real).polynomial, context.value(terms.padded).polynomial
    if real is None or padded is None or real.constant is None or padded.constant is None:
        return None
    return from_polynomial((context.last_token(token.row) + 1) * (real - padded) + context.marker_shape[1] * padded)


def _arg_extreme(context: Context, node: gs.Node, output: gs.Tensor, index: Index) -> Trace[Element]:
    """Where padding cannot win, the result is a real token. A tie of all goes to column 0, which is taken as real."""
    (x,) = node.inputs
    axis = node.attrs.get("axis", 0) % len(context.shape(x))
    size, index = context.shape(x)[axis], _with_axes(index, [axis], node)
    variable = context.variable(size, *index)
    terms = yield x, with_coordinate(index, axis, variable)
    takes_last_of_a_tie, is_flipped = bool(node.attrs.get("select_last_index")), _runs_backward(terms, variable, size)
    if is_flipped:  # as in a pooler that finds the last token as the first of the flipped mask
        terms, takes_last_of_a_tie = (
            (yield x, with_coordinate(index, axis, size - 1 - variable)),
            not takes_last_of_a_tie,
        )
    cannot_win = _is_no_higher if node.op == "ArgMax" else _is_no_lower
    losses = []

    def is_neutral(real: Value, padded: Value) -> bool:
        may_tie = real.low <= padded.high and padded.low <= real.high and math.isfinite(real.low)
        losses.append(cannot_win(real, padded) and not (may_tie and takes_last_of_a_tie))
        return losses[-1]

    summary, token = over(context, terms, variable, is_neutral), _running_token(context, terms, variable)
    parts, is_real, finds_padding = symbols_of(index), False, False
    if token and token.position == variable and not token.as_marked and parts == token.row.symbols:
        is_real = all(losses)
        real, padded = (context.value(given(terms, token, is_real=is_real)) for is_real in (True, False))
        finds_padding = node.op == "ArgMax" and context.is_left_aligned and padded.low >= real.high and not is_real
        finds_padding = finds_padding and not takes_last_of_a_tie and size == context.marker_shape[1]

    if context.premises.may_shift and any(Source.POSITION in case.sources for case in cases(summary)):
        at = with_coordinate(index, axis, variable)
        is_real = is_real and not is_flipped and (yield from _are_flagged_positions(context, x, at, variable))

    def position(summary: Value) -> Value:
        name = (FIRST_PADDING, object()) if finds_padding else object()
        found = Polynomial.of(Symbol(name, size, summary.sources | variable.sources, parts, is_real))
        return from_polynomial(size - 1 - found if is_flipped else found)

    return combine(position, summary)


def _are_flagged_positions(context: Context, x: gs.Tensor, index: Index, position: Polynomial) -> Trace[bool]:
    """Whether x is `position * flag`. The highest is then at the last flagged token, however its row is shifted."""
    while (cast := producer(x, "Cast")) is not None and context.graph.dtype(x).itemsize >= 4:
        x = cast.inputs[0]
    if (product := producer(x, "Mul")) is None or context.graph.dtype(x).kind != "i":
        return False
    factors = []
    for tensor in product.inputs:
        factors.append(context.value((yield tensor, broadcast(index, context.shape(tensor)))))
    return any(
        count.polynomial in (position, position + 1)
        and 0 <= flag.low <= flag.high <= 1
        and Source.POSITION not in flag.sources
        for count, flag in (factors, factors[::-1])
    )


def _softmax(context: Context, node: gs.Node, output: gs.Tensor, index: Index) -> Trace[Element]:
    x, axis = node.inputs[0], node.attrs.get("axis", -1) % len(index)

    def weight(is_neutral: IsNeutral, others: Value, own: Value) -> Value:
        sources = sources_in([others, own])
        if node.op == "LogSoftmax":
            return Value(high=own.high if is_neutral(others, own) else 0, sources=sources, fill=own.largest_fill)
        return bounded(0, 0 if is_neutral(others, own) else 1, sources)

    def weights(is_neutral: IsNeutral) -> Trace[Element]:
        others = yield from along(context, x, index, [axis], is_neutral)
        return combine(functools.partial(weight, is_neutral), others, (yield x, index))

    in_any_case = yield from weights(_is_outscored)
    if not any(case.largest_fill for case in cases((yield x, index))):
        return in_any_case
    scores = yield from witnesses(context, x, index, axis)
    return if_any_is_visible(scores, (yield from weights(_is_hidden_alone)), in_any_case)


def _matmul(context: Context, node: gs.Node, output: gs.Tensor, index: Index) -> Trace[Element]:
    a, b = node.inputs[:2]
    left, right = context.shape(a), context.shape(b)
    inner = context.variable(left[-1], *index)
    columns = index[-1:] if len(right) > 1 else ()
    rest = index[: len(index) - len(columns)]
    rows, lead = (rest[-1:], rest[:-1]) if len(left) > 1 else ((), rest)
    x = yield a, (*broadcast(lead, left[:-2]), *rows, inner)
    y = yield b, (*broadcast(lead, right[:-2]), inner, *columns)
    terms = combine(lambda x, y: bounded(*product_bounds(x, y), sources_in([x, y])), x, y)
    if inner == 0:
        return terms
    terms = over(context, terms, inner, adds_nothing)
    if context.may_be_empty(left[-1]):
        terms = combine(lambda x: any_of([x, number(0)], frozenset()), terms)
    return combine(lambda x: _reduced("ReduceSum", x, x), terms)


def _cumulative_sum(context: Context, node: gs.Node, output: gs.Tensor, index: Index) -> Trace[Element | None]:
    if (listed := context.graph.scalar(node.inputs[1])) is None:
        return None
    x, axis = node.inputs[0], int(listed) % len(index)
    at, variable = index[axis], context.variable(context.shape(x)[axis], *index)
    terms, is_forward = (yield x, with_coordinate(index, axis, variable)), not node.attrs.get("reverse")
    if is_forward and isinstance(terms, Value) and terms.is_constant and terms.polynomial is not None:
        return from_polynomial((at + 1 - node.attrs.get("exclusive", 0)) * terms.polynomial)

    def total(is_neutral: IsNeutral) -> Element:
        summary = over(context, terms, variable, is_neutral)
        return combine(lambda x: Value(0 if x.low >= 0 else -math.inf, math.inf, x.sources | place), summary)

    token = _running_token(context, terms, variable)
    place = context.position_sources(at) if token else at.sources  # a count of real tokens moves along with them
    if is_forward and context.is_left_aligned and token and token.position == variable and not token.as_marked:
        return context.at_token(Token(token.row, at), total(is_never_read), total(adds_nothing))
    return total(adds_nothing)


RULES: dict[str, Rule] = {
    **dict.fromkeys((*REDUCTIONS, "ReduceLogSum", "ReduceLogSumExp", "ReduceProd"), _reduce),
    **dict.fromkeys(("ArgMax", "ArgMin"), _arg_extreme),
    **dict.fromkeys(("Softmax", "LogSoftmax"), _softmax),
    "CumSum": _cumulative_sum,
    "MatMul": _matmul,
}
