"""A sum over a sequence in fp16, at lengths far beyond those at which ranges are measured."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import trtfuse
from tests.support.compare import assert_close, graph, ops, run
from tests.support.encoders import VOCAB, encoder
from tests.support.repositories import add_modules, repository
from trtfuse.onnx_model.cpu_runner import GraphRunner
from trtfuse.onnx_model.read import read_model

LONG = 12_000
OPTIONS = {"seq": (1, 8, LONG), "target": "native", "verify": False}  # which computes a window in blocks, quickly
SPEC = {"band": "window", "positions": LONG}


def with_last_norm(model, gain, mean):
    """All states are multiplied by `gain`, and their first channel gets this mean."""
    norm = [node for node in model.graph.node if node.op_type == "LayerNormalization"][-1]
    gamma, beta = (next(x for x in model.graph.initializer if x.name == name) for name in norm.input[1:])
    for tensor, first in ((gamma, 0.1 * gain), (beta, mean)):
        values = numpy_helper.to_array(tensor) * np.float32(gain)
        values[0] = first
        tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    return model


def embedder(folder, mode, gain=1.0, mean=7.0):
    add_modules(repository(folder, **SPEC), ("Pooling", {"pooling_mode": mode}))
    onnx.save(with_last_norm(onnx.load(folder / "model.onnx"), gain, mean), folder / "model.onnx")
    return folder


def pooled(model, *lengths):
    """With half precision really rounded. A sequence's ids depend on its length alone."""
    ids = np.concatenate([np.random.default_rng(length).integers(1, VOCAB, length) for length in lengths])
    feed = {"cu_seqlens": np.cumsum([0, *lengths], dtype=np.int32), "max_seqlen": np.zeros(max(lengths), np.int32)}
    (output,) = GraphRunner(read_model(model)).run(feed | {model.graph.input[0].name: ids}).values()
    return output


def product_types(model):
    inferred = onnx.shape_inference.infer_shapes(model).graph
    types = {info.name: info.type.tensor_type.elem_type for info in inferred.value_info}
    return {types[node.output[0]] for node in inferred.node if node.op_type == "MatMul"}


@pytest.mark.parametrize(
    ("mode", "gain", "mean"),
    [("mean", 1, 7), ("mean_sqrt_len_tokens", 1, 7), ("weightedmean", 1, 7), ("lasttoken", 1e-3, 0)],
)
def test_a_long_sequence_is_pooled_as_in_fp32_and_leaves_its_neighbour_alone(tmp_path, mode, gain, mean):
    source = embedder(tmp_path, mode, gain, mean)
    half, exact = (trtfuse.optimize(source, x, "packed", pooling="auto", **OPTIONS).model for x in ("fp16", "fp32"))
    got, want = pooled(half, LONG, 5), pooled(exact, LONG, 5)
    assert_close(got[0], want[0], 5e-3)
    assert_close(got[1], pooled(half, 5)[0], 1e-3)


@pytest.mark.parametrize("mean", [7, 300])
def test_every_product_is_in_fp16_and_a_second_run_keeps_the_sum_finite(mean):
    source = with_last_norm(encoder(head="mean", **SPEC), 1, mean)
    once = trtfuse.optimize(source, "fp16", "packed", **OPTIONS | {"target": "plugin"}).model
    twice = trtfuse.optimize(once, **OPTIONS).model
    onnx.checker.check_model(twice, full_check=True)  # no node mixes two types
    assert product_types(twice) == {onnx.TensorProto.FLOAT16}
    assert pooled(twice, LONG)[0, 0] == pytest.approx(mean, rel=0.02)


@pytest.mark.parametrize(
    "product",
    [
        "row = Unsqueeze(weights, one)  total = MatMul(row, x)",
        "column = Unsqueeze(weights, two)  turned = Transpose<perm = [0, 2, 1]>(x)  total = MatMul(turned, column)",
    ],
)
def test_a_sources_own_product_with_its_mask(product):
    source = graph(
        f"""(int64[b, s] ids, int64[b, s] mask) => (float[b, 4] y) {{
            rows = Gather(table, ids)  x = LayerNormalization(rows, gamma, beta)
            real = Cast<to = 9>(mask)  weights = Cast<to = 1>(real)
            {product}  y = Flatten(total)
        }}""",
        table=(9, 4),
        gamma=[0.1] * 4,
        beta=[7.0] * 4,
        one=[1],
        two=[2],
    )
    feed = dict.fromkeys(("ids", "mask"), np.ones((1, LONG), np.int64))
    result = trtfuse.optimize(source, "fp16").model
    assert_close(GraphRunner(read_model(result)).run(feed)["y"], run(source, feed)["y"], 2e-3)


def test_only_fp16_gets_a_second_product():
    source = encoder(head="mean")
    models = [trtfuse.optimize(source, x, "packed", verify=False).model for x in ("fp32", "bf16", "fp16")]
    assert [ops(model)["MatMul"] for model in models] == [3, 3, 4]
