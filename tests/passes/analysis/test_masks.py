"""A bias gets a name only where its structure shows that the name holds for every input."""

import numpy as np
import onnxruntime
import pytest

import trtfuse
from tests.support.compare import assert_close, run
from tests.support.custom_encoders import assert_right, attention_of, custom, unseen_inputs
from tests.support.encoders import encoder, feed


def own(m):
    """The diagonal, so that every query sees a key."""
    return m.op("Equal", m.ahead, 0)


def either_token(m, by_token):
    return m.op("Or", m.keys(by_token), m.queries(by_token))


def pairs(m, op, name):
    return m.op(op, m.keys(name), m.queries(name))


# Conditions on a query and a key. Each takes the model and a small random number.
BY_DISTANCE = {
    "causal": lambda m, n: m.op("LessOrEqual", m.ahead, 0),
    "window": lambda m, n: m.near(3 * n),
    "look back": lambda m, n: m.op("Greater", m.columns, m.op("Sub", m.op("Unsqueeze", m.columns, [1]), 4 * n)),
}
OTHERS = {
    "flagged tokens": lambda m, n: either_token(m, m.is_set("flags")),
    "flagged keys": lambda m, n: m.keys(m.is_set("flags")),
    "a special id": lambda m, n: either_token(m, m.op("Equal", "ids", n)),
    "a hidden id": lambda m, n: m.keys(m.op("Not", m.op("Equal", "ids", n))),
    "high ids": lambda m, n: m.keys(m.op("Greater", "ids", n)),
    "same segment": lambda m, n: pairs(m, "Equal", "segments"),
    "earlier segment": lambda m, n: pairs(m, "LessOrEqual", "segments"),
    "near by position": lambda m, n: m.near(3 * n, pairs(m, "Sub", "positions")),
    "a switch": lambda m, n: "switch",
    "a short batch": lambda m, n: m.op("Less", m.length, 100 + n),
    "a middling batch": lambda m, n: m.op("Less", m.op("Abs", m.op("Sub", m.length, 145)), n + 5),
    "few rows": lambda m, n: m.op("Less", m.rows, 6),
    "a short row": lambda m, n: m.op("Less", m.keys(m.op("ReduceSum", "mask", [1])), 100),
    "a window by length": lambda m, n: m.near(m.op("Div", m.length, 4)),
    "late columns": lambda m, n: m.op("Greater", m.columns, 100 + n),
    "blocks": lambda m, n: pairs(m, "Equal", m.op("Unsqueeze", m.op("Div", m.columns, 16 * n), [0])),
    "dilation": lambda m, n: m.op("Equal", m.op("Mod", m.op("Abs", m.ahead), n + 1), 0),
}
CONDITIONS = BY_DISTANCE | OTHERS


def drawn_mask(seed):
    def visible(m):
        rng, condition = np.random.default_rng(seed), None
        for name in rng.choice(list(CONDITIONS), rng.integers(1, 4)):
            term = CONDITIONS[name](m, int(rng.integers(1, 12)))
            term = m.op("Not", term) if rng.random() < 0.2 else term
            condition = term if condition is None else m.op(rng.choice(["And", "Or"]), condition, term)
        return m.op("And", m.keys(m.real), m.op("Or", condition, own(m)))

    return visible


@pytest.mark.parametrize("seed", range(36))
def test_a_random_mask_is_right_on_unseen_inputs_without_verification(seed):
    source, varlen = custom(visible=drawn_mask(seed)), ("off", "inside", "packed")[seed % 3]
    try:
        result = trtfuse.optimize(source, varlen=varlen, verify=False)
    except trtfuse.Unsupported:
        assert varlen != "off"
        result = trtfuse.optimize(source, verify=False)
    assert result.report.counts["FusedAttention"] == 1
    for turn, (batch, seq) in enumerate([(3, 150), (7, 40), (2, 120)]):
        padding = "right" if varlen == "packed" else ("right", "holes", "left")[turn]
        assert_right(source, result, *unseen_inputs(source, seed + turn, batch, seq, padding))


