"""What is constant at every probe need not be constant."""

import numpy as np
import pytest

import trtfuse
from tests.support.compare import X, Y, assert_close, graph, ops, run
from tests.support.custom_encoders import assert_right, custom, unseen_inputs


def assert_same_at(source, shape):
    x = {"x": np.random.default_rng(0).normal(size=shape).astype("f")}
    assert_close(run(trtfuse.optimize(source, verify=False).model, x)["y"], run(source, x)["y"])


def test_a_scale_that_changes_only_in_a_large_batch_is_no_constant():
    body = """n = Shape<end = 1>(x)  m = Max(n, eight)  scale = Cast<to = 1>(m)  q = Div(x, scale)
        y = Attention<q_num_heads = 2, kv_num_heads = 2>(q, x, x)"""
    assert_same_at(graph(f"{X} => {Y} {{{body}}}", opset=23, eight=[8]), (20, 5, 8))


def test_a_gather_that_is_the_identity_only_in_short_rows_stays():
    body = "n = Shape(x)  s = Gather(n, one)  r = Range(zero, s, one)  i = Mod(r, block)  y = Gather<axis = 1>(x, i)"
    assert_same_at(graph(f"{X} => {Y} {{{body}}}", zero=0, one=1, block=64), (2, 100, 8))


def test_a_norm_whose_epsilon_changes_with_the_length_stays():
    body = """n = Shape<start = 1, end = 2>(x)  long = Greater(n, hundred)  epsilon = Where(long, large, small)
        p = Mul(x, x)  m = ReduceMean(p, last)  v = Add(m, epsilon)  r = Sqrt(v)  y = Div(x, r)"""
    assert_same_at(graph(f"{X} => {Y} {{{body}}}", hundred=[100], large=1.0, small=1e-5, last=[-1]), (2, 120, 8))


@pytest.mark.parametrize(("axis", "left"), [(2, {"Neg": 1}), (1, None)])
def test_an_if_on_a_static_size_becomes_its_branch(axis, left):
    branch = "g () => (float[b, s, 8] r) {{ r = {}(x) }}"
    body = f"""n = Shape(x)  size = Gather(n, axis)  is_small = Less(size, limit)
        y = If<then_branch = {branch.format("Neg")}, else_branch = {branch.format("Abs")}>(is_small)"""
    source = graph(f"{X} => {Y} {{{body}}}", axis=axis, limit=600)
    found = ops(trtfuse.optimize(source).model)
    assert found == left if left else "If" in found
    assert_same_at(source, (1, 700, 8))


def test_a_cut_to_the_longest_row_is_not_taken_for_the_padded_length():
    def trimmed(m, x):
        longest = m.op("ReduceMax<keepdims = 0>", m.op("ReduceSum", "mask", [1]), [0])
        kept = m.op("Slice", m.weighted(x), [0], longest, [1])
        return m.op("Div", m.op("ReduceSum", kept, [1]), m.floats(m.op("Shape<start = 1, end = 2>", kept)))

    source = custom(head=trimmed)
    inputs, real = unseen_inputs(source)
    inputs["mask"][:, -20:] = 0
    assert_right(source, trtfuse.optimize(source, verify=False), inputs, real)
