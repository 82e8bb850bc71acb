"""Where a fill may hide every real token, a softmax weighs the padding too."""

import numpy as np
import pytest

import trtfuse
from tests.support.compare import assert_close, graph, run
from tests.support.custom_encoders import assert_right, custom, unseen_inputs


def band(shown):
    return lambda m: m.op("And", m.keys(m.real), shown(m))


def pooled(counts, fill=-1e4, first=0):
    def head(m, x):
        scores = m.op("Where", counts(m), m.logits(x), fill)
        scores, x = (m.op("Slice", y, [first], [2**62], [1]) for y in (scores, x))
        return m.op("ReduceSum", m.op("Mul", x, m.op("Unsqueeze", m.op("Softmax", scores), [2])), [1])

    return head


def after_the_first(m):
    return m.op("And", m.real, m.op("Greater", m.columns, 0))


def earlier_or_first(m):
    return m.op("Or", m.op("Less", m.ahead, 0), m.op("Equal", m.columns, 0))


def in_one_block(m):
    return m.op("Equal", *(m.op("Div", columns, 4) for columns in (m.columns, m.op("Unsqueeze", m.columns, [1]))))


# The parts of each model, and whether it can be packed.
MODELS = {
    "earlier tokens only": ({"visible": band(lambda m: m.op("Less", m.ahead, 0))}, False),
    "high ids only": ({"visible": band(lambda m: m.keys(m.op("Greater", "ids", 3)))}, False),
    "earlier tokens and the first": ({"visible": band(earlier_or_first)}, True),
    "its own block": ({"visible": band(in_one_block)}, True),
    "its own segment": ({"visible": band(lambda m: m.op("Equal", m.keys("segments"), m.queries("segments")))}, True),
    "a pooler that slices the first off": ({"head": pooled(lambda m: m.real, first=1)}, False),
    "a pooler that hides the first": ({"head": pooled(after_the_first)}, False),
    "a pooler that hides an id": ({"head": pooled(lambda m: m.op("And", m.real, m.op("Greater", "ids", 3)))}, False),
    "a pooler that hides the first by -inf": ({"head": pooled(after_the_first, -np.inf)}, True),
    "a maximum that hides the first": (
        {"head": lambda m, x: m.op("ReduceMax", m.op("Where", after_the_first(m), m.logits(x), -1e4), [1])},
        True,
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_padding_is_removed_only_if_some_token_is_always_seen(name):
    parts, packs = MODELS[name]
    source = custom(**parts)
    result = trtfuse.optimize(source, varlen="auto", verify=False)
    assert (result.report.varlen == "packed") == packs
    assert packs or "padded positions reach a result" in result.report.varlen_obstacle
    inputs, real = unseen_inputs(source, seq=12)
    if "-inf" not in name:  # there the source gives NaN
        inputs["mask"][1, 1:] = real[1, 1:] = 0
    assert_right(source, result, inputs, real)


@pytest.mark.parametrize("varlen", ["inside", "packed"])
def test_a_row_of_nothing_but_a_hidden_id_is_refused(varlen):
    source = custom(visible=band(lambda m: m.keys(m.op("Not", m.op("Equal", "ids", 7)))))
    result = trtfuse.optimize(source, varlen=varlen)
    assert "no row of ids holds only 7" in result.report.assumes
    inputs, real = unseen_inputs(source, seq=12)
    inputs["ids"][1, 1:] = 7
    assert_right(source, result, inputs, real)
    inputs["ids"][1] = 7
    with pytest.raises(trtfuse.Error, match="sequence 1 of input 'ids' holds only the id 7"):
        trtfuse.load(result).run(inputs)


def test_a_padded_query_that_is_pooled_and_reaches_other_rows_keeps_its_value():
    def head(m, x):
        return m.op("Softmax<axis = 0>", m.op("Gather<axis = 1>", x, 0))

    source = custom(visible=band(lambda m: m.op("LessOrEqual", m.ahead, 0)), head=head)
    assert_right(source, trtfuse.optimize(source, verify=False), *unseen_inputs(source, seq=12, padding="left"))


def test_a_pooler_may_hide_padding_by_its_id():
    source = custom(head=pooled(lambda m: m.is_set("ids")))
    result = trtfuse.optimize(source, varlen="packed")
    assert {"ids holds 0 at padding", "no row of ids holds only 0"} <= set(result.report.assumes)
    assert_right(source, result, *unseen_inputs(source, seq=12))


@pytest.mark.parametrize("fill", [-np.inf, -1e30])
def test_the_native_target_gives_a_query_that_sees_no_key_what_the_source_does(fill):
    source = graph(
        """(float[b, s, 8] x, bool[b, s] mask) => (float[b, s, 8] y) {
            t = Transpose<perm = [0, 2, 1]>(x)  scores = MatMul(x, t)  n = Shape<start = 1>(scores)
            fills = Expand(fill, n)  later = Trilu(fills)  keys = Unsqueeze(mask, one)
            bias = Where(keys, later, never)  biased = Add(scores, bias)  p = Softmax(biased)
            blind = IsNaN(p)  weights = Where(blind, zero, p)  y = MatMul(weights, x) }""",
        fill=fill,
        never=-np.inf,
        zero=0.0,
        one=[1],
    )
    inputs = {"x": np.random.default_rng(0).normal(size=(2, 5, 8)).astype("f"), "mask": np.arange(5) < [[5], [3]]}
    result = trtfuse.optimize(source, target="native", verify=False)
    assert result.report.counts["FusedAttention"] == 1
    assert_close(run(result.model, inputs)["y"], run(source, inputs)["y"])
