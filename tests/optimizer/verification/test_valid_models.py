"""A valid model verifies, and what lets it do so excuses no fault."""

import numpy as np
import onnx_graphsurgeon as gs
import pytest
from onnx import TensorProto, helper, numpy_helper

import trtfuse
from tests.support.compare import graph
from tests.support.custom_encoders import WIDTH, assert_right, custom, unseen_inputs

pytestmark = pytest.mark.usefixtures("fused_once")


def column(m, x, at=0):
    return m.op("Gather<axis = 1>", x, at)


def score(m, x, at=0):
    """[batch, 1]"""
    return m.dense(column(m, x, at), WIDTH, 1)


def causal(m):
    return m.op("And", m.keys(m.real), m.op("LessOrEqual", m.ahead, 0))


def squeezed(head, shape):
    """Shape inference says nothing of a Squeeze with no axes."""
    model = custom(head=lambda m, x: m.op("Squeeze", head(m, x)))
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("out", TensorProto.FLOAT, shape))
    return model


MODELS = {
    "softmax across the batch": lambda: custom(head=lambda m, x: m.op("Softmax<axis = 0>", score(m, x))),
    "the same at column 2": lambda: custom(head=lambda m, x: m.op("Softmax<axis = 0>", score(m, x, 2))),
    "squeezed scores": lambda: squeezed(score, ["batch"]),
    "squeezed logits": lambda: squeezed(lambda m, x: m.dense(x, WIDTH, 1), ["batch", "seq"]),
    "scores in a row": lambda: custom(visible=causal, head=lambda m, x: m.op("Transpose", score(m, x))),
    "a causal model's column 2": lambda: custom(visible=causal, head=lambda m, x: column(m, x, 2)),
}


@pytest.mark.parametrize("varlen", ["off", "inside", "packed"])
@pytest.mark.parametrize("name", MODELS)
def test_it_verifies_and_is_right(name, varlen):
    source = MODELS[name]()
    assert_right(source, trtfuse.optimize(source, varlen=varlen), *unseen_inputs(source, seq=60))


def test_trials_keep_their_layouts_around_the_pooled_column():
    source = MODELS["softmax across the batch"]()
    with_padding, without = (trtfuse.optimize(source, varlen=mode).report.verification for mode in ("off", "inside"))
    assert without.trials == with_padding.trials


def test_an_added_fill_packs_only_where_it_hides_the_logits_and_must_stay():
    def model(scale):
        def head(m, x):
            return m.op("Add", m.op("Mul", m.logits(x), scale), m.op("Mul", m.op("Sub", 1.0, m.floats("mask")), -1e4))

        return custom(head=head)

    with pytest.raises(trtfuse.Unsupported, match="own values show"):
        trtfuse.optimize(model(10.0), varlen="packed")
    assert trtfuse.optimize(model(10.0), varlen="auto").report.varlen == "off"
    result = trtfuse.optimize(source := model(0.1), varlen="packed").model
    result.metadata_props[0].value = result.metadata_props[0].value.replace('"-10000.0"', '"-9000.0"')
    with pytest.raises(trtfuse.CheckFailed, match="output 'out'"):
        trtfuse.verify(source, result)


def test_padding_by_id_in_a_model_that_uses_the_padded_length():
    source = custom(
        visible=lambda m: m.keys(m.op("Not", m.op("Equal", "ids", 0))),
        head=lambda m, x: m.op("Div", x, m.floats(m.length)),
    )
    assert_right(source, trtfuse.optimize(source, varlen="inside"), *unseen_inputs(source))


def test_an_id_that_attention_hides_costs_no_trial():
    source = custom(visible=lambda m: m.keys(m.op("And", m.real, m.op("Not", m.op("Equal", "ids", 1)))))
    with_padding, without = (trtfuse.optimize(source, varlen=mode).report.verification for mode in ("off", "inside"))
    assert without.trials == with_padding.trials


def test_a_real_token_that_sees_no_key_is_compared():
    """Only a row of one token has such a query. The source gives it the mean of all columns."""

    def give_it_zeros(graph):
        (node,) = [node for node in graph.nodes if node.op == "FusedAttentionBias"]
        (hidden,) = graph.layer(op="Less", inputs=[node.inputs[3], np.array(-1e4, "f")], outputs=["hidden"])
        (many,) = graph.layer(op="Size", inputs=[graph.inputs[0]], outputs=["many"])
        (is_many,) = graph.layer(op="Greater", inputs=[many, np.array(1)], outputs=["is_many"])
        (both,) = graph.layer(op="And", inputs=[hidden, is_many], outputs=["both"])
        node.inputs[3] = graph.layer(op="Where", inputs=[both, np.array(-np.inf, "f"), node.inputs[3]], outputs=["b"])[
            0
        ]

    source = custom(visible=lambda m: m.op("And", m.keys(m.real), m.op("Not", m.op("Equal", m.ahead, 0))))
    trtfuse.optimize(source)
    with pytest.raises(trtfuse.CheckFailed, match="output 'out'"):
        trtfuse.optimize(source, after=[give_it_zeros])


