"""Each pass on a graph of a few lines."""

import numpy as np
import pytest

import trtfuse
from tests.compare import assert_close, assert_same_on_noise, graph, ops, run

X = "(float[b, s, 8] x)"
Y = "(float[b, s, 8] y)"


def fused(source, **options):
    result = trtfuse.optimize(source, verify=False, **options)
    assert_same_on_noise(source, result.model)
    return result


@pytest.mark.parametrize(
    ("body", "left"),
    [
        ("y = MatMul(x, w)", ["FullyConnected"]),
        ("p = MatMul(x, w)  z = Add(c, p)  y = Relu(z)", ["FullyConnectedRelu"]),
        ('p = Einsum<equation = "bsi,oi->bso">(x, w)  y = Add(p, c)', ["FullyConnected"]),
        ("p = MatMul(x, w)  z = Add(p, c)  a = Relu(z)  y = Add(a, z)", ["FullyConnected", "Relu", "Add"]),
        ("p = MatMul(x, w)  y = LeakyRelu<alpha = 0.001>(p)", ["FullyConnected", "LeakyRelu"]),
        ("p = MatMul(x, w)  a = Relu(p)  y = Min(a, six)", ["FullyConnectedRelu", "Min"]),
        ("p = MatMul(x, w)  q = MatMul(x, v)  a = Tanh(p)  y = Mul(q, a)", ["FullyConnectedGatedTanh"]),
        (
            "p = MatMul(x, w)  q = MatMul(p, v)  a = Tanh(q)  y = Mul(p, a)",
            ["FullyConnected", "FullyConnectedTanh", "Mul"],
        ),
        (
            "p = MatMul(x, wide)  a, b = Split<axis = -1, num_outputs = 2>(p)  g = Gelu(b)  y = Mul(a, g)",
            ["FullyConnectedGatedGelu"],
        ),
    ],
)
def test_projections(body, left):
    source = graph(f"{X} => {Y} {{{body}}}", w=(8, 8), v=(8, 8), wide=(8, 16), c=(8,), six=6.0)
    assert [node.op_type for node in fused(source).model.graph.node] == left


@pytest.mark.parametrize(
    ("inputs", "body", "reason"),
    [
        ("float[b, s, 8] r", "t = Add(x, r)  y = LayerNormalization(t, g, c)", None),
        ("float[b, 1, 8] r", "t = Add(x, r)  y = LayerNormalization(t, g, c)", "broadcast"),
        ("float[b, s, 8] r", "t = Sub(x, r)  y = LayerNormalization(t, g, c)", "not a sum"),
        ("float[b, s, 8] r", "t = Add(x, r)  y = LayerNormalization<axis = 1>(t, g, c)", "more than the last axis"),
        ("float[8] r", "t = Add(x, x)  y = LayerNormalization(t, r, c)", "not a stored vector"),
    ],
)
def test_skip_norm(inputs, body, reason):
    report = fused(graph(f"(float[b, s, 8] x, {inputs}) => {Y} {{{body}}}", g=(8,), c=(8,))).report
    assert report.counts["SkipNorm"] == (reason is None)
    assert [reason in miss.reason for miss in report.missed] == [True] * (reason is not None)


def test_a_spelled_norm_keeps_its_own_epsilon():
    body = """t = Add(x, r)  m = ReduceMean(t, last)  d = Sub(t, m)  q = Mul(d, d)  v = ReduceMean(q, last)
        e = Add(v, epsilon)  root = Sqrt(e)  y = Div(d, root)"""
    for epsilon in (1e-12, 1e-5, 0.3):
        (node,) = fused(
            graph(f"{X[:-1]}, float[b, s, 8] r) => {Y} {{{body}}}", last=[-1], epsilon=epsilon)
        ).model.graph.node
        assert next(a.f for a in node.attribute if a.name == "epsilon") == pytest.approx(epsilon, rel=1e-4)


