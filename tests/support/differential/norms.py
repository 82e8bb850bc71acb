"""Norms and activations in many spellings, with floors and clamps that ordinary rows never reach."""

import numpy as np


def norm(m, x, floors=("epsilon", "epsilon", "clip", "max", "where", "outside", "clipped root")):
    op, width = m.op, m.width
    gamma, beta = 1 + m.normal(width, scale=0.1), m.normal(width, scale=0.1)
    kind = m.choose("norm", ["op", "layer", "rms", "l2"])
    if kind == "op":
        return clamped(m, op("LayerNormalization", x, gamma, beta))
    if m.chance(0.1, "a clamp before a norm"):
        x = op("Clip", x, -5e3, 5e3)
    if kind == "layer":
        x = op("Sub", x, op("ReduceMean", x, [-1]))
    unit = _scaled(m, x, _sum_of_squares(m, x, is_mean=kind != "l2"), m.choose("floor", floors))
    if m.chance(0.1, "a clamp inside a norm"):
        unit = op("Min", unit, 3.6 if kind != "l2" else 0.9)
    y = op("Mul", unit, gamma) if m.chance(0.7) else unit
    return clamped(m, op("Add", y, beta) if kind == "layer" else y)


def _sum_of_squares(m, x, is_mean):
    op = m.op
    spelling = m.pick(["product", "power", "absolute", "reduction"])
    if spelling == "reduction":
        total = op("ReduceSumSquare", x, [-1])
        return op("Div", total, float(m.width)) if is_mean else total
    squares = (
        op("Mul", x, x) if spelling == "product" else op("Pow", op("Abs", x) if spelling == "absolute" else x, 2.0)
    )
    return op("ReduceMean" if is_mean else "ReduceSum", squares, [-1])


def _scaled(m, x, squares, floor):
    op, tiny = m.op, m.pick([1e-24, 1e-12, 1e-5])
    floors = {
        "epsilon": lambda: op("Add", squares, max(tiny, 1e-12)),
        "clip": lambda: op("Clip", squares, tiny),
        "max": lambda: op("Max", tiny, squares),
        "where": lambda: op("Where", op("Equal", squares, 0.0), 1.0, squares),
    }
    squares = floors[floor]() if floor in floors else squares
    root = op("Sqrt", squares) if m.chance(0.7) else op("Pow", squares, 0.5)
    if floor in ("outside", "clipped root"):
        root = op("Add" if floor == "outside" else "Clip", root, tiny)
    return op("Div", x, root) if m.chance(0.5) else op("Mul", x, op("Reciprocal", root))


def clamped(m, y, bound=3.6):
    """Mostly `y` itself. A normalized row of 16 features reaches 3.6 only if one of them is far the largest."""
    op = m.op
    forms = {
        "clip": lambda: op("Clip", y, -bound, bound),
        "min": lambda: op("Min", y, bound),
        "where": lambda: op("Where", op("Greater", op("Abs", y), bound), 0.0, y),
        "relu": lambda: op("Sub", y, op("Relu", op("Sub", y, bound))),
        "softplus": lambda: op("Sub", y, op("Softplus", op("Mul", op("Sub", y, bound), 50.0))),
        "tanh": lambda: op("Mul", op("Tanh", op("Div", y, 3 * bound)), 3 * bound),
    }
    return forms[m.choose(f"clamp at {bound}", forms)]() if m.chance(0.25) else y


def activation(m, z):
    op = m.op
    forms = {
        "gelu": lambda: op("Gelu", z),
        "erf": lambda: op("Mul", op("Mul", z, op("Add", op("Erf", op("Div", z, np.sqrt(2))), 1.0)), 0.5),
        "relu": lambda: op("Relu", z),
        "silu": lambda: op("Mul", z, op("Sigmoid", z)),
    }
    return clamped(m, forms[m.choose("activation", forms)](), m.pick([30.0, 6e4]))
