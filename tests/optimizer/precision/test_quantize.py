"""`--quantize` on float sources."""

import json

import numpy as np
import onnx
import pytest

import trtfuse
from tests.support.compare import X, graph, run
from tests.support.encoders import draw, encoder, feed
from tests.support.quantized import loss, products, with_scaled
from tests.support.repositories import TEXTS, mean_embeddings, repository
from trtfuse.precision.eight_bits import projections_to_leave_out
from trtfuse.verification.loss import Limit, Loss, LossMeter

pytestmark = pytest.mark.usefixtures("fused_once")

SOURCE = encoder(layers=2)
INPUTS, REAL = feed(SOURCE)
STORED = {"int8": "int8", "fp8": "float8_e4m3fn"}
CHAIN = "(float[b, 64] x) => (float[b, 64] y) { h = MatMul(x, w)  r = Relu(h)  y = MatMul(r, v) }"


@pytest.fixture(scope="module")
def result():
    return trtfuse.optimize(SOURCE, "fp16", "packed", quantize="int8")


def projections(model):
    return [node for node in model.graph.node if node.op_type.startswith("FullyConnected")]


@pytest.mark.parametrize("seed", range(12))
def test_a_drawn_encoder_in_each_mode(seed, tmp_path):
    source, varlen, format = encoder(draw(seed)), ("off", "inside", "packed")[seed % 3], ("int8", "fp8")[seed % 2]
    precision, target = ("fp16", "fp32", "bf16")[seed // 4], ("plugin", "native")[seed // 2 % 2]
    np.savez(tmp_path / "s.npz", **feed(source, (20, 9, 14, 20, 3, 17), 20)[0])
    samples = tmp_path / "s.npz" if seed % 4 < 2 else None
    result = trtfuse.optimize(source, precision, varlen, target, quantize=format, samples=samples)
    found = products(result.model)
    assert result.report.quantization.share >= 0.5
    assert {(dtype, x_scale is not None, scales.ndim) for dtype, x_scale, scales in found} == {
        (STORED[format], True, 1)
    }
    (inputs, real), session = feed(source), trtfuse.load(result)
    ((name, want),), got = run(source, inputs).items(), session.run(inputs)
    assert 0 < loss(*(x[real] if want.ndim == 3 else x for x in (got[name], want))) < 0.15
    # A sequence gets the same codes whatever is beside it, and however long its padding is.
    alone = session.run({key: value[:1, :5] for key, value in inputs.items()})[name]
    assert loss(alone[0], got[name][0, :5] if want.ndim == 3 else got[name][0]) < 1e-4


@pytest.mark.parametrize("factor", [0.7, 2])
@pytest.mark.parametrize("place", [3, 5], ids=["weight_scale", "smoothing"])
def test_verification_catches_a_wrong_scale(result, place, factor):
    wrong = with_scaled(result.model, projections(result.model)[2].input[place], factor)
    with pytest.raises(trtfuse.CheckFailed, match="has a loss of"):
        trtfuse.verify(SOURCE, wrong)


def test_a_saved_result_verifies_and_can_be_optimized_again(result):
    assert trtfuse.verify(SOURCE, result.model).error == result.report.verification.error
    again = trtfuse.optimize(result.model, target="native", quantize="int8")
    assert len(products(again.model)) == 8
    assert trtfuse.verify(SOURCE, again).eight_bits
    with pytest.raises(trtfuse.Unsupported, match="quantized already"):
        trtfuse.optimize(result.model, quantize="fp8")


def test_over_the_limit_nothing_is_written(cli, source, tmp_path):
    flags = "optimize", source, "-o", "out.onnx", "--quantize", "fp8", "--tolerance"
    assert cli(*flags, "0.001").is_refusal("has a loss of", "limit 0.001", "--quantize int8", "--tolerance", status=1)
    assert not (tmp_path / "out.onnx").exists()
    out = cli(*flags, "0.5", "--report", "r.json").out
    assert "100% of the layers' projection weights are in fp8" in out
    assert "on generated inputs: loss" in out
    found = json.loads((tmp_path / "r.json").read_text())["verification"]
    assert found["error"] < found["eight_bits"]["worst_sequence"] < found["tolerance"] == 0.5
    assert f"the worst of all sequences loses {found['eight_bits']['worst_sequence']:.2g}" in out


def test_the_head_and_what_is_kept_in_fp32_are_not_quantized():
    source = encoder(head="first")
    last = trtfuse.explain(source).layers[1].after[-2].name
    result = trtfuse.optimize(source, "fp16", quantize="int8", keep_fp32=[last])
    assert ["Int8" in node.op_type for node in projections(result.model)] == [True, True, True, False, False]
    assert [one.node for one in result.report.quantization.left_out] == [last]


def test_the_worst_are_left_out_until_the_limit_is_met():
    errors = dict.fromkeys(range(20), 0.01) | {3: 0.3, 7: 0.2}

    def loss_with(quantized):
        return np.linalg.norm([errors[index] for index in quantized])

    shares = projections_to_leave_out(dict.fromkeys(errors, 100), loss_with, 0.1, lambda *_: None)
    assert shares == {3: pytest.approx(0.68, abs=0.01), 7: pytest.approx(0.30, abs=0.01)}
    assert len(projections_to_leave_out(dict.fromkeys(errors, 100), loss_with, 1e-3, lambda *_: None)) == 10
    assert projections_to_leave_out(dict.fromkeys(errors, 100), loss_with, 0.9, lambda *_: None) == {}
    loss = loss_with(errors)
    assert projections_to_leave_out(dict.fromkeys(errors, 100), loss_with, loss / 0.59, lambda *_: None) == {}
    assert list(projections_to_leave_out(dict.fromkeys(errors, 100), loss_with, loss / 0.61, lambda *_: None)) == [3]


def test_more_is_left_out_if_other_inputs_lose_more_than_calibration_did(tmp_path):
    rng = np.random.default_rng(0)
    source = graph(CHAIN, w=np.r_[np.zeros((1, 64)), rng.normal(size=(63, 64))], v=np.eye(64))
    calm, loud = rng.normal(size=(2, 32, 64)).astype("f")
    loud[:, 0] = 200  # a channel that the model ignores, and that leaves the others a few codes
    np.savez(tmp_path / "s.npz", x=np.concatenate([calm[:8], loud[:8]]))
    unchecked, checked = (
        trtfuse.optimize(source, quantize="int8", samples=tmp_path / "s.npz", verify=verify) for verify in (False, True)
    )
    assert (unchecked.report.quantization.share, checked.report.quantization.share) == (1, 0.5)
    assert loss(trtfuse.load(checked).run({"x": loud})["y"], run(source, {"x": loud})["y"]) < 0.02


def test_smoothing_saves_a_projection_from_an_outlier_channel(tmp_path):
    rng, gains = np.random.default_rng(0), np.r_[100, np.ones(63)].astype("f")
    source = graph(CHAIN, w=rng.normal(size=(64, 64)) / gains[:, None], v=(64, 64))
    inputs = {"x": rng.normal(size=(64, 64)).astype("f") * gains}
    np.savez(tmp_path / "s.npz", **inputs)
    plain, smoothed = (
        trtfuse.load(trtfuse.optimize(source, quantize="int8", samples=samples, tolerance=0.9)).run(inputs)["y"]
        for samples in (None, tmp_path / "s.npz")
    )
    want = run(source, inputs)["y"]
    assert loss(smoothed, want) < 0.03 < 0.1 < loss(plain, want)


def test_a_row_of_zeros_stays_finite():
    result = trtfuse.optimize(graph(CHAIN, w=(64, 64), v=(64, 64)), "fp16", quantize="int8")
    assert not trtfuse.load(result).run({"x": np.zeros((2, 64), "f")})["y"].any()


def test_static_scales_do_not_see_padding(tmp_path):
    found = []
    for pad_id, seq in ((0, 3), (39, 40)):
        ids, mask = np.full((2, seq), pad_id), np.broadcast_to(np.arange(seq) < 2, (2, seq))
        ids[:, :2] = [[5, 6], [7, 8]]
        np.savez(tmp_path / "s.npz", ids=ids, mask=mask.astype(np.int64))
        result = trtfuse.optimize(SOURCE, quantize="fp8", samples=tmp_path / "s.npz", tolerance=0.9, verify=False)
        assert result.report.quantization.scaling == "static"
        found.append([x_scale for _, x_scale, _ in products(result.model)])
    np.testing.assert_allclose(*found, rtol=1e-5)


def test_a_model_with_a_tokenizer_is_calibrated_and_measured_on_text(tmp_path):
    result = trtfuse.optimize(repository(tmp_path), varlen="packed", pooling="mean", quantize="fp8")
    assert result.report.quantization.calibrated_on == "built-in sentences"
    assert result.report.verification.eight_bits.measured_on == "built-in sentences"
    assert loss(trtfuse.load(result).embed(TEXTS), mean_embeddings(TEXTS)) < 0.1


def test_with_real_data_every_shape_is_measured_on_its_tokens(tmp_path, monkeypatch):
    ids, seen = np.array([[1, 10, 11, 12, 2], [1, 13, 2, 0, 0]]), []
    np.savez(tmp_path / "s.npz", ids=ids, mask=np.sign(ids))
    result = trtfuse.optimize(SOURCE, quantize="int8", samples=tmp_path / "s.npz")
    add = LossMeter.add
    monkeypatch.setattr(LossMeter, "add", lambda meter, trial, *rest: (seen.append(trial), add(meter, trial, *rest)))
    found = trtfuse.verify(SOURCE, result, samples=tmp_path / "s.npz")
    assert list(found.eight_bits.losses) == ["the samples", "real tokens in generated shapes"]
    rows = [row[real].tolist() for trial in seen for row, real in zip(trial.feed["ids"], trial.real) if real.sum() > 1]
    assert max(map(len, rows)) > 19
    assert all((row[0], row[-1]) == (1, 2) and set(row[1:-1]) <= {10, 11, 12, 13} for row in rows)


def test_every_sequence_of_real_tokens_is_held_to_the_reported_cosine(tmp_path, monkeypatch):
    """One sequence of a generated shape is made to lose 0.4, which leaves the mean far below its limit."""
    np.savez(tmp_path / "s.npz", **INPUTS)
    result = trtfuse.optimize(SOURCE, quantize="int8", samples=tmp_path / "s.npz")
    found, add = result.report.verification, LossMeter.add
    assert found.cosine > found.min_cosine == pytest.approx(0.91**0.5)

    def spoiled(meter, trial, actual, *rest):
        states = actual["states"].copy()
        if len(states) == 17:
            states[0] += 0.4 * states[0, :, ::-1]
        add(meter, trial, {"states": states}, *rest)

    monkeypatch.setattr(LossMeter, "add", spoiled)
    with pytest.raises(trtfuse.CheckFailed, match=r"one sequence has a loss of 0.4.* \(limit 0.3\) on real tokens"):
        trtfuse.optimize(SOURCE, quantize="int8", samples=tmp_path / "s.npz")


def test_a_few_turned_tokens_count_by_their_cosine():
    turned = Loss(mean=0.05, worst=0.29, mean_cosine=0.999, lowest_cosine=0.92, output="states")
    assert "cosine of 0.9200" in turned.fault(Limit.of(0.1))
    assert turned._replace(lowest_cosine=0.96).fault(Limit.of(0.1)) is None


def test_a_model_with_no_projection(cli, tmp_path):
    onnx.save(graph(X + " => (float[b, s, 8] y) { y = Relu(x) }"), tmp_path / "m.onnx")
    assert cli("optimize", "m.onnx", "-o", "out", "--quantize", "int8").is_refusal("nothing to quantize")


def test_the_kernels_runtime_takes_it(result):
    assert loss(trtfuse.load(result, "kernels").run(INPUTS)["states"][REAL], run(SOURCE, INPUTS)["states"][REAL]) < 0.03
