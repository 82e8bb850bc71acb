"""Heads that allow padding to be removed, and rows to be batched, and heads that do not."""

import json

import numpy as np
import pytest

import trtfuse
from tests.support.compare import graph, run
from tests.support.custom_encoders import WIDTH, assert_right, custom, unseen_inputs

pytestmark = pytest.mark.usefixtures("fused_once")


def total(m, x):
    return m.op("ReduceSum<keepdims = 0>", x, [1])


def first(m, x):
    return m.op("Gather<axis = 1>", x, 0)


def last_by_count(m, x):
    return m.at(x, m.op("Sub", total(m, "mask"), 1))


def last_by_id(m, x):
    is_token = m.op("Cast<to = 7>", m.op("Not", m.op("Equal", "ids", 39)))
    return m.at(x, m.op("ArgMax<axis = 1, keepdims = 0>", m.op("Mul", is_token, m.columns)))


def before_the_first_pad(m, x):
    is_pad = m.op("Cast<to = 7>", m.op("Equal", "ids", 0))
    return m.at(x, m.op("Mod", m.op("Sub", m.op("ArgMax<axis = 1, keepdims = 0>", is_pad), 1), m.length))


def attention_pooled(m, x):
    weights = m.op("Softmax", m.op("Where", m.real, m.logits(x), -1e9))
    return total(m, m.op("Mul", x, m.op("Unsqueeze", weights, [2])))


def across_rows(m, x):
    pooled = first(m, x)
    return m.op("Sub", pooled, m.op("ReduceMax", pooled, [0]))


def convolved(m, x):
    by_channel = m.op("Transpose<perm = [0, 2, 1]>", x)
    return m.op("Transpose<perm = [0, 2, 1]>", m.op("Conv<pads = [1, 1]>", by_channel, m.normal(4, WIDTH, 3)))


BOTH = ["batch", "seq"]
# Each head, the varlen modes that it allows, and the axes along which a runtime may pad or split.
HEADS = {
    "masked sum": (lambda m, x: total(m, m.weighted(x)), "inside packed", BOTH),
    "attention pooling": (attention_pooled, "inside packed", BOTH),
    "maximum of what is positive": (
        lambda m, x: m.op("ReduceMax", m.weighted(m.op("Exp", x)), [1]),
        "inside packed",
        BOTH,
    ),
    "maximum with zeros": (lambda m, x: m.op("ReduceMax", m.weighted(x), [1]), "inside", ["batch"]),
    "mean over the padded length": (lambda m, x: m.op("ReduceMean", m.weighted(x), [1]), "inside", ["batch"]),
    "sum of what is then shifted": (lambda m, x: total(m, m.op("Add", m.weighted(x), 1.0)), "inside", ["batch"]),
    "unmasked maximum": (lambda m, x: m.op("ReduceMax", x, [1]), "", ["batch"]),
    "padding with a tiny weight": (
        lambda m, x: total(m, m.op("Add", m.weighted(x), m.op("Mul", x, 1e-7))),
        "",
        ["batch"],
    ),
    "all but the last column": (
        lambda m, x: total(m, m.op("Slice", m.weighted(x), [0], [-1], [1])),
        "inside",
        ["batch"],
    ),
    "all but the first column": (
        lambda m, x: total(m, m.op("Slice", m.weighted(x), [1], [10**9], [1])),
        "inside packed",
        BOTH,
    ),
    "scaled when long": (
        lambda m, x: m.op("Mul", x, m.floats(m.op("Max", m.length, 145))),
        "inside",
        ["batch"],
    ),
    "last token by count": (last_by_count, "packed", BOTH),
    "before the first pad id": (before_the_first_pad, "packed", ["batch"]),
    "masked convolution": (lambda m, x: convolved(m, m.weighted(x)), "inside packed", BOTH),
    "convolution": (convolved, "", ["batch"]),
    "across rows": (across_rows, "inside packed", ["seq"]),
    "by the batch size": (lambda m, x: m.op("Div", x, m.floats(m.rows)), "inside packed", ["seq"]),
}


def metadata(result):
    return json.loads(next(entry.value for entry in result.model.metadata_props if entry.key == "trtfuse"))


