"""What verification catches, and what it says."""

import numpy as np
import onnx_graphsurgeon as gs
import pytest

import trtfuse
from tests.support.compare import graph
from tests.support.custom_encoders import custom
from tests.support.encoders import encoder
from tests.support.faults import FAULTS, Planter
from trtfuse.verification.tolerance import distance

pytestmark = pytest.mark.usefixtures("fused_once")


def double_the_last_bias(graph):
    node = [node for node in graph.nodes if node.op == "FullyConnected"][-1]
    node.inputs[2] = gs.Constant("doubled", node.inputs[2].values * 2)


@pytest.mark.parametrize("varlen", ["off", "packed"])
def test_a_failure_names_the_first_tensor_that_diverges(varlen):
    source = encoder(layers=2)
    first = [node.output[0] for node in source.graph.node if node.op_type == "Add"][-2]
    with pytest.raises(trtfuse.CheckFailed, match=rf"limits: error 0.0001.*diverge is '{first}'"):
        trtfuse.optimize(source, varlen=varlen, after=[double_the_last_bias])


def test_a_tolerance_of_ones_own(cli, source, tmp_path):
    result = trtfuse.optimize(source, after=[double_the_last_bias], tolerance=0.3)
    assert 1e-3 < result.report.verification.error < result.report.verification.tolerance == 0.3
    result.save(tmp_path / "f.onnx")
    assert cli("verify", source, "f.onnx").status == 1
    assert cli("verify", source, "f.onnx", "--tolerance", "0.3").status == 0


def test_nodes_are_kept_in_fp32_until_half_precision_passes():
    body = """[a] a = MatMul(x, w)  [up] b = Add(a, large)  [down] c = Sub(b, large)
        [d] d = MatMul(c, w)  [e] e = MatMul(d, v)  [f] f = MatMul(e, w)  [g] y = MatMul(f, v)"""
    source = graph(f"(float[b, 16] x) => (float[b, 16] y) {{{body}}}", w=(16, 16), v=(16, 16), large=3000.0)
    report = trtfuse.optimize(source, "bf16").report
    assert report.notes == ["bf16 failed verification without --keep-fp32 a"]
    assert report.verification.error < 0.1
    report = trtfuse.optimize(source, "bf16", keep_fp32=["y"]).report
    assert [kept.tensor for kept in report.kept_fp32] == ["y", "b"]


def test_a_fault_is_not_put_down_to_half_precision():
    with pytest.raises(trtfuse.CheckFailed, match="keeping nodes in fp32 does not help"):
        trtfuse.optimize(encoder(), "fp16", after=[double_the_last_bias])


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_planted_faults_are_caught(precision):
    planter = Planter(precision)
    outcomes = {kind: [planter.plant(kind, seed) for seed in range(4)] for kind in FAULTS}
    serious = [(kind, is_caught) for kind, some in outcomes.items() for error, is_caught in some if error > 1]
    assert len(serious) >= 12
    assert [kind for kind, is_caught in serious if not is_caught] == []


def test_an_input_that_the_result_no_longer_reads_fails_whatever_the_trials_show():
    def drop_the_test(graph):
        (where,) = [node for node in graph.nodes if node.op == "Where"]
        where.op, where.inputs = "Identity", where.inputs[2:]

    source = custom(head=lambda m, x: m.op("Where", m.op("Greater", m.op("Mul", "task", "task"), 10**6), 0.0, x))
    with pytest.raises(trtfuse.CheckFailed, match="reads input 'task', and the result does not"):
        trtfuse.optimize(source, after=[drop_the_test])


def test_a_result_is_not_believed_about_what_is_padding():
    """It claims that flags marks padding, and has zeros at those tokens."""
    result = trtfuse.optimize(custom(head=lambda m, x: m.op("Mul", x, m.floats(m.op("Unsqueeze", "flags", [2]))))).model
    (entry,) = result.metadata_props
    entry.value = entry.value.replace('"input": "mask"', '"input": "flags"')
    source = custom(head=lambda m, x: m.op("Add", x, m.op("Mul", m.floats(m.op("Unsqueeze", "flags", [2])), 0.0)))
    with pytest.raises(trtfuse.CheckFailed, match="zeros where the source has values"):
        trtfuse.verify(source, result)


def test_a_fill_that_the_result_loses_is_a_failure():
    source = custom(head=lambda m, x: m.op("Where", m.real, m.logits(x), -100.0))
    result = trtfuse.optimize(source, varlen="packed").model
    result.metadata_props[0].value = result.metadata_props[0].value.replace('"-100.0"', '"0"')
    with pytest.raises(trtfuse.CheckFailed, match="output 'out'"):
        trtfuse.verify(source, result)