@pytest.mark.parametrize("name", OTHERS)
def test_what_is_no_band_stays_explicit_and_is_reported(name):
    source = custom(visible=lambda m: m.op("And", m.keys(m.real), m.op("Or", OTHERS[name](m, 7), m.near(20))))
    result = trtfuse.optimize(source, verify=False)
    assert attention_of(result)[0] == "FusedAttentionBias"
    (bias,) = result.report.explicit_biases
    assert bias.node == next(node.name for node in source.graph.node if node.op_type == "Softmax")
    assert_right(source, result, *unseen_inputs(source, seed=1))


def test_the_summary_gives_the_cause_and_the_cost(cli, tmp_path):
    source = custom(visible=lambda m: m.op("And", m.keys(m.real), m.op("Or", "switch", m.near(2))))
    (tmp_path / "m.onnx").write_bytes(source.SerializeToString())
    out = cli("optimize", "m.onnx", "-o", "f.onnx").out
    assert "since it reads the inputs mask and switch" in out
    assert "seq x seq" in out


def unmasked_where_blind(m):
    visible = m.op("And", m.keys(m.real), m.op("LessOrEqual", m.ahead, 0))
    seen = m.op("ReduceSum", m.op("Cast<to = 7>", visible), [-1])
    return m.op("Or", visible, m.op("Equal", seen, 0))


def triangle(m):
    ones = m.op("Expand", 1.0, m.op("Concat<axis = 0>", *[m.op("Unsqueeze", m.length, [0])] * 2))
    return m.op("And", m.keys(m.real), m.op("Equal", m.op("Trilu", ones, 1), 0.0))


def assigned_to_a_slice(m):
    by_key = m.op("Transpose<perm = [3, 1, 2, 0]>", m.floats(triangle(m)))
    filled = m.op("ScatterND", m.op("Mul", by_key, 0.0), m.op("Unsqueeze", m.columns, [1]), by_key)
    return m.is_set(m.op("Transpose<perm = [3, 1, 2, 0]>", filled))


def filled_where_both_are_zero(m):
    future = m.op("Mul", m.floats(m.op("Greater", m.ahead, 0)), -1e9)
    is_padding = m.op("Equal", m.op("Add", future, m.keys(m.floats("mask"))), 0.0)
    return m.op("Equal", m.op("Where", is_padding, -1e9, future), 0.0)


def within_runs_of_positions(m):
    """Some exporters start a new sequence wherever the positions jump. Their own never do."""
    longer = m.op("Concat<axis = 0>", m.op("Sub", m.op("Slice", m.columns, [0], [1]), 1), m.columns)
    steps = m.op("Sub", m.op("Slice", longer, [1], [10**9]), m.op("Slice", longer, [0], [-1]))
    runs = m.op("CumSum", m.op("Cast<to = 7>", m.op("Not", m.op("Equal", steps, 1))), 0)
    return m.op("And", triangle(m), pairs(m, "Equal", m.op("Unsqueeze", runs, [0])))


@pytest.mark.parametrize(
    "visible",
    [unmasked_where_blind, triangle, assigned_to_a_slice, filled_where_both_are_zero, within_runs_of_positions],
)
def test_causal_masks_keep_their_name(visible):
    source = custom(visible=visible)
    result = trtfuse.optimize(source)
    assert attention_of(result) == ("FusedAttentionMasked", -1, 0)
    assert result.report.varlen_obstacle is None
    assert_right(source, result, *unseen_inputs(source, padding="left"))


def test_a_window_wider_than_any_probe_is_known():
    source = custom(visible=lambda m: m.op("And", m.keys(m.real), m.near(700)), positions=0)
    result = trtfuse.optimize(source, verify=False)
    assert attention_of(result) == ("FusedAttentionMasked", 700, 700)
    inputs, real = unseen_inputs(source, batch=2, seq=900)
    assert_close(run(result.model, inputs)["out"][real], run(source, inputs)["out"][real])


@pytest.mark.parametrize(
    "parts",
    [
        {"bias": lambda m: m.op("Mul", m.floats(m.op("Abs", m.ahead)), -0.01)},
        {"head": lambda m, x: m.op("Slice", x, [0], [600], [1])},
    ],
)
def test_a_file_that_is_only_known_to_hold_up_to_its_length_fails_past_it(parts):
    source = custom(**parts, positions=0)
    model = trtfuse.optimize(source, verify=False).model
    inputs, real = unseen_inputs(source, batch=2, seq=512)
    assert_close(run(model, inputs)["out"][real], run(source, inputs)["out"][real])
    with pytest.raises(onnxruntime.capi.onnxruntime_pybind11_state.Fail, match="sequence_is_longer"):
        run(model, unseen_inputs(source, batch=2, seq=700)[0])


