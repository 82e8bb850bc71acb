"""What a source sets at padding survives, however it finds the padding, or the padding stays."""

import numpy as np
import pytest

import trtfuse
from tests.support.compare import run
from tests.support.custom_encoders import WIDTH, assert_right, custom, unseen_inputs

pytestmark = pytest.mark.usefixtures("fused_once")


def is_pad(m):
    return m.op("Equal", "ids", 0)


def added(where, fill):
    return lambda m, x: m.op("Add", m.logits(x), m.op("Mul", m.floats(where(m)), fill))


ONE_FILL = {
    "by the pad id": lambda m, x: m.op("Where", is_pad(m), -100.0, m.logits(x)),
    "by a range of ids": lambda m, x: m.op("Where", m.op("Less", "ids", 3), -np.inf, m.logits(x)),
    "by a product": lambda m, x: m.op("Mul", m.logits(x), m.floats(m.is_set("ids"))),
    "a label by the pad id": lambda m, x: m.op("Where", is_pad(m), -1, m.op("ArgMax<axis = 2, keepdims = 0>", x)),
    "the bias of a head on zeros": lambda m, x: m.dense(m.weighted(x), WIDTH, 3),
    "a softmax of a fill": lambda m, x: m.op("Softmax", m.op("Where", m.op("Unsqueeze", is_pad(m), [2]), -9.0, x)),
    "added by the pad id, and far lower": added(is_pad, -1e9),
}
NO_FILL = {
    "added by the mask": added(lambda m: m.op("Not", m.real), -1000.0),
    "added by the pad id": added(is_pad, 100.0),
    "one for each of two ids": lambda m, x: m.op(
        "Where", m.op("Equal", "ids", 1), 5.0, ONE_FILL["by the pad id"](m, x)
    ),
}


@pytest.mark.parametrize("varlen", ["inside", "packed"])
@pytest.mark.parametrize("name", ONE_FILL)
def test_a_fill_survives(name, varlen):
    source = custom(head=ONE_FILL[name])
    result = trtfuse.optimize(source, varlen=varlen, verify=False)
    assert_right(source, result, *unseen_inputs(source, seq=12), whole=True)


@pytest.mark.parametrize("name", NO_FILL)
def test_what_is_no_fill_keeps_its_padding(name):
    source = custom(head=NO_FILL[name])
    with pytest.raises(trtfuse.Unsupported, match="not one fill"):
        trtfuse.optimize(source, varlen="inside", verify=False)
    result = trtfuse.optimize(source, varlen="auto", verify=False)
    assert_right(source, result, *unseen_inputs(source, seq=12), whole=True)


def test_a_choice_between_two_heads_marks_no_padding():
    source = custom(head=lambda m, x: m.op("Where", m.is_set("flags"), m.logits(x), m.logits(x)))
    inputs, real = unseen_inputs(source, seq=12)
    assert (
        trtfuse.load(trtfuse.optimize(source, varlen="packed", verify=False)).run(inputs)["out"][~real] == -1e4
    ).all()


def test_what_stands_in_for_padded_rows_may_be_divided_by():
    def mean_cosine(m, x):
        lengths, weights = m.op("ReduceL2", x, [2]), m.op("Unsqueeze", m.floats("mask"), [2])

        def outer(y):
            return m.op("MatMul", y, m.op("Transpose<perm = [0, 2, 1]>", y))

        cosines = m.op("Mul", m.op("Div", outer(x), outer(lengths)), outer(weights))
        return m.op("ReduceSum", cosines, [1, 2])

    source = custom(head=mean_cosine)
    assert_right(source, trtfuse.optimize(source, varlen="packed", verify=False), *unseen_inputs(source, seq=12))


def test_a_sum_keeps_the_sign_of_its_infinite_terms():
    source = custom(
        head=lambda m, x: m.op("ReduceSum", m.op("Where", m.real, m.op("Div", m.logits(x), "weights"), 0.0), [1])
    )
    inputs, _ = unseen_inputs(source, batch=12, seq=6)
    inputs["weights"][1:, 0] = inputs["weights"][4:, 1] = 0
    want = run(source, inputs)["out"]
    assert all(test(want).any() for test in (np.isfinite, np.isposinf, np.isneginf, np.isnan))
    got = trtfuse.load(trtfuse.optimize(source, varlen="packed", verify=False)).run(inputs)["out"]
    np.testing.assert_allclose(got, want, rtol=1e-4)
