"""Verification of a source that rounds its activations to 8 bits."""

import numpy as np
import onnx_graphsurgeon as gs
import pytest

import trtfuse
from tests.support.compare import graph

QUANTIZERS = {
    "static": "q = QuantizeLinear(h, step, zero) d = DequantizeLinear(q, step, zero)",
    "dynamic": "q, scale, middle = DynamicQuantizeLinear(h) d = DequantizeLinear(q, scale, middle)",
}


def quantized(kind):
    body = f"m = Mul(x, before) h = Tanh(m) {QUANTIZERS[kind]} y = Mul(d, after)"
    weights = {"before": [0.7], "after": [1.3], "step": 1 / 127, "zero": np.int8(0)}
    return graph(f"(float[b, 8192] x) => (float[b, 8192] y) {{ {body} }}", **weights)


def scaling(name, factor):
    def scale(surgeon):
        old = surgeon.tensors()[name]
        new = gs.Constant(f"{name}_scaled", np.asarray(old.values * np.float32(factor)))
        for node in list(old.outputs):
            node.inputs = [new if tensor is old else tensor for tensor in node.inputs]

    return scale


@pytest.mark.parametrize("kind", QUANTIZERS)
def test_a_flipped_code_is_no_fault_and_the_report_says_how_it_was_checked(kind):
    found = trtfuse.optimize(quantized(kind), after=[scaling("before", 1 + 2e-5)]).report.verification
    assert found.tolerance == 1e-4
    assert "piece by piece" in found.on


@pytest.mark.parametrize("kind", QUANTIZERS)
def test_a_result_that_matches_as_a_whole_is_not_cut(kind):
    assert "piece by piece" not in trtfuse.optimize(quantized(kind)).report.verification.on


@pytest.mark.parametrize(
    ("kind", "name"), [*((kind, name) for kind in QUANTIZERS for name in ("before", "after")), ("static", "step")]
)
def test_a_fault_smaller_than_one_code_is_caught_on_either_side(kind, name):
    with pytest.raises(trtfuse.CheckFailed, match="output 'y' is off"):
        trtfuse.optimize(quantized(kind), after=[scaling(name, 1.001)])
