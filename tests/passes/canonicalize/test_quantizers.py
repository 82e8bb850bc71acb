"""Sources that have symmetric Q/DQ already."""

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import pytest
from onnx import numpy_helper

import trtfuse
from tests.support.compare import graph, ops, run
from tests.support.encoders import encoder, feed
from tests.support.quantized import SYMMETRIC, loss, products, statically

FORMS = {
    "products only": ({}, {}),
    "a scale a channel, gated": ({"activation": "gated"}, {"per_channel": True}),
    "Gemm with int32 biases": ({"dense": "gemm"}, {"per_channel": True}),
    "weights quantized in the graph": ({}, {"options": SYMMETRIC | {"AddQDQPairToWeight": True}}),
    "a pair for each reader": ({"prenorm": True}, {"options": SYMMETRIC | {"DedicatedQDQPair": True}}),
    "outputs and tables too": ({}, {"ops": ["MatMul", "Gather"], "options": {"ActivationSymmetric": True}}),
}
# As ModelOpt writes a linear layer in half precision: the weight is quantized in the graph, and then transposed.
LINEAR = """(float16[b, 32] x) => (float16[b, 48] y) {
    xq = QuantizeLinear(x, step, zero)  xd = DequantizeLinear(xq, step, zero)
    wq = QuantizeLinear<axis = AXIS>(w, steps, zeros)  wd = DequantizeLinear<axis = AXIS>(wq, steps, zeros)
    wt = Transpose<perm = [1, 0]>(wd)
    y = MatMul(xd, wt)
}"""


def linear(axis):
    model, count = graph(LINEAR.replace("AXIS", str(axis)), zero=np.int8(0)), (48, 32)[axis]
    halves = {
        "step": 1 / 32,
        "w": np.random.default_rng(0).normal(size=(48, 32)),
        "steps": np.linspace(0.03, 0.05, count),
    }
    stored = {name: np.asarray(value, np.float16) for name, value in halves.items()} | {
        "zeros": np.zeros(count, np.int8)
    }
    model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in stored.items())
    return model


@pytest.mark.parametrize("form", FORMS)
def test_it_fuses_and_packs_with_its_own_scales(form, tmp_path):
    (spec, arguments), target = FORMS[form], ("plugin", "native")[len(form) % 2]
    source = onnx.load(statically(encoder(**spec), tmp_path / "q.onnx", **arguments))
    result = trtfuse.optimize(source, "fp16", "packed", target)
    assert result.report.counts == trtfuse.explain(encoder(**spec)).report.counts
    assert (result.report.missed, result.report.padded_again, result.report.quantization.share) == ([], [], 1)
    stored = [numpy_helper.to_array(t).ravel() for t in source.graph.initializer if t.name.endswith("_scale")]
    scales, found = set(np.concatenate(stored).astype(np.float16)), products(result.model)
    assert len(found) == 4  # so no Cast comes between
    assert all({x_scale[()], *own} <= scales for _, x_scale, own in found)
    inputs, real = feed(source)
    assert loss(trtfuse.load(result).run(inputs)["states"][real], run(source, inputs)["states"][real]) < 0.05


def test_a_transposed_weight_in_half_precision():
    result = trtfuse.optimize(linear(axis=0))
    assert ops(result.model) == {"FullyConnectedInt8Static": 1}
    assert np.array_equal(products(result.model)[0][2], np.linspace(0.03, 0.05, 48).astype(np.float16))


def test_a_scale_for_each_row_of_the_weight_is_no_8_bit_product():
    assert products(trtfuse.optimize(linear(axis=1)).model) == []


def test_unfused_products_get_no_cast_either(tmp_path):
    source = statically(encoder(), tmp_path / "q.onnx")
    assert len(products(trtfuse.optimize(source, "fp16", skip=["fully-connected"]).model)) == 6


def test_projections_that_round_one_input_differently_are_not_merged(tmp_path):
    source = onnx.load(statically(encoder(), tmp_path / "q.onnx", options=SYMMETRIC | {"DedicatedQDQPair": True}))
    writers = {node.output[0]: node for node in source.graph.node}
    dequantize = writers[next(node for node in source.graph.node if node.op_type == "MatMul").input[0]]
    source.graph.initializer.append(numpy_helper.from_array(np.float32(0.04), "other"))
    dequantize.input[1] = writers[dequantize.input[0]].input[1] = "other"
    assert trtfuse.optimize(source).report.counts["FullyConnected"] == 5


def test_a_source_that_its_own_rounding_ruins_is_not_called_verified():
    """Nearly every input rounds to 0, by a quantizer that feeds no projection and would be dropped."""
    source = graph(
        """(float[b, 32] x) => (float[b, 32] y) {
            xq = QuantizeLinear(x, coarse, zero)  xd = DequantizeLinear(xq, coarse, zero)  h = Tanh(xd)
            wq = QuantizeLinear(w, fine, zero)  wd = DequantizeLinear(wq, fine, zero)  y = MatMul(h, wd)
        }""",
        coarse=np.float32(3),
        fine=np.float32(0.02),
        zero=np.int8(0),
        w=(32, 32),
    )
    with pytest.raises(trtfuse.CheckFailed, match=r"limit 0\.45.*own rounding loses.*--tolerance"):
        trtfuse.optimize(source, "fp16")
    fusions = []
    result = trtfuse.optimize(source, after=fusions.append)
    assert len(fusions) == 2  # this remedy leaves out other passes
    assert any("every quantizer stays" in note for note in result.report.notes)
    assert result.report.verification.error < 1e-4


@pytest.mark.parametrize(("place", "cause"), [(3, "is off by"), (4, "has the scale")])
def test_verification_catches_a_scale_that_is_slightly_wrong(tmp_path, place, cause):
    def scale(surgeon):
        node = next(node for node in surgeon.nodes if node.op.startswith("FullyConnected"))
        node.inputs[place] = gs.Constant("wrong", np.asarray(node.inputs[place].values * np.float32(1.01)))

    with pytest.raises(trtfuse.CheckFailed, match=cause):
        trtfuse.optimize(statically(encoder(), tmp_path / "q.onnx"), varlen="packed", after=[scale])