@pytest.mark.parametrize("fill", [-100, -1e4, -1e9])
def test_a_fill_does_not_set_the_range(fill):
    want = np.array([1.0, -2, fill, fill])
    assert distance(want, want + np.array([0.1, 0, 0, 0])).error == pytest.approx(0.05)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("last", ["Identity(i)", "Add(i, large)"])
def test_wrong_integers_are_no_error_of_zero(precision, last):
    def with_weights(w):
        body = f"p = MatMul(x, w)  i = ArgMax<axis = 2, keepdims = 0>(p)  y = {last}"
        return graph(f"(float[b, s, 8] x) => (int64[b, s] y) {{{body}}}", w=w, large=10**6)

    w = np.random.default_rng(0).normal(size=(8, 5))
    assert trtfuse.optimize(with_weights(w), precision).report.verification.error < 0.02
    with pytest.raises(trtfuse.CheckFailed):
        trtfuse.verify(with_weights(w), trtfuse.optimize(with_weights(w * [1, 1, 1, 1, 0.7]), precision))


def test_the_trials_stay_inside_the_profile_and_reach_its_ends():
    trials = trtfuse.optimize(encoder(), varlen="packed", seq=(8, 16, 32)).report.verification.trials
    sizes = [tuple(map(int, trial.split()[0].split("x"))) for trial in trials]
    assert {seq for _, seq in sizes} <= set(range(8, 33))
    assert (2, 32) in sizes


def test_a_source_that_needs_particular_ids_is_not_blamed():
    body = (
        "e = Equal(ids, end)  at = NonZero(e)  pair = Reshape(at, two)  r = Gather(table, ids)  y = GatherND(r, pair)"
    )
    source = graph(f"(int64[1, s] ids) => (float[8] y) {{{body}}}", table=(30, 8), end=2, two=[2])
    with pytest.raises(trtfuse.Unsupported) as raised:
        trtfuse.optimize(source)
    assert "at fault" not in str(raised.value)


def test_verification_catches_a_pass_that_is_wrong_only_under_left_padding():
    def count_the_mask(graph):
        (node,) = [node for node in graph.nodes if node.op == "FusedAttentionMasked"]
        (length,) = graph.layer(op="ReduceSum", inputs=[node.inputs[3], np.array([1])], outputs=["length"])
        (ones,) = graph.layer(
            op="Max", inputs=[node.inputs[3], gs.Constant("one", np.array(1, np.int32))], outputs=["ones"]
        )
        (column,) = graph.layer(op="CumSum", inputs=[ones, np.array(1)], outputs=["column"])
        (real,) = graph.layer(op="LessOrEqual", inputs=[column, length], outputs=["real"])
        node.inputs[3] = graph.layer(op="Cast", inputs=[real], outputs=["counted"], attrs={"to": 6})[0]

    with pytest.raises(trtfuse.CheckFailed, match="left padding"):
        trtfuse.optimize(encoder(), after=[count_the_mask])


def test_a_row_of_zeros_fails_even_beside_an_outlier():
    want = np.ones((4, 32))
    want[0, 0] = 1e3
    got = want * np.array([1, 1, 0, 1])[:, None]
    assert distance(want, got).error < 2e-2
    assert "zeros" in distance(want, got).fault(2e-2)
    assert distance(want, want * 1.001).fault(2e-2) is None


@pytest.mark.parametrize(
    ("body", "tolerance"),
    [("h = Cast<to = 10>(x) f = Cast<to = 1>(h) y = MatMul(f, w)", 2e-2), ("y = MatMul(x, w)", 1e-4)],
)
def test_a_source_that_rounds_to_half_somewhere_is_held_to_that(body, tolerance):
    model = graph(f"(float[b, 32] x) => (float[b, 32] y) {{ {body} }}", w=(32, 32))
    assert trtfuse.optimize(model).report.verification.tolerance == tolerance


def test_a_fault_does_not_pass_because_every_row_has_extreme_scores():
    def double_the_scale(graph):
        (node,) = [node for node in graph.nodes if node.op.startswith("FusedAttention")]
        node.attrs["scale"] *= 2

    source = custom(bias=lambda m: m.op("Where", m.op("Greater", m.length, 1), 6000.0, 0.0))
    with pytest.raises(trtfuse.CheckFailed, match="output 'out' is off"):
        trtfuse.optimize(source, after=[double_the_scale])