@pytest.mark.parametrize("name", HEADS)
def test_what_a_head_allows(name):
    head, modes, free = HEADS[name]
    source = custom(head=head)
    assert metadata(trtfuse.optimize(source, verify=False))["free_axes"] == free
    for varlen, padding in (("inside", "holes"), ("packed", "right")):
        if varlen in modes:
            result = trtfuse.optimize(source, varlen=varlen, verify=False)
            assert_right(source, result, *unseen_inputs(source, padding=padding))
        else:
            with pytest.raises(trtfuse.Unsupported, match=r"node 'n\d+'"):
                trtfuse.optimize(source, varlen=varlen, verify=False)


FILLED = {
    "a fill": lambda m, x: m.op("Where", m.real, m.logits(x), -1e4),
    "minus infinity": lambda m, x: m.op("Where", m.real, m.logits(x), -np.inf),
    "a label": lambda m, x: m.op("Where", m.real, m.op("ArgMax<axis = 2, keepdims = 0>", x), -100),
    "a fill, then scaled": lambda m, x: m.op("Mul", m.op("Where", m.real, m.logits(x), -1e4), 0.5),
    "an added fill": lambda m, x: m.op("Add", m.logits(x), m.op("Where", m.real, 0.0, -1e9)),
    "a value for each class": lambda m, x: m.op("Where", m.op("Unsqueeze", m.real, [2]), x, m.normal(WIDTH)),
    "a softmax over positions": lambda m, x: m.op("Softmax", m.op("Where", m.real, m.logits(x), -1e4)),
}


@pytest.mark.parametrize("varlen", ["inside", "packed"])
@pytest.mark.parametrize("name", FILLED)
def test_values_that_the_source_sets_at_padding_survive(name, varlen):
    source = custom(head=FILLED[name])
    result = trtfuse.optimize(source, varlen=varlen)
    assert not result.report.notes
    assert_right(source, result, *unseen_inputs(source), whole=True)


def test_padding_that_is_set_by_position_stays_inside_and_is_not_packed():
    source = custom(head=lambda m, x: m.op("Where", m.real, m.logits(x), m.floats(m.columns)))
    assert_right(source, trtfuse.optimize(source, varlen="inside"), *unseen_inputs(source), whole=True)
    with pytest.raises(trtfuse.Unsupported, match="not one fill"):
        trtfuse.optimize(source, varlen="packed")


@pytest.mark.parametrize("varlen", ["inside", "packed"])
@pytest.mark.parametrize("axis", [0, 1])
def test_padding_never_wins_an_argmax_of_logits(varlen, axis):
    def negative_logits(m, x):
        logits = m.op("Sub", m.logits(x), 50.0)
        return logits if axis else m.op("Transpose", logits)

    source = custom(head=negative_logits)
    inputs, real = unseen_inputs(source)
    want, got = run(source, inputs)["out"], trtfuse.load(trtfuse.optimize(source, varlen=varlen)).run(inputs)["out"]
    real = real if axis else real.T
    assert (got[~real] == -1e4).all()
    assert (got.argmax(axis) == np.where(real, want, -np.inf).argmax(axis)).all()


@pytest.mark.parametrize("head", [lambda m, x: x, lambda m, x: m.op("Softmax", x)])
def test_hidden_states_and_probabilities_have_zeros_at_padding(head):
    source = custom(head=head)
    inputs, real = unseen_inputs(source)
    assert not trtfuse.load(trtfuse.optimize(source, varlen="packed", verify=False)).run(inputs)["out"][~real].any()


@pytest.mark.parametrize("target", ["plugin", "native"])
@pytest.mark.parametrize("varlen", ["inside", "packed"])
def test_a_row_with_no_token_gets_nothing_of_another_row(varlen, target):
    source = custom(head=first)
    session = trtfuse.load(trtfuse.optimize(source, varlen=varlen, target=target))
    inputs, _ = unseen_inputs(source, seq=9)
    inputs["mask"][1] = 0
    before = session.run(inputs)["out"]
    inputs["ids"][[0, 2]] = 7
    after = session.run(inputs)["out"]
    assert np.isfinite(after).all()
    assert (before != after).any(1).tolist() == [True, False, True]


