"""What verification catches, and what it says."""

import numpy as np
import onnx_graphsurgeon as gs
import pytest

import trtfuse
from tests.support.compare import graph
from tests.support.encoders import encoder
from trtfuse.compiler import fp16_overflow
from trtfuse.verification.tolerance import distance


@pytest.mark.parametrize("varlen", ["off", "packed"])
def test_a_failure_names_the_first_tensor_that_diverges(monkeypatch, varlen):
    source = encoder(layers=2, gain=1e5)
    first = trtfuse.optimize(source, "fp16").report.kept_fp32[0].tensor
    monkeypatch.setattr(fp16_overflow, "LIMIT", np.inf)
    monkeypatch.setattr("trtfuse.passes.lower.precision._Narrowing._fits", lambda self, tensor: True)
    with (
        np.errstate(over="ignore"),
        pytest.raises(trtfuse.CheckFailed, match=rf"limits: error 0.02.*diverge is '{first}'"),
    ):
        trtfuse.optimize(source, "fp16", varlen)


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
    assert "zeros" in distance(want, got).fault("fp16")
    assert distance(want, want * 1.001).fault("fp16") is None


@pytest.mark.parametrize(
    ("body", "tolerance"),
    [("h = Cast<to = 10>(x) f = Cast<to = 1>(h) y = MatMul(f, w)", 2e-2), ("y = MatMul(x, w)", 1e-4)],
)
def test_a_source_that_rounds_to_half_somewhere_is_held_to_that(body, tolerance):
    model = graph(f"(float[b, 32] x) => (float[b, 32] y) {{ {body} }}", w=(32, 32))
    assert trtfuse.optimize(model).report.verification.tolerance == tolerance
