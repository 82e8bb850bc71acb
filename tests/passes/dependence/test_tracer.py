"""What the tracer says of an element must be true of every run."""

import itertools

import numpy as np
import pytest

from tests.support.compare import graph, run
from trtfuse.compiler.fuse import fuse
from trtfuse.options import Settings
from trtfuse.passes.analysis.padding_reach import free_axes
from trtfuse.passes.ir.symbolic.polynomial import Polynomial, Symbol, flatten, unflatten
from trtfuse.sources.read import read_to_run

BATCH, SEQ = (Polynomial.of(Symbol(name, None)) for name in ("batch", "seq"))
ROW, COLUMN = Polynomial.of(Symbol("row", BATCH)), Polynomial.of(Symbol("column", SEQ))


def value_at(polynomial, values):
    return sum(factor * np.prod([values[s.name] for s in monomial]) for monomial, factor in polynomial.terms.items())


@pytest.mark.parametrize("seed", range(20))
def test_bounds_hold_at_every_size_and_index(seed):
    rng, atoms = np.random.default_rng(seed), [BATCH, SEQ, ROW, COLUMN, Polynomial.of(1)]
    polynomial = Polynomial.of(0)
    for _ in range(3):
        polynomial += atoms[rng.integers(5)] * atoms[rng.integers(5)] * int(rng.integers(-2, 3))
    for batch, seq in itertools.product((1, 2, 9), repeat=2):
        for row, column in itertools.product(range(batch), range(seq)):
            value = value_at(polynomial, {"batch": batch, "seq": seq, "row": row, "column": column})
            assert polynomial.lowest <= value <= polynomial.highest


def test_a_flat_index_is_taken_apart_only_where_it_stays_in_its_row():
    shape = (BATCH, SEQ)
    for column in (COLUMN, SEQ - 1):
        assert unflatten(flatten((ROW, column), shape), shape) == (ROW, column)
    for column in (COLUMN + 1, COLUMN - 1):
        assert unflatten(flatten((ROW, column), shape), shape)[0] != ROW


# Each computes y from x, [b, s, 4], and says whether the rows stay apart.
BODIES = {
    "f = Reshape(x, flat)  g = Softmax(f)  n = Shape(x)  y = Reshape(g, n)": True,
    "f = Reshape(x, flat)  g = Softmax<axis = 0>(f)  n = Shape(x)  y = Reshape(g, n)": False,
    "t = Transpose<perm = [1, 0, 2]>(x)  n = Shape(x)  y = Reshape(t, n)": False,
    "t = Transpose<perm = [1, 0, 2]>(x)  c = CumSum(t, zero)  y = Transpose<perm = [1, 0, 2]>(c)": True,
    "y = CumSum(x, zero)": False,
    "y = Slice(x, last, far, first, last)": False,
    "y = Slice(x, last, far, second, last)": True,
    "a = Slice(x, second, end)  h = Slice(x, first, second)  y = Concat<axis = 0>(a, h)": False,
    "a = Slice(x, second, end, second)  h = Slice(x, first, second, second)  y = Concat<axis = 1>(a, h)": True,
    "h = Gather(x, zero)  y = Add(x, h)": False,
    "m = ReduceMean(x, second)  t = Transpose<perm = [2, 1, 0]>(m)  u = ReduceMax(t, second)  v = Transpose(u)"
    "  y = Add(x, v)": True,
    "q, scale, point = DynamicQuantizeLinear(x)  y = DequantizeLinear(q, scale, point)": False,
    "y, i = TopK<axis = 2>(x, four)": True,
    "i = ArgMax<axis = 1>(x)  p = GatherElements<axis = 1>(x, i)  y = Sub(x, p)": True,
    "i = ArgMax<axis = 0>(x)  p = GatherElements<axis = 0>(x, i)  y = Sub(x, p)": False,
    "p = Pad(x, pads)  y = Slice(p, first, last, second)": True,
    "p = Pad(x, row_pads)  y = Slice(p, first, last, first)": False,
}


@pytest.mark.parametrize("body", BODIES)
def test_rows_are_called_independent_only_if_they_are(body):
    constants = {"flat": [-1, 4], "zero": 0, "first": [0], "second": [1], "last": [-1], "four": [4]}
    constants |= {"far": [-(2**62)], "end": [2**62], "pads": [0, 1, 0, 0, 0, 0], "row_pads": [1, 0, 0, 0, 0, 0]}
    source = graph(f"(float[b, s, 4] x) => (float[b, s, 4] y) {{{body}}}", **constants)
    x = np.random.default_rng(0).normal(size=(4, 6, 4)).astype("f")
    alone = np.concatenate([run(source, {"x": row[None]})["y"] for row in x])
    assert np.allclose(alone, run(source, {"x": x})["y"], atol=1e-6) == BODIES[body]
    assert ("batch" in free_axes(fuse(read_to_run(source), Settings()).graph)[0]) == BODIES[body]
