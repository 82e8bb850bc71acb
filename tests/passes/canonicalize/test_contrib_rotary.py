"""ONNX Runtime's RotaryEmbedding and GroupQueryAttention, and the caches that come with them."""

import numpy as np
import pytest

import trtfuse
from tests.support.compare import assert_close, graph, run

pytestmark = pytest.mark.usefixtures("fused_once")

ANGLES = np.arange(64)[:, None] * 100.0 ** -np.linspace(0, 1, 8)
CACHE = ", float[b, 2, past, 16] past_k, float[b, 2, past, 16] past_v"
PRESENT = ", float[b, 2, total, 16] present_k, float[b, 2, total, 16] present_v"


def community_export(body, cached=False, head="words", pairs=8):
    """`body` computes `context` from `q`, `k` and `v`. With `head="logits"` it predicts tokens."""
    return graph(
        f"""(int64[b, s] ids, int64[b, total] mask, int64[b, s] positions{CACHE if cached else ""})
            => (float[b, s, {30 if head == "logits" else 24}] y{PRESENT if cached else ""}) {{
            x = Gather(table, ids)
            q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)
            counts = ReduceSum<keepdims = 0>(mask, axis)  lasts = Sub(counts, one)  last_keys = Cast<to = 6>(lasts)
            sizes = Shape(mask)  length = Gather(sizes, one)  total = Cast<to = 6>(length)
            {body}
            y = MatMul(context, wo)
        }}""",
        table=np.random.default_rng(1).normal(size=(30, 12)) / 4,
        wq=(12, 64),
        wk=(12, 32),
        wv=(12, 32),
        wo=(64, 30 if head == "logits" else 24),
        gamma=(16,),
        cos=np.cos(ANGLES[:, :pairs]),
        sin=np.sin(ANGLES[:, :pairs]),
        one=1,
        axis=[1],
        start=[3],
        by_head=[0, -1, 16],
        q_shape=[0, -1, 64],
        k_shape=[0, -1, 32],
    )


def grouped(operands="q, k, v", options="", past='"", ""', more=""):
    return f"""context, present_k, present_v = com.microsoft.GroupQueryAttention
        <num_heads = 4, kv_num_heads = 2{options}>({operands}, {past}, last_keys, total{more})"""


def turned(x, positions="positions", options=""):
    return f"{x}_turned = com.microsoft.RotaryEmbedding{options}({x}, {positions}, cos, sin)"


def normed(x):
    return f"""{x}_rows = Reshape({x}, by_head)  {x}_unit = SimplifiedLayerNormalization<axis = -1>({x}_rows, gamma)
        {x}n = Reshape({x}_unit, {x}_shape)"""


def batch():
    real = np.arange(9) < np.array([[9], [4], [1]])
    ids = np.random.default_rng(0).integers(1, 30, real.shape)
    return {"ids": ids, "mask": real.astype(np.int64), "positions": np.tile(2 * np.arange(9), (3, 1))}, real


PARTIAL = "<interleaved = 1, rotary_embedding_dim = 8, num_heads = {}>"
INSIDE = grouped(options=", do_rotary = 1", more=", cos, sin")
BODIES = {
    "inside": (INSIDE, 8),
    "pairs, window, cap": (
        grouped(
            options=", do_rotary = 1, rotary_interleaved = 1, local_window_size = 3, softcap = 2.0, scale = 0.4",
            more=", cos, sin",
        ),
        8,
    ),
    "one input": ("qkv = Concat<axis = -1>(q, k, v)" + grouped('qkv, "", ""', ", do_rotary = 1", more=", cos, sin"), 8),
    "apart": (turned("q") + turned("k") + grouped("q_turned, k_turned, v"), 8),
    "from an offset": (turned("q", "start") + turned("k", "start") + grouped("q_turned, k_turned, v"), 8),
    "partial": (
        turned("q", options=PARTIAL.format(4))
        + turned("k", options=PARTIAL.format(2))
        + grouped("q_turned, k_turned, v"),
        4,
    ),
    "normed": (normed("q") + normed("k") + turned("qn") + turned("kn") + grouped("qn_turned, kn_turned, v"), 8),
}


@pytest.mark.parametrize("name", BODIES)
@pytest.mark.parametrize("varlen", ["off", "packed"])
def test_they_fuse(name, varlen):
    body, pairs = BODIES[name]
    source, (inputs, real) = community_export(body, pairs=pairs), batch()
    result = trtfuse.optimize(source, varlen=varlen)
    assert [result.report.counts[family] for family in ("FusedAttention", "Rotary")] == [1, 1]
    assert not result.report.missed + result.report.explicit_biases + result.report.padded_again
    assert not {"RMSNormalization", "GroupQueryAttention"} & {node.op_type for node in result.model.graph.node}
    assert_close(trtfuse.load(result).run(inputs)["y"][real], run(source, inputs)["y"][real])


def test_a_smooth_softmax_is_a_miss():
    result = trtfuse.optimize(community_export(grouped(options=", smooth_softmax = 1")), verify=False)
    assert "smooth softmax" in result.report.missed[0].cause


CACHED = grouped(options=", do_rotary = 1", past="past_k, past_v", more=", cos, sin")


@pytest.mark.parametrize("varlen", ["off", "packed"])
def test_an_embedder_needs_no_cache(varlen, tmp_path):
    source, (inputs, real) = community_export(CACHED, cached=True), batch()
    empty = dict.fromkeys(("past_k", "past_v"), np.zeros((3, 2, 0, 16), np.float32))
    result = trtfuse.optimize(source, varlen=varlen)
    assert any("cache is empty" in line for line in result.report.assumes)
    result.save(tmp_path / "fused.onnx")
    assert trtfuse.verify(source, tmp_path / "fused.onnx").error < 1e-4
    session, want = trtfuse.load(trtfuse.optimize(tmp_path / "fused.onnx")), run(source, inputs | empty)["y"]
    assert session.outputs == ["y"]
    for given in (inputs, inputs | empty):
        assert_close(session.run(given)["y"][real], want[real])
    with pytest.raises(trtfuse.Error, match="'past_k' holds a key-value cache"):
        session.run(inputs | empty | {"past_k": np.zeros((3, 2, 5, 16), np.float32)})


def test_a_model_that_predicts_tokens_keeps_its_cache_and_is_refused():
    with pytest.raises(trtfuse.Unsupported, match="'past_k' is a key-value cache"):
        trtfuse.optimize(community_export(CACHED, cached=True, head="logits"))