@pytest.mark.parametrize("target", ["plugin", "native"])
@pytest.mark.parametrize("varlen", ["inside", "packed"])
def test_a_nan_stays_in_its_own_row(varlen, target):
    source = graph(
        """(float[b, s, 8] x, bool[b, s] mask) => (float[b, 8] y) {
            keys = Unsqueeze(mask, middle)  n = Shape<start = 1>(mask)  full = Concat<axis = 0>(one, one, n, n)
            visible = Expand(keys, full)  q = MatMul(x, w)
            h = Attention<q_num_heads = 2, kv_num_heads = 2>(q, x, x, visible)
            floats = Cast<to = 1>(mask)  weights = Unsqueeze(floats, last)
            kept = Mul(h, weights)  y = ReduceSum<keepdims = 0>(kept, one) }""",
        opset=23,
        w=(8, 8),
        middle=[1, 2],
        last=[-1],
        one=[1],
    )
    x, mask = np.random.default_rng(0).normal(size=(3, 5, 8)).astype("f"), np.arange(5) < np.array([[5], [2], [4]])
    want = run(source, {"x": x, "mask": mask})["y"]
    x[0, 0, 0] = np.nan
    result = trtfuse.optimize(source, varlen=varlen, target=target)
    packed = {"x": x[mask], "cu_seqlens": np.int32([0, 5, 7, 11]), "max_seqlen": np.zeros(5, np.int32)}
    stock = run(result.model, packed if varlen == "packed" else {"x": x, "mask": mask})["y"]
    for got in (stock, trtfuse.load(result).run({"x": x, "mask": mask})["y"]):
        assert np.isnan(got[0]).any()
        np.testing.assert_allclose(got[1:], want[1:], atol=1e-4)


@pytest.mark.parametrize("varlen", ["inside", "packed"])
def test_a_pooler_that_looks_for_the_pad_id_gets_it(varlen):
    source = custom(head=last_by_id)
    result = trtfuse.optimize(source, varlen=varlen)
    assert "ids holds 39 at padding" in result.report.assumes
    inputs, real = unseen_inputs(source)
    with pytest.raises(trtfuse.Error, match="by the id 39"):
        trtfuse.load(result).run(inputs)
    inputs["ids"][~real] = 39
    assert_right(source, result, inputs, real)


def test_a_row_that_starts_with_the_pad_id_is_refused_where_the_source_would_pool_padding():
    source = custom(head=before_the_first_pad)
    inputs, _ = unseen_inputs(source)
    inputs["ids"][1, 0] = 0
    with pytest.raises(trtfuse.Error, match="starts with the pad id 0"):
        trtfuse.load(trtfuse.optimize(source, varlen="packed")).run(inputs)


def test_an_empty_row_is_refused_where_the_source_would_read_its_neighbour():
    source = custom(head=last_by_count)
    inputs, _ = unseen_inputs(source)
    inputs["mask"][1] = 0
    for varlen in ("off", "packed"):
        with pytest.raises(trtfuse.Error, match="sequence 1 has no token"):
            trtfuse.load(trtfuse.optimize(source, varlen=varlen)).run(inputs)


def test_pooling_a_padded_column_is_refused_even_beside_a_per_token_output():
    source = custom(head=first)
    inputs, _ = unseen_inputs(source, padding="left")
    with pytest.raises(trtfuse.Error, match="pools at column 0, which is padding in row 1"):
        trtfuse.load(trtfuse.optimize(source, varlen="inside")).run(inputs)
    states = next(node.input[0] for node in reversed(source.graph.node) if node.op_type == "Gather")
    source.graph.output.add().CopyFrom(custom().graph.output[0])
    source.graph.output[1].name = states
    with pytest.raises(trtfuse.Error, match="pools at column 0"):
        trtfuse.load(trtfuse.optimize(source, varlen="inside")).run(inputs)


def test_a_model_that_mixes_rows_is_served_alone(tmp_path):
    source = custom(head=across_rows)
    for varlen in (None, "packed"):
        report = trtfuse.deploy(source, tmp_path, varlen=varlen).report
        assert report.varlen == (varlen or "off")
        assert "dynamic_batching" not in (tmp_path / "model/config.pbtxt").read_text()
