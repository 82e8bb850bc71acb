"""Window attention in blocks: on the native target, and in ONNX Runtime on the CPU."""

import numpy as np
import pytest

import trtfuse
from tests.support.compare import assert_close, assert_same_in_a_session, run
from tests.support.embedders import embedder
from tests.support.encoders import feed

pytestmark = pytest.mark.usefixtures("fused_once")


@pytest.mark.parametrize(("varlen", "padding"), [("off", "holes"), ("packed", "left")])
@pytest.mark.parametrize(("target", "precision"), [("native", "fp32"), ("native", "fp16"), ("plugin", "fp32")])
def test_lengths_around_the_blocks(varlen, padding, target, precision):
    source = embedder(band="window")
    result = trtfuse.optimize(source, precision, varlen, target, verify=False)
    for seq in (1, 63, 64, 65, 71, 129, 257, 300):
        tolerance = 1e-4 if precision == "fp32" else 1e-2
        assert_same_in_a_session(source, result, padding, tolerance, lengths=(seq, (seq + 1) // 2, 1), seq=seq)


def test_no_tensor_grows_with_the_square_of_the_length():
    source = embedder(band="window")
    model = trtfuse.optimize(source, target="native", verify=False).model
    inputs, real = feed(source, (401, 30), 401)
    for node in model.graph.node[:-1]:
        model.graph.output.add(name=node.output[0])
    values = run(model, inputs)
    assert max(np.count_nonzero(np.array(value.shape) >= 401) for value in values.values()) == 1
    assert_close(values["states"][real], run(source, inputs)["states"][real])


def test_causal_attention_past_one_block_on_the_cpu():
    source = embedder(band="causal", softcap=3.0)
    result = trtfuse.optimize(source, varlen="packed", verify=False)
    assert_same_in_a_session(source, result, "right", lengths=(256, 0, 500, 257), seq=500)
