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


def of_the_rows(take):
    """Each row's first token, less the mean of some rows'."""

    def head(m, x):
        first = m.op("Gather<axis = 1>", x, 0)
        return m.op("Sub", first, m.op("ReduceMean", take(m, first), [0]))

    return head


def top_rows(m, x):
    m.lines.append(f"top, places = TopK<axis = 0>({x}, {m.op('Min', m.op('Unsqueeze', m.rows, [0]), [20])})")
    return m.op("Mul", "top", m.floats(m.op("Shape<end = 1>", "top")))


def every_32nd_transposed(m, x):
    rows = m.op("Slice", x, [0], [2**62], [0], [32])
    return m.op("Reshape", m.op("Transpose", rows), m.op("Shape", rows))


SOME_ROWS = {
    "the first 32": lambda m, x: m.op("Slice", x, [0], [32], [0]),
    "the last 32": lambda m, x: m.op("Slice", x, [-32], [2**62], [0]),
    "every 32nd": lambda m, x: m.op("Gather", x, m.op("Range", 0, m.rows, 32)),
    "every 32nd, transposed": every_32nd_transposed,
    "all, and those past 32 again": lambda m, x: m.op("Concat<axis = 0>", x, m.op("Slice", x, [32], [2**62], [0])),
    "the top 20": top_rows,
}


@pytest.mark.parametrize("name", SOME_ROWS)
def test_a_part_of_the_batch_is_not_taken_for_what_small_batches_show(name):
    source = custom(head=of_the_rows(SOME_ROWS[name]))
    result = trtfuse.optimize(source, varlen="packed", verify=False)
    assert_right(source, result, *unseen_inputs(source, batch=70, seq=6))


@pytest.mark.parametrize(("op", "packs"), [("ReduceSum", True), ("ReduceMean", False)])
def test_the_first_columns_are_fewer_in_a_short_batch(op, packs):
    source = custom(head=lambda m, x: m.op(op, m.op("Slice", m.weighted(x), [0], [5], [1]), [1]))
    result = trtfuse.optimize(source, varlen="auto", verify=False)
    assert (result.report.varlen == "packed") == packs
    inputs, real = unseen_inputs(source, seq=9)
    inputs["mask"][:, 3:] = 0
    assert_right(source, result, inputs, real)


def test_a_column_that_is_sliced_and_squeezed_is_a_pick():
    source = custom(head=lambda m, x: m.op("Squeeze", m.op("Slice", x, [1], [2], [1]), [1]))
    result = trtfuse.optimize(source, varlen="packed", verify=False)
    assert "column 1, which a pooler reads, is not padding" in result.report.assumes
    assert_right(source, result, *unseen_inputs(source))


def test_a_rewrite_that_holds_up_to_the_longest_length_is_guarded_even_if_optimized_again():
    source = graph(
        f"{X} => (float[b, t, 8] y) {{c = Slice(x, zero, cut, one)  y = Neg(c)}}", zero=[0], cut=[700], one=[1]
    )
    once = trtfuse.optimize(source, verify=False).model
    for model in (once, trtfuse.optimize(once, verify=False).model):
        with pytest.raises(Exception, match="sequence_is_longer"):
            run(model, {"x": np.zeros((1, 800, 8), "f")})


def test_a_masked_pick_works_where_every_row_is_shorter_than_its_column():
    source = custom(head=lambda m, x: m.op("Gather<axis = 1>", m.weighted(x), 3))
    inputs, real = unseen_inputs(source, seq=9)
    inputs["mask"][1:, 2:] = 0
    result = trtfuse.optimize(source, varlen="packed", verify=False)
    assert_right(source, result, inputs, real)
    inputs["mask"][0, 2:] = 0
    assert not trtfuse.load(result).run(inputs)["out"].any()


def test_a_count_of_rows_that_may_be_none_is_no_constant():
    body = """n = Shape<end = 1>(x)  ones = Expand(unit, n)  late = Slice(ones, cut, end)  count = ReduceSum(late)
        has_any = Greater(count, zero)  scale = Cast<to = 1>(has_any)  y = Mul(x, scale)"""
    source = graph(f"{X} => {Y} {{{body}}}", unit=1.0, cut=[32], end=[2**62], zero=0.0)
    for rows in (2, 40):
        assert_same_at(source, (rows, 3, 8))


def test_a_cut_of_the_ids_that_is_taken_for_all_of_them_is_guarded():
    def head(m, x):
        count = m.op("Shape<start = 1>", m.op("Slice", "ids", [0], [600], [1]))
        return m.op("Div", x, m.floats(count))

    source = custom(head=head, positions=0)
    with pytest.raises(Exception, match="sequence_is_longer"):
        run(trtfuse.optimize(source, verify=False).model, unseen_inputs(source, batch=1, seq=610)[0])
