"""What is inferred of a size must be true at every size."""

import itertools
import math

import numpy as np
import pytest

from tests.support.compare import graph, run
from trtfuse.onnx_model.normalize import import_graph
from trtfuse.onnx_model.read import read_model
from trtfuse.passes.analysis.probe_setup import set_up_probes
from trtfuse.passes.ir.graph import Graph
from trtfuse.passes.ir.signature import BATCH, SEQ
from trtfuse.passes.ir.symbolic.polynomial import Polynomial
from trtfuse.passes.ir.symbolic.sizes import Arithmetic, Excess, Prover, Quotient, Unknown, axis_size

B, S = axis_size(BATCH), axis_size(SEQ)
CONSTANTS = {
    name: [value] for name, value in {"n0": 0, "n1": 1, "n2": 2, "n4": 4, "n5": 5, "n32": 32, "m1": -1}.items()
}
CONSTANTS |= {"m5": [-5], "end": [2**63 - 1], "start": [-(2**63)], "zero": 0, "one": 1, "three": 3, "half": 0.5}
SIZES = "b = Shape<end = 1>(x)  s = Shape<start = 1, end = 2>(x)  rows = Squeeze(b, n0)  length = Squeeze(s, n0)"


def value_at(size, axes):
    def of(symbol):
        if isinstance(symbol.name, Excess):
            return max(0, value_at(symbol.name.value, axes))
        if isinstance(symbol.name, Quotient):
            return value_at(symbol.name.value, axes) // symbol.name.divisor
        return axes[symbol.name]

    return sum(factor * math.prod(map(of, monomial)) for monomial, factor in Polynomial.of(size).terms.items())


def inferred(body, **weights):
    source = graph(f"(float[batch, seq, 4] x) => (float[] y) {{{SIZES} {body}}}", **CONSTANTS, **weights)
    source.graph.output[0].type.tensor_type.ClearField("shape")
    model = Graph(import_graph(read_model(source)))
    set_up_probes(model)
    return source, model, model.shape(model.outputs[0])


@pytest.mark.parametrize("seed", range(30))
def test_arithmetic_and_proofs_hold_at_every_size(seed):
    rng, prover = np.random.default_rng(seed), Prover({})
    arithmetic = Arithmetic(prover.is_never_negative)
    points = [{BATCH: b, SEQ: s} for b, s in itertools.product((1, 2, 3, 7, 40), (1, 2, 4, 5, 6, 9, 100))]
    known = [(size, np.array([value_at(size, at) for at in points])) for size in (B, S, 1, 2, 5)]
    for _ in range(8):
        (a, x), (b, y), step = known[rng.integers(len(known))], known[rng.integers(len(known))], int(rng.integers(2, 5))
        size, want = [
            (a + b, x + y),
            (a - b, x - y),
            (a * b, x * y),
            (arithmetic.minimum(a, b), np.minimum(x, y)),
            (arithmetic.maximum(a, b), np.maximum(x, y)),
            (arithmetic.floor_divide(a, step), x // step),
        ][rng.integers(6)]
        assert [value_at(size, at) for at in points] == want.tolist()
        assert not prover.is_never_negative(size - int(want.min()) - 1)
        assert not prover.is_never_negative(int(want.max()) - 1 - size)
        known.append((size, want))


@pytest.mark.parametrize(
    "body",
    [
        "y = Slice(x, n0, n32, n0)",
        "y = Slice(x, m5, end, n1)",
        "y = Slice(x, n2, m1, n1)",
        "y = Slice(x, n1, end, n0, n32)",
        "y = Slice(x, m1, start, n1, m5)",
        "y = Slice(x, n5, n0, n1, m1)",
        "k = Min(b, n32)  y, i = TopK<axis = 0>(x, k)",
        "r = Range(zero, rows, three)  y = Gather(x, r)",
        "r = Range(length, three, minus)  y = Cast<to = 1>(r)",
        "m = Mod(s, n5)  k = Sub(n5, m)  p = Concat<axis = 0>(n0, n0, n0, n0, k, n0)  y = Pad(x, p)",
        "k = Clip(rows, three)  u = Unsqueeze(k, n0)  t = Concat<axis = 0>(n1, u, n1)  y = Tile(x, t)",
        "c = Slice(x, n0, n5, n1)  t = Concat<axis = 0>(m1, n2)  y = Reshape(c, t)",
        "c = Slice(x, n0, n5, n1)  y = Concat<axis = 1>(x, c)",
        "t = Transpose<perm = [0, 2, 1]>(x)  y = Conv<strides = [3], pads = [1, 1]>(t, kernel)",
        "p = Concat<axis = 1>(x, x)  q = Concat<axis = 1>(p, x)  a, y = Split<axis = 1, num_outputs = 2>(q)",
    ],
)
def test_a_shape_is_the_same_as_in_onnx_runtime(body):
    source, _, shape = inferred(body, minus=-1, kernel=(2, 4, 3))
    for batch, seq in ((1, 1), (2, 3), (32, 5), (33, 6), (70, 19)):
        want = run(source, {"x": np.zeros((batch, seq, 4), "f")})["y"].shape
        assert tuple(value_at(size, {BATCH: batch, SEQ: seq}) for size in shape) == want


@pytest.mark.parametrize(
    "body",
    [
        "y = Slice(x, n0, end, n1)",
        "y = Slice(x, m1, start, n1, m1)",
        "a = Slice(x, n0, n32, n0)  c = Slice(x, n32, end, n0)  y = Concat<axis = 0>(a, c)",
        "m = Mod(s, n5)  p = Concat<axis = 0>(n0, n0, n0, n0, m, n0)  z = Pad(x, p)  y = Slice(z, n0, s, n1)",
        "f = Flatten<axis = 2>(x)  t = Concat<axis = 0>(m1, s, n2, n2)  r = Reshape(f, t)"
        "  u = Concat<axis = 0>(b, s, m1)  y = Reshape(r, u)",
        "n = Neg(s)  m = Mod(n, n5)  p = Concat<axis = 0>(n0, n0, n0, n0, m, n0)  z = Pad(x, p)"
        "  t = Concat<axis = 0>(b, m1, n5, n2, n2)  blocks = Reshape(z, t)  u = Concat<axis = 0>(b, m1, n4)"
        "  r = Reshape(blocks, u)  y = Slice(r, n0, s, n1)",
        "p = Slice(table, n0, s)  y = Add(x, p)",
    ],
)
def test_what_keeps_a_shape_is_proved_to(body):
    _, model, shape = inferred(body, table=(600, 4))
    assert shape == (B, S, 4)
    assert not model.signature.needs_limit


def test_a_proof_that_needs_the_longest_length_says_so():
    _, model, shape = inferred("y = Slice(table, n0, s)", table=(600, 4))
    assert shape == (S, 4)
    assert model.signature.needs_limit


def test_a_size_with_no_rule_equals_no_other():
    body = "f = Cast<to = 1>(b)  r = Pow(f, half)  k = Cast<to = 7>(r)  y = Slice(x, n0, k, n0)"
    assert any(isinstance(symbol.name, Unknown) for symbol in inferred(body)[2][0].symbols)
