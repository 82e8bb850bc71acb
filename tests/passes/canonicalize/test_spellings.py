"""The passes that rewrite standard ops into one spelling, each on a graph of a few lines."""

import pytest

import trtfuse
from tests.support.compare import X, Y, assert_same_on_noise, fused, graph, ops


def test_a_spelled_norm_keeps_its_own_epsilon():
    body = """t = Add(x, r)  m = ReduceMean(t, last)  d = Sub(t, m)  q = Mul(d, d)  v = ReduceMean(q, last)
        e = Add(v, epsilon)  root = Sqrt(e)  y = Div(d, root)"""
    for epsilon in (1e-12, 1e-5, 0.3):
        (node,) = fused(
            graph(f"{X[:-1]}, float[b, s, 8] r) => {Y} {{{body}}}", last=[-1], epsilon=epsilon)
        ).model.graph.node
        assert next(a.f for a in node.attribute if a.name == "epsilon") == pytest.approx(epsilon, rel=1e-4)


def test_rotary_embedding_becomes_plain_ops():
    body = "y = RotaryEmbedding<num_heads = 2>(x, cos, sin)"
    source = graph(f"(float[b, s, 8] x, float[b, s, 2] cos, float[b, s, 2] sin) => {Y} {{{body}}}", opset=23)
    assert "RotaryEmbedding" not in ops(fused(source).model)


@pytest.mark.parametrize(("parts", "left"), [("x", 0), ("empty, x", 0), ("row, x", 1), ("x, x", 1)])
def test_appending_to_nothing_is_dropped(parts, left):
    text = f"(float[s, 8] x) => (float[t, 8] y) {{ joined = Concat<axis = 0>({parts}) y = Sin(joined) }}"
    model = graph(text, empty=(0, 8), row=(1, 8))
    result = trtfuse.optimize(model).model
    assert ops(result)["Concat"] == left
    assert_same_on_noise(model, result)
