"""What a model makes of its token states, [batch, seq, width]."""

from typing import NamedTuple

import numpy as np

from .norms import norm
from .sizes import size, some_of


class Output(NamedTuple):
    tensor: str
    by_token: bool = False  # it is [batch, seq, ...], and only real tokens count
    squeezed: bool = False  # its rank may differ at a batch of 1


def head(m, x):
    kinds = {"tokens": _tokens, "filled": _filled, "pooled": _pooled, "across": _across, "choice": _choice}
    return kinds[m.choose("head", ["tokens", "filled", "pooled", "pooled", "across", "across", "choice"])](m, x)


def _logits(m, x):
    """[batch, seq]"""
    return m.op("Gather<axis = 2>", m.dense(x, m.width, 1), 0)


def _zeroed(m, x):
    op, real = m.op, m.op("Unsqueeze", m.real, [2])
    return op("Mul", x, m.floats(real)) if m.chance(0.7) else op("Where", real, x, 0.0)


def _tokens(m, x):
    forms = {
        "states": lambda: x,
        "logits": lambda: _logits(m, x),
        "zeroed and normalized": lambda: norm(m, _zeroed(m, x)),
        "scaled by a size": lambda: m.op("Div", x, m.floats(size(m, m.pick([0, 1])))),
    }
    return Output(forms[m.choose("tokens", forms)](), by_token=True)


def _filled(m, x):
    """Logits that the source sets at padding, so every position counts."""
    op, logits = m.op, _logits(m, x)
    padding = op("Equal", "ids", 0) if m.chance(0.3, "filled by the pad id") else op("Not", m.real)
    fill = m.choose("value", [-np.inf, -1e4, -1e3, -100.0, -1.0, 0.0, 1e4])
    if np.isfinite(fill) and fill < -1 and m.chance(0.4, "added"):
        filled = op("Add", logits, op("Mul", m.floats(padding), fill))
    else:
        filled = op("Where", padding, fill, logits)
    return Output(op("Softmax<axis = 1>", filled) if fill <= -1e3 and m.chance(0.25, "softmax") else filled)


def _pool(m, x):
    """[batch, width]"""
    op, real = m.op, m.op("Unsqueeze", m.real, [2])
    count = op("ReduceSum<keepdims = 0>", m.floats(real), [1])

    def total(y):
        return op("ReduceSum<keepdims = 0>", y, [1])

    def last():
        columns = op("Sub", op("ReduceSum<keepdims = 0>", op("Cast<to = 7>", m.real), [1]), 1)
        starts = op("Mul", op("Range", 0, m.sizes[0], 1), m.sizes[1])
        return op("Gather", op("Reshape", x, [-1, m.width]), op("Add", starts, columns))

    def attention():
        counts = op("And", m.real, op("Greater", m.columns, 0)) if m.chance(0.5, "without the first") else m.real
        weights = op("Softmax<axis = 1>", op("Where", counts, _logits(m, x), -1e9))
        return total(op("Mul", x, op("Unsqueeze", weights, [2])))

    def geometric():
        """A term is -inf where a feature is not positive."""
        return op("Exp", op("Div", total(op("Where", real, op("Log", op("Floor", op("Abs", m.by_id()))), 0.0)), count))

    def best():
        k = op("Unsqueeze", size(m, 1), [0])
        return op("ReduceMean<keepdims = 0>", m.top(op("Where", real, x, -4.0), k, axis=1)[0], [1])

    forms = {
        "first": lambda: op("Gather<axis = 1>", x, 0),
        "last column": lambda: op("Gather<axis = 1>", x, -1),
        "last token": last,
        "computed column": lambda: op("Gather<axis = 1>", x, op("Sub", size(m, 1), 1)),
        "mean": lambda: op("Div", total(_zeroed(m, x)), op("Clip", count, 1e-9)),
        "weighted mean": lambda: op(
            "Div", total(op("Mul", _zeroed(m, x), op("Unsqueeze", m.floats(op("Add", m.columns, 1)), [1]))), count
        ),
        "sum over a size": lambda: op("Div", total(_zeroed(m, x)), m.floats(size(m, 1))),
        "max": lambda: op("ReduceMax<keepdims = 0>", op("Where", real, x, m.pick([-np.inf, -1e4, -1.0])), [1]),
        "mean of some": lambda: op("ReduceMean<keepdims = 0>", some_of(m, x, 1), [1]),
        "mean of some, zeroed": lambda: op("ReduceMean<keepdims = 0>", some_of(m, _zeroed(m, x), 1), [1]),
        "sum of some, zeroed": lambda: total(some_of(m, _zeroed(m, x), 1)),
        "attention": attention,
        "geometric": lambda: op("Add", geometric(), op("Gather<axis = 1>", x, 0)),
        "best": best,
    }
    return forms[m.choose("pooling", [*forms, "first", "first", "mean", "mean"])]()


def _pooled(m, x):
    pooled = _pool(m, x)
    ending = m.choose("ending", ["none", "norm", "score", "squeeze"])
    if ending == "squeeze":
        return Output(m.op("Squeeze", m.dense(pooled, m.width, 1)), squeezed=True)
    return Output(norm(m, pooled) if ending == "norm" else m.dense(pooled, m.width, 1) if ending == "score" else pooled)


def _across(m, x):
    """The rows of the batch affect one another."""
    op, pooled = m.op, _pool(m, x)
    forms = {
        "minus the mean": lambda: op("Sub", pooled, op("ReduceMean", pooled, [0])),
        "minus the mean of some": lambda: op("Sub", pooled, op("ReduceMean", some_of(m, pooled, 0), [0])),
        "softmax": lambda: op("Softmax<axis = 0>", m.dense(op("Tanh", pooled), m.width, 1)),
        "similarities": lambda: op("MatMul", pooled, op("Transpose", some_of(m, pooled, 0))),
        "some rows": lambda: some_of(m, pooled, 0),
        "best rows": lambda: m.top(pooled, op("Unsqueeze", size(m, 0), [0]), axis=0)[0],
        "running sum": lambda: op("CumSum", pooled, 0),
        "scaled by a size": lambda: op("Div", pooled, m.floats(size(m, 0))),
    }
    return Output(forms[m.choose("across", forms)]())


def _choice(m, x):
    """The best token, or the best few."""
    op = m.op
    m.scores = op("Where", m.real, _logits(m, x), -1e4)
    if m.chance(0.3, "top k"):
        columns = m.top(m.scores, op("Min", op("Unsqueeze", m.sizes[1], [0]), [2]), axis=1)[1]
    else:
        columns = op("ArgMax<axis = 1>", m.scores)
    forms = {
        "position": lambda: columns,
        "float": lambda: op("Add", m.floats(columns), 0.5),
        "position's embedding": lambda: op("Gather", m.normal(7, m.width), op("Mod", columns, 7)),
        "id": lambda: op("GatherElements<axis = 1>", "ids", columns),
    }
    return Output(forms[m.choose("choice", forms)]())