def best_position(m, x, top_k=False):
    """Without positions, equal tokens have equal scores."""
    scores = m.op("Where", m.real, m.logits(x), -1e4)
    if not top_k:
        return m.op("Add", m.floats(m.op("ArgMax<axis = 1>", scores)), 0.5)
    m.lines.append(f"best, at = TopK({scores}, {m.op('Min', m.op('Shape<start = 1>', 'ids'), [3])})")
    return m.op("CumSum", m.floats("at"), 0)


def changing_the_scores(change):
    def edit(graph):
        (node,) = [node for node in graph.nodes if node.op in ("ArgMax", "TopK")]
        (ones,) = graph.layer(op="Cast", inputs=[graph.inputs[1]], outputs=["ones"], attrs={"to": 1})
        (counted,) = graph.layer(op="CumSum", inputs=[ones, np.array(1)], outputs=["counted"])
        step = gs.Constant("step", np.array(change, "f"))
        (slope,) = graph.layer(op="Mul", inputs=[counted, step], outputs=["slope"])
        node.inputs[0] = graph.layer(op="Add", inputs=[node.inputs[0], slope], outputs=["changed"])[0]

    return [edit]


@pytest.mark.parametrize("top_k", [False, True])
def test_a_tie_may_be_broken_either_way_and_nothing_else(top_k):
    source = custom(head=lambda m, x: best_position(m, x, top_k), positions=0)
    assert trtfuse.optimize(source, seq=(1, 16, 64), after=changing_the_scores(5e-7)).report.verification.error < 1e-4
    with pytest.raises(trtfuse.CheckFailed, match="output 'out' is off"):
        trtfuse.optimize(source, seq=(1, 16, 64), after=changing_the_scores(0.05))


@pytest.mark.parametrize("code", [TensorProto.FLOAT, TensorProto.FLOAT16])
def test_a_row_with_a_tie_is_still_compared(code):
    def all_tied(last, offset):
        body = f"""h = Cast<to = {code}>(x)  p = MatMul(h, w)  q = Concat<axis = 1>(p, p)
            i = ArgMax<axis = 1, select_last_index = {last}>(q)  f = Cast<to = 1>(i)  y = Add(f, offset)"""
        w = numpy_helper.from_array(np.ones((8, 1), helper.tensor_dtype_to_np_dtype(code)), "w")
        model = graph(f"(float[b, 8] x) => (float[b, 1] y) {{{body}}}", offset=offset)
        model.graph.initializer.append(w)
        return model

    assert trtfuse.verify(all_tied(0, 1.0), trtfuse.optimize(all_tied(1, 1.0))).error == 0
    with pytest.raises(trtfuse.CheckFailed):
        trtfuse.verify(all_tied(0, 1.0), trtfuse.optimize(all_tied(1, 1.5)))


def test_a_tie_in_the_mask_is_exact():
    def take_the_last(graph):
        (node,) = [node for node in graph.nodes if node.op == "ArgMax"]
        node.attrs["select_last_index"] = 1

    source = custom(head=lambda m, x: m.at(x, m.op("ArgMax<axis = 1, keepdims = 0>", m.floats("mask"))))
    with pytest.raises(trtfuse.CheckFailed):
        trtfuse.optimize(source, after=[take_the_last])


def test_padding_that_sees_no_key_excuses_only_a_pooler_that_reads_it():
    def spoil_short_rows(graph):
        """Only rows with more padding than the window is wide are changed."""
        (total,) = graph.outputs
        (end,) = graph.layer(op="Slice", inputs=[graph.inputs[1], *np.array([[-3], [999], [1]])], outputs=["end"])
        (count,) = graph.layer(op="ReduceMax", inputs=[end, np.array([1])], outputs=["count"])
        (factor,) = graph.layer(op="Cast", inputs=[count], outputs=["factor"], attrs={"to": 1})
        graph.outputs = graph.layer(op="Mul", inputs=[total, factor], outputs=["spoiled"])

    source = custom(
        visible=lambda m: m.op("And", m.keys(m.real), m.near(2)),
        head=lambda m, x: m.op("ReduceSum<keepdims = 0>", m.weighted(x), [1]),
    )
    with pytest.raises(trtfuse.CheckFailed, match="output 'out'"):
        trtfuse.optimize(source, after=[spoil_short_rows])
