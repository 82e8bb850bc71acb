"""A norm fuses in any spelling, and takes nothing with it that some row would notice."""

import numpy as np
import pytest

import trtfuse
from tests.support.compare import graph, ops, run

WIDTH = 32
CONSTANTS = {"last": [-1], "zero": 0.0, "half": 0.5, "one": 1.0, "two": 2.0, "width": float(WIDTH), "cap": 5.0}
CONSTANTS |= {"epsilon": 1e-5, "tiny": 1e-30, "many": 64.0, "largest": float(np.finfo("f").max), "gamma": (WIDTH,)}
SQUARES = "s = Mul(x, x)  q = ReduceMean(s, last)"
VARIANCE = f"{SQUARES}  m = ReduceMean(x, last)  mm = Mul(m, m)  v = Sub(q, mm)  d = Sub(x, m)"
RMS = f"{SQUARES}  e = Add(q, epsilon)  r = Sqrt(e)  n = Div(x, r)"


def optimized(body):
    """The ops of the result, which must equal the source on ordinary rows and on extreme ones."""
    source = graph(f"(float[b, {WIDTH}] x) => (float[b, {WIDTH}] y) {{{body}}}", **CONSTANTS)
    result = trtfuse.optimize(source, verify=False).model
    x = np.random.default_rng(0).normal(size=(7, WIDTH)).astype("f")
    x[0], x[1], x[2] = 0, x[1] * 1e-15, x[2] * 1e9
    x[3, 5], x[4, 6] = 1e4, -1e4
    if "mm" not in body:  # a difference of two means loses this row to rounding
        x[5] += 20
    np.testing.assert_allclose(run(result, {"x": x})["y"], run(source, {"x": x})["y"], rtol=1e-4, atol=1e-5)
    return ops(result)


@pytest.mark.parametrize(
    "body",
    [
        f"{RMS}  y = Mul(n, gamma)",
        f"{RMS}  y = Div(n, gamma)",
        f"{RMS}  y = Clip(n, , largest)",
        f"{SQUARES}  e = Add(q, tiny)  r = Sqrt(e)  y = Div(x, r)",
        f"{SQUARES}  e = Add(q, epsilon)  i = Reciprocal(e)  r = Sqrt(i)  y = Mul(x, r)",
        f"{SQUARES}  e = Add(q, epsilon)  f = Max(tiny, e)  r = Pow(f, half)  y = Div(x, r)",
        f"{SQUARES}  e = Add(q, epsilon)  r = Sqrt(e)  f = Clip(r, epsilon)  y = Div(x, f)",
        "a = Abs(x)  s = Pow(a, two)  q = ReduceSum(s, last)  e = Add(q, epsilon)  r = Sqrt(e)  y = Div(x, r)",
        "l = ReduceL2(x, last)  h = Mul(l, half)  q = Mul(h, h)  e = Add(q, epsilon)  r = Sqrt(e)  y = Div(x, r)",
        "t = ReduceSumSquare(x, last)  q = Div(t, width)  e = Add(q, epsilon)  r = Sqrt(e)  y = Div(x, r)",
        f"{VARIANCE}  f = Max(zero, v)  e = Add(f, epsilon)  r = Sqrt(e)  y = Div(d, r)",
        f"{VARIANCE}  f = Relu(v)  e = Add(f, epsilon)  r = Sqrt(e)  g = Div(gamma, r)  a = Mul(x, g)  c = Mul(m, g)"
        "  y = Sub(a, c)",
    ],
)
def test_a_spelling_becomes_one_node(body):
    assert set(optimized(body)) in ({"LayerNormalization"}, {"RMSNormalization"})


@pytest.mark.parametrize(
    "body",
    [
        f"{SQUARES}  f = Clip(q, tiny)  r = Sqrt(f)  y = Div(x, r)",
        f"{SQUARES}  f = Max(q, tiny)  r = Sqrt(f)  y = Div(x, r)",
        f"{SQUARES}  r = Sqrt(q)  f = Max(r, tiny)  y = Div(x, f)",
        f"{SQUARES}  r = Sqrt(q)  f = Add(r, tiny)  y = Div(x, f)",
        f"{SQUARES}  empty = Equal(q, zero)  f = Where(empty, one, q)  r = Sqrt(f)  y = Div(x, r)",
        f"{SQUARES}  big = Div(one, tiny)  f = Min(q, big)  e = Add(f, epsilon)  r = Sqrt(e)  y = Div(x, r)",
        f"{SQUARES}  m = ReduceMean(x, last)  p = Mul(m, m)  h = Div(p, two)  k = Sub(h, q)  u = Add(k, h)  "
        "w = Div(q, many)  o = Add(u, w)  z = Relu(o)  t = Add(q, z)  e = Add(t, epsilon)  r = Sqrt(e)  y = Div(x, r)",
    ],
)
def test_a_floor_or_a_ceiling_on_the_divisor_is_no_epsilon(body):
    assert "Sqrt" in optimized(body)


@pytest.mark.parametrize(
    ("tail", "kept"),
    [
        ("low = Neg(cap)  y = Clip(n, low, cap)", "Clip"),
        ("c = Min(n, cap)  y = Mul(c, gamma)", "Min"),
        ("a = Abs(n)  far = Greater(a, cap)  y = Where(far, zero, n)", "Where"),
        ("o = Sub(n, cap)  p = Relu(o)  y = Sub(n, p)", "Relu"),
        ("o = Sub(n, cap)  k = Mul(o, many)  p = Softplus(k)  y = Sub(n, p)", "Softplus"),
        ("o = Div(n, cap)  p = Pow(o, many)  k = Add(p, one)  y = Div(n, k)", "Pow"),
    ],
)
def test_a_clamp_stays_after_the_norm(tail, kept):
    left = optimized(f"{RMS}  {tail}")
    assert (left["RMSNormalization"], left["Sqrt"], left[kept]) == (1, 0, 1)


def test_a_clamp_stays_before_the_norm():
    left = optimized("big = Div(one, tiny)  c = Min(x, big)  " + RMS.replace("x", "c") + "  y = Mul(n, gamma)")
    assert left == {"Min": 1, "RMSNormalization": 1}