def test_a_bucketed_table_needs_no_limit():
    source = custom(
        bias=lambda m: m.op("Gather", m.normal(7), m.op("Add", m.op("Clip", m.ahead, -3, 3), 3)), positions=0
    )
    inputs, real = unseen_inputs(source, batch=2, seq=700)
    assert_close(
        run(trtfuse.optimize(source, verify=False).model, inputs)["out"][real], run(source, inputs)["out"][real]
    )


@pytest.mark.parametrize(
    "visible",
    [
        lambda m: pairs(m, "Equal", "mask"),
        lambda m: m.op(
            "Or", m.keys(m.real), m.op("And", m.op("Not", m.queries(m.real)), m.op("LessOrEqual", m.ahead, 0))
        ),
    ],
)
def test_a_second_segment_is_not_padding(visible):
    source = custom(visible=visible)
    assert_right(source, trtfuse.optimize(source), *unseen_inputs(source), whole=True)
    with pytest.raises(trtfuse.Unsupported, match="no attention block hides padding"):
        trtfuse.optimize(source, varlen="packed")


def test_a_mask_that_numbers_documents_keeps_its_meaning():
    source = custom(visible=lambda m: m.op("And", m.keys(m.real), pairs(m, "Equal", "mask")))
    inputs, real = unseen_inputs(source)
    inputs["mask"] *= 1 + np.arange(150) // 20
    assert_right(source, trtfuse.optimize(source), inputs, real)


def test_a_hidden_id_is_still_a_token_beside_a_mask():
    source = custom(visible=lambda m: m.op("And", m.keys(m.real), m.op("Or", OTHERS["a hidden id"](m, 5), own(m))))
    assert_right(source, trtfuse.optimize(source, varlen="packed"), *unseen_inputs(source))


def test_a_mask_of_other_values_is_refused_only_where_it_would_matter():
    lenient, strict = custom(), custom(bias=lambda m: m.keys(m.op("Mul", m.op("Sub", 1.0, m.floats("mask")), -1e4)))
    inputs, real = unseen_inputs(lenient)
    inputs["mask"][0, 3] = 2
    assert_right(lenient, trtfuse.optimize(lenient), inputs, real)
    result = trtfuse.optimize(strict)
    assert "mask holds only 0 and 1" in result.report.assumes
    with pytest.raises(trtfuse.Error, match="'mask' holds 2"):
        trtfuse.load(result).run(inputs)


def test_a_float_input_in_the_bias_is_kept():
    source = custom(bias=lambda m: m.keys(m.op("Log", m.op("Clip", "weights", 1.0))))
    assert_right(source, trtfuse.optimize(source, varlen="packed"), *unseen_inputs(source))


def test_a_query_that_sees_no_key_is_as_in_the_source_where_a_result_reads_it():
    source = encoder(mask="where", band="window", head="unmasked mean")
    inputs, _ = feed(source, (2, 14), 15)
    assert_close(run(trtfuse.optimize(source).model, inputs)["pooled"], run(source, inputs)["pooled"])


@pytest.mark.parametrize("has_stripe", [False, True])
def test_a_window_is_guarded_unless_no_far_key_can_be_seen(has_stripe):
    def visible(m):
        stripe = m.op("Equal", m.op("Div", m.op("Abs", m.ahead), 5), 121)
        return m.op("And", m.keys(m.real), m.op("Or", m.near(8), stripe) if has_stripe else m.near(8))

    source = custom(visible=visible, positions=0)
    result, (inputs, real) = trtfuse.optimize(source, verify=False), unseen_inputs(source, batch=1, seq=620)
    assert attention_of(result) == ("FusedAttentionMasked", 8, 8)
    if has_stripe:
        with pytest.raises(Exception, match="sequence_is_longer"):
            run(result.model, inputs)
    else:
        np.testing.assert_allclose(run(result.model, inputs)["out"][real], run(source, inputs)["out"][real], atol=1e-4)
