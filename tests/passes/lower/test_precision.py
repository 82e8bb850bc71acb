"""Half precision, and the verification that guards it."""

import numpy as np
import onnx
import onnx.inliner
import pytest
from onnx.reference import ReferenceEvaluator

import trtfuse
from tests.support.compare import assert_close, graph, ops, run
from tests.support.encoders import encoder, feed
from trtfuse.onnx_model.cpu_runner import GraphRunner
from trtfuse.onnx_model.read import read_model
from trtfuse.precision import ranges

pytestmark = pytest.mark.usefixtures("fused_once")


def rounded(model, inputs):
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(onnx.inliner.inline_local_functions(model)).run(None, inputs)[0]


@pytest.mark.parametrize("target", ["plugin", "native"])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 1e-2), ("bf16", 1e-1)])
def test_an_encoder_has_one_cast_at_its_end(precision, tolerance, target):
    source = encoder(layers=2)
    result, (inputs, real) = trtfuse.optimize(source, precision, target=target), feed(source)
    assert result.report.casts == 1
    assert result.model.graph.node[-1].op_type == "Cast"
    assert ops(result.model)["Attention"] == 2 * (target == "native")
    assert_close(rounded(result.model, inputs)[real], run(source, inputs)["states"][real], tolerance)
    assert result.report.verification.error > 1e-5  # so it really was rounded


@pytest.mark.parametrize(("precision", "head_size", "tolerance"), [("fp16", 16, 1e-2), ("bf16", 7, 1e-1)])
def test_native_causal_attention_hides_padding_without_a_mask(precision, head_size, tolerance):
    source = encoder(band="causal", head_size=head_size)
    model = trtfuse.optimize(source, precision, target="native", verify=False).model
    (attention,) = (node for node in model.graph.node if node.op_type == "Attention")
    assert (len(attention.input), onnx.helper.get_node_attr_value(attention, "is_causal")) == (3, 1)
    for padding in ("right", "left", "holes"):
        inputs, real = feed(source, padding=padding)
        states = GraphRunner(read_model(model)).run(inputs)["states"]
        assert np.isfinite(states).all()
        assert_close(states[real], run(source, inputs)["states"][real], tolerance)


@pytest.mark.parametrize("target", ["plugin", "native"])
@pytest.mark.parametrize(
    "changes", [{}, {"mask": "lowest"}, {"mask": "lowest", "mutation": "probabilities out"}, {"mutation": "weak mask"}]
)
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_row_of_nothing_but_padding_stays_finite(changes, target, precision):
    source = encoder(**changes)
    runner = GraphRunner(read_model(trtfuse.optimize(source, precision, target=target).model))
    results = runner.run(feed(source, (0, 4))[0])
    assert all(np.isfinite(value).all() for value in results.values())


@pytest.mark.parametrize("target", ["plugin", "native"])
@pytest.mark.parametrize("prenorm", [False, True])
def test_only_what_would_overflow_stays_in_fp32(prenorm, target):
    source = encoder(layers=2, gain=1e5, prenorm=prenorm, norm="rms")
    result, (inputs, real) = trtfuse.optimize(source, "fp16", target=target), feed(source)
    names = {name for node in source.graph.node for name in node.output}
    assert len(result.report.kept_fp32) == 2 + 2 * prenorm  # each FFN's output, and the stream after the first
    assert all(kept.tensor in names and kept.peak > ranges.LIMIT for kept in result.report.kept_fp32)
    weights = [tensor.data_type for tensor in result.model.graph.initializer if len(tensor.dims) == 2]
    assert weights.count(onnx.TensorProto.FLOAT) == 2
    assert_close(rounded(result.model, inputs)[real], run(source, inputs)["states"][real], 1e-2)
    assert not trtfuse.optimize(source, "bf16").report.kept_fp32


def with_a_loud_id(loud):
    table = np.random.default_rng(0).normal(size=(30000, 16))
    table[loud] *= 1e4
    body = "rows = Gather(table, ids)  p = MatMul(rows, w)  y = LayerNormalization(p, g)"
    return graph(f"(int64[b, s] ids) => (float[b, s, 16] y) {{{body}}}", table=table, w=(16, 16), g=(16,))


@pytest.mark.parametrize("loud", [1, 102, 29999])
def test_generated_inputs_hold_the_special_tokens(loud):
    assert "p" in [kept.tensor for kept in trtfuse.optimize(with_a_loud_id(loud), "fp16").report.kept_fp32]


def test_samples_show_an_overflow_that_generated_inputs_miss(tmp_path):
    source = with_a_loud_id(20011)
    (tmp_path / "samples.jsonl").write_text("[5, 20011, 7]\n")
    plain = trtfuse.optimize(source, "fp16")
    assert not plain.report.kept_fp32
    with pytest.raises(trtfuse.CheckFailed, match=r"not finite.*sample batch 1"):
        trtfuse.verify(source, plain.model, samples=tmp_path / "samples.jsonl")
    assert trtfuse.optimize(source, "fp16", samples=tmp_path / "samples.jsonl").report.kept_fp32


def test_keep_fp32_overrides():
    result = trtfuse.optimize(encoder(), "fp16", keep_fp32=["FullyConnectedG*"])
    (node,) = [node for node in result.model.graph.node if node.op_type == "FullyConnectedGelu"]
    assert (
        next(t.data_type for t in result.model.graph.initializer if t.name == node.input[1]) == onnx.TensorProto.FLOAT
    )
    assert (len(result.report.kept_fp32), result.report.casts) == (1, 3)
    with pytest.raises(trtfuse.Error, match="matches no node"):
        trtfuse.optimize(encoder(), "fp16", keep_fp32="nothing*")


def test_a_half_export_keeps_the_types_of_its_inputs_and_outputs():
    source = graph("(float16[b, s, 8] x) => (float16[b, s, 8] y) {h = Cast<to = 10>(w)  y = MatMul(x, h)}", w=(8, 8))
    assert list(ops(trtfuse.optimize(source).model)) == ["FullyConnected"]
    assert run(trtfuse.optimize(source, "fp32").model, {"x": np.ones((1, 2, 8), "e")})["y"].dtype == np.float16
