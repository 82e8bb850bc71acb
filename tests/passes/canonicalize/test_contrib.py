"""ONNX Runtime's own ops."""

import numpy as np
import pytest

import trtfuse
from tests.support.compare import X, Y, fused, graph, ops, run


@pytest.mark.parametrize(
    ("body", "op"),
    [
        ("p = MatMul(x, w)  y = com.microsoft.BiasGelu(p, c)", "FullyConnectedGelu"),
        ("p = MatMul(x, w)  y = com.microsoft.FastGelu(p, c)", "FullyConnectedGeluTanh"),
        ("y = com.microsoft.QuickGelu(x)", "Sigmoid"),
        ("y = com.microsoft.FusedMatMul<transB = 1, alpha = 0.5>(x, w)", "FullyConnected"),
        ("p = MatMul(x, w)  y = com.microsoft.SkipLayerNormalization(x, p, g, c, c)", "SkipNorm"),
        ("p = MatMul(x, w)  y = com.microsoft.SkipSimplifiedLayerNormalization(p, x, g, c)", "SkipNormRms"),
        ("t = Add(x, x)  y = SimplifiedLayerNormalization(t, g)", "SkipNormRms"),
        ("y = com.microsoft.Attention<num_heads = 2, unidirectional = 1>(x, qkv, c3)", "FusedAttention"),
        ("p = MatMul(x, w)  y = com.microsoft.MultiHeadAttention<num_heads = 4>(x, p, p, c3)", "FusedAttention"),
    ],
)
def test_onnx_runtimes_ops_become_ours(body, op):
    model = fused(graph(f"{X} => {Y} {{{body}}}", w=(8, 8), qkv=(8, 24), c3=(24,), c=(8,), g=(8,))).model
    assert op in ops(model)
    assert {entry.domain for entry in model.opset_import} <= {"", "trtfuse"}


@pytest.mark.parametrize("bidirectional", [0, 1])
def test_onnx_runtimes_relative_bias_has_t5s_buckets(bidirectional):
    """It has no CPU kernel to compare with, so these are the buckets of T5's paper, for 8 of them up to 16."""
    body = f"""n = Shape<start = 1, end = 2>(x)
        y = com.microsoft.RelativePositionBias<max_distance = 16, is_bidirectional = {bidirectional}>(table, n, n)"""
    source = graph(f"{X} => (float[1, 1, s, s] y) {{{body}}}", table=np.arange(8.0)[:, None])
    found = run(trtfuse.optimize(source, verify=False).model, {"x": np.zeros((1, 41, 8), "f")})["y"][0, 0, 20]
    wanted = [3, 3, 2, 2, 1, 0, 5, 6, 7] if bidirectional else [7, 6, 4, 2, 1, 0, 0, 0, 0]
    assert found[20 + np.array([-20, -9, -4, -2, -1, 0, 1, 3, 20])].tolist() == wanted