@pytest.mark.parametrize("target", ["plugin", "native"])
@pytest.mark.parametrize("options", ["", ", is_causal = 1", ", scale = 0.7"])
def test_the_attention_op_with_keys_of_their_own_length(options, target):
    source = graph(
        f"""(float[b, s, 8] x, float[b, t, 8] memory) => {Y} {{
            q = MatMul(x, wq)  k = MatMul(memory, wk)  v = MatMul(memory, wv)
            y = Attention<q_num_heads = 2, kv_num_heads = 2{options}>(q, k, v) }}""",
        opset=23,
        **dict.fromkeys(("wq", "wk", "wv"), (8, 8)),
    )
    counts = fused(source, target=target).report.counts
    assert (counts["FusedAttention"], counts["FullyConnected"]) == (1, 2)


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


def test_rotary_embedding_becomes_plain_ops():
    body = "y = RotaryEmbedding<num_heads = 2>(x, cos, sin)"
    source = graph(f"(float[b, s, 8] x, float[b, s, 2] cos, float[b, s, 2] sin) => {Y} {{{body}}}", opset=23)
    assert "RotaryEmbedding" not in ops(fused(source).model)


def test_the_rest_fuses_around_an_unknown_op():
    body = "p = MatMul(x, w)  q = custom.Mystery(p)  t = Add(q, x)  y = LayerNormalization(t, g, c)"
    source = graph(f"{X} => {Y} <float[b, s, 8] q> {{{body}}}", w=(8, 8), g=(8,), c=(8,))
    result = trtfuse.optimize(source, verify=False)
    assert [node.op_type for node in result.model.graph.node] == ["FullyConnected", "Mystery", "SkipNorm"]
    with pytest.raises(trtfuse.Error, match="cannot verify"):
        trtfuse.optimize(source)


def test_a_scaled_lookup_and_a_sliced_table_are_one_embedding():
    body = """rows = Gather(words, ids)  scaled = Mul(rows, root)  n = Shape<start = 1>(ids)
        places = Slice(positions, zero, n)  t = Add(scaled, places)  y = LayerNormalization(t, g, c)"""
    source = graph(
        f"(int32[b, s] ids) => {Y} {{{body}}}", words=(30, 8), positions=(20, 8), root=3.0, zero=[0], g=(8,), c=(8,)
    )
    result = trtfuse.optimize(source)
    assert "EmbedNorm2" in ops(result.model)
    assert result.report.longest == 20
    inputs = {"ids": np.arange(40, dtype=np.int32).reshape(2, 20) % 30}
    assert_close(run(result.model, inputs)["y"], run(source, inputs)["y"])


def test_weights_that_layers_share_stay_shared():
    layer = "q{0} = MatMul(x{0}, wq)  k{0} = MatMul(x{0}, wk)  v{0} = MatMul(x{0}, wv)"
    layer += " x{1} = Attention<q_num_heads = 2, kv_num_heads = 2>(q{0}, k{0}, v{0}) "
    text = f"(float[b, s, 8] x0) => (float[b, s, 8] x2) {{{layer.format(0, 1)}{layer.format(1, 2)}}}"
    model = fused(graph(text, opset=23, wq=(8, 8), wk=(8, 8), wv=(8, 8))).model
    assert [list(tensor.dims) for tensor in model.graph.initializer] == [[8, 24], [24]]


@pytest.mark.parametrize("lookup", ["rows = Gather(table, at)", "nd = Unsqueeze(at, last) rows = GatherND(table, nd)"])
def test_the_longest_length_is_that_of_the_position_table(lookup):
    body = f"sizes = Shape(x) seq = Gather(sizes, one) at = Range(zero, seq, one) {lookup} y = Add(x, rows)"
    model = graph(f"(float[b, s, 8] x) => (float[b, s, 8] y) {{ {body} }}", table=(70, 8), zero=0, one=1, last=[-1])
    assert trtfuse.optimize(model).report.longest == 70


@pytest.mark.parametrize(("parts", "left"), [("x", 0), ("empty, x", 0), ("row, x", 1), ("x, x", 1)])
def test_appending_to_nothing_is_dropped(parts, left):
    text = f"(float[s, 8] x) => (float[t, 8] y) {{ joined = Concat<axis = 0>({parts}) y = Sin(joined) }}"
    model = graph(text, empty=(0, 8), row=(1, 8))
    result = trtfuse.optimize(model).model
    assert ops(result)["Concat"] == left
    assert_same_on_noise(model, result)
