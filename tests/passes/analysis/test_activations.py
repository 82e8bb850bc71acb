import numpy as np
import pytest

import trtfuse
from tests.support.compare import X, Y, fused, graph, ops, run
from trtfuse.passes.ir.evaluate import Operation


def test_a_row_of_zeros_is_normalized_to_zeros():
    body = "n = ReduceL2(x, last)  safe = Clip(n, tiny)  y = Div(x, safe)"
    model = trtfuse.optimize(graph(f"{X} => {Y} {{{body}}}", last=[-1], tiny=1e-12)).model
    assert not run(model, {"x": np.zeros((1, 2, 8), "f")})["y"].any()


@pytest.mark.parametrize(
    ("body", "is_relu"),
    [
        ("y = Clip(p, zero)", True),
        ("up = Greater(p, zero)  y = Where(up, p, zero)", True),
        ("a = Abs(p)  t = Add(a, p)  y = Mul(t, half)", True),
        ("y = Clip(p, tiny)", False),
        ("y = Clip(p, zero, huge)", False),
        ("up = Greater(p, tiny)  y = Where(up, p, zero)", False),
        ("a = Abs(p)  u = Add(p, tiny)  t = Add(a, u)  y = Mul(t, half)", False),
    ],
)
def test_only_relu_itself_is_relu(body, is_relu):
    source = graph(f"{X} => {Y} {{p = MatMul(x, w)  {body}}}", w=(8, 8), zero=0.0, half=0.5, tiny=1e-12, huge=6e4)
    assert ("FullyConnectedRelu" in ops(fused(source).model)) == is_relu


@pytest.mark.parametrize(
    ("tail", "at"),
    [
        ("o = Sub(p, far)  s = Softplus(o)  y = Sub(r, s)", 1e6),
        ("o = Sub(far, p)  s = Sigmoid(o)  y = Mul(r, s)", 1e6),
        ("o = Div(r, vast)  s = Tanh(o)  y = Mul(s, vast)", 1e12),
        ("o = Div(r, vast)  q = Mul(o, o)  s = Add(q, one)  y = Div(r, s)", 1e12),
        ("o = Sub(p, near)  q = Mul(o, o)  n = Neg(q)  s = Exp(n)  y = Add(r, s)", 480),
    ],
)
def test_what_follows_an_activation_far_from_zero_stays(tail, at):
    constants = {"w": np.eye(8), "one": 1.0, "near": 480.0, "far": 6e4, "vast": 1e9}
    source = graph(f"{X} => {Y} {{p = MatMul(x, w)  r = Relu(p)  {tail}}}", **constants)
    feed = {"x": np.full((1, 1, 8), at, "f")}
    np.testing.assert_allclose(run(fused(source).model, feed)["y"], run(source, feed)["y"], rtol=1e-5)


@pytest.mark.parametrize(
    ("body", "name"),
    [
        ("n = Neg(p)  e = Exp(n)  d = Add(e, one)  y = Div(p, d)", "Silu"),
        ("h = Div(p, two)  t = Tanh(h)  u = Add(t, one)  y = Mul(h, u)", "Silu"),
    ],
)
def test_a_curve_may_be_spelled_with_another(body, name):
    source = graph(f"{X} => {Y} {{p = MatMul(x, w)  {body}}}", w=(8, 8), one=1.0, two=2.0)
    assert set(ops(fused(source).model)) == {f"FullyConnected{name}"}


def test_a_chain_takes_a_few_evaluations_for_each_node(monkeypatch):
    steps = ["Mul(t{}, c)", "Add(t{}, c)", "Tanh(t{})"] * 100
    body = " ".join(f"t{index + 1} = {step.format(index)}" for index, step in enumerate(steps))
    calls, evaluate = [], Operation.run
    monkeypatch.setattr(Operation, "run", lambda self, arrays: calls.append(self) or evaluate(self, arrays))
    trtfuse.optimize(graph(f"(float[b, 8] t0) => (float[b, 8] t300) {{{body}}}", c=1.01), verify=False)
    assert 0 < len(calls) <= 6 * len(steps)
