"""Attention that stays unfused behind a guard against NaN, on the native target."""

import numpy as np
import pytest

import trtfuse
from tests.support.compare import graph, run
from trtfuse.onnx_model.cpu_runner import GraphRunner
from trtfuse.onnx_model.read import read_model


def guarded(weights="Softmax<axis = -1>(scores)", tested="p", fill=0.0):
    return graph(
        f"""(float[b, 2, s, 16] q, float[b, 2, s, 16] k, float[b, 2, s, 16] v, bool[b, 1, s, s] sees)
            => (float[b, 2, s, 16] y) {{
            keys = Transpose<perm = [0, 1, 3, 2]>(k)
            product = MatMul(q, keys)
            scores = Where(sees, product, hidden)
            p = {weights}
            bad = IsNaN({tested})
            safe = Where(bad, fill, p)
            y = MatMul(safe, v)
        }}""",
        hidden=-np.inf,
        fill=fill,
    )


def native(source, precision="fp16"):
    return trtfuse.optimize(source, precision, target="native", skip=["attention"], verify=False).model


def guards_a_product(model):
    writers = {node.output[0]: node.op_type for node in model.graph.node}
    (test,) = (node for node in model.graph.node if node.op_type == "IsNaN")
    return writers[test.input[0]] == "MatMul"


@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 0.02), ("bf16", 0.1)])
def test_a_query_that_sees_nothing_gets_zeros_and_a_nan_in_v_stays(precision, tolerance):
    source, rng = guarded(), np.random.default_rng(0)
    model = native(source, precision)
    assert guards_a_product(model)
    inputs = {name: rng.normal(size=(2, 2, 5, 16)).astype("f") for name in "qkv"}
    inputs["sees"] = np.tril(np.ones((2, 1, 5, 5), bool), -1)
    inputs["v"][1, 0, 2, 3] = np.nan
    want, got = run(source, inputs)["y"], GraphRunner(read_model(model)).run(inputs)["y"]
    assert not got[0, :, 0].any()
    assert np.isnan(want).sum() == 5
    np.testing.assert_allclose(got, want, atol=tolerance)


@pytest.mark.parametrize(
    "changes",
    [{"weights": "Softmax<axis = -2>(scores)"}, {"weights": "Sqrt(scores)"}, {"tested": "scores"}, {"fill": 1.0}],
)
def test_other_guards_stay(changes):
    model = native(guarded(**changes))
    assert not guards_a_product(model)
    assert "ReduceSum" not in {node.op_type for node in model.graph.node}


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_tensorrt_rtx_builds_it(precision, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    trtfuse.build(guarded(), tmp_path / "e", precision, skip=["attention"], gpus=[89], verify=False)
    assert (tmp_path / "e").stat().st_size > 0
