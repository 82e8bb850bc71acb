"""Rotary embeddings, grouped heads and soft caps."""

import numpy as np
import pytest

import trtfuse
from tests.support.compare import assert_same_encoder, assert_same_in_a_session, fused, graph, ops
from tests.support.embedders import SPELLINGS, draw, embedder, nodes_in_a_layer
from tests.support.encoders import encoder


def optimized(source, **options):
    return trtfuse.optimize(source, verify=False, **options)


def attributes(model, family):
    node = next(node for node in model.graph.node if node.op_type.startswith(family))
    return {attribute.name: attribute.i or attribute.f for attribute in node.attribute}


@pytest.mark.parametrize("seed", range(24))
def test_any_spelling_fuses_and_keeps_its_results(seed):
    spec, varlen = draw(seed), ("off", "inside", "packed")[seed % 3]
    varlen = "packed" if spec.head == "counted" else varlen  # that pooler needs right padding, which `inside` lacks
    source = embedder(spec)
    result = optimized(source, varlen=varlen, target=("plugin", "native")[seed // 3 % 2])
    assert result.report.counts == {
        "FusedAttention": 1,
        "EmbedNorm": 1,
        "SkipNorm": 2,
        "FullyConnected": 4,
        "Rotary": 1,
    }
    assert not result.report.missed
    for padding in {"last column": ["left"], "counted": ["right"]}.get(spec.head, ["left", "right"]):
        assert_same_in_a_session(source, result, padding)


@pytest.mark.parametrize("rotation", SPELLINGS["rotation"])
def test_a_packed_layer_is_eight_nodes(rotation):
    source = embedder(layers=2, rotation=rotation, head_norm="rms", part=0.5, band="causal")
    result = optimized(source, varlen="packed")
    ffn = ["SkipNormSum", "FullyConnectedGelu", "FullyConnected", "SkipNormSum"]
    assert nodes_in_a_layer(result.model) == [
        "FusedAttentionGroupedPacked",
        "FullyConnected",
        *ffn,
        "FullyConnected",
        "RotaryRms",
    ]
    assert ops(result.model)["Cos"] == 1
    assert not result.report.padded_again
    assert_same_encoder(source, result.model, "packed")


def test_k_and_v_are_not_copied():
    model = optimized(embedder(heads=6, kv_heads=2, rotation="")).model
    assert attributes(model, "FusedAttention")["kv_heads"] == 2
    assert [96, 96 + 2 * 32] in [list(tensor.dims) for tensor in model.graph.initializer]
    assert "Rotary" not in optimized(embedder(rotation="")).report.counts


def test_a_key_head_that_the_product_broadcasts():
    body = """kt = Transpose<perm = [0, 1, 3, 2]>(k)  s = MatMul(q, kt)  p = Softmax(s)  y = MatMul(p, v)"""
    inputs = "float[b, 4, s, 8] q, float[b, 1, s, 8] k, float[b, 1, s, 8] v"
    result = fused(graph(f"({inputs}) => (float[b, 4, s, 8] y) {{{body}}}"))
    assert attributes(result.model, "FusedAttention")["kv_heads"] == 1


def test_the_attention_op_with_groups_and_a_cap():
    inputs = "float[b, s, 32] q, float[b, s, 16] k, float[b, s, 16] v"
    body = "y = Attention<q_num_heads = 4, kv_num_heads = 2, softcap = 1.5, is_causal = 1>(q, k, v)"
    found = attributes(fused(graph(f"({inputs}) => (float[b, s, 32] y) {{{body}}}", opset=23)).model, "FusedAttention")
    assert (found["kv_heads"], found["softcap"]) == (2, 1.5)


@pytest.mark.parametrize(("head_size", "blocks"), [(256, 1), (264, 0)])
def test_the_largest_head(head_size, blocks):
    assert optimized(embedder(heads=2, kv_heads=1, head_size=head_size)).report.counts["FusedAttention"] == blocks


@pytest.mark.parametrize(
    ("mutation", "family", "words"),
    [
        ("two bases", "Rotary", "different angles"),
        ("clipped", "Rotary", "Clip node"),
        ("partner of another token", "Rotary", "pairs"),
        ("scaled by head", "Rotary", None),
        ("cap after mask", "FusedAttention", "before they reach Tanh"),
    ],
)
def test_what_must_not_fuse(mutation, family, words):
    source = embedder(mutation=mutation, softcap=3.0)
    result = optimized(source)
    assert not result.report.counts.get(family)
    assert words is None or [words in miss.cause for miss in result.report.missed if miss.family == family] == [True]
    assert_same_encoder(source, result.model)


@pytest.mark.parametrize("mutation", ["no sign", "two epsilons", "heads in turn", "uneven angles"])
def test_departures_that_still_fuse(mutation):
    source = embedder(mutation=mutation, head_norm="rms")
    result = optimized(source)
    assert result.report.counts["Rotary"] == 1
    assert_same_encoder(source, result.model)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_kernels_run_it(precision):
    pytest.importorskip("triton")
    source = embedder(rotation="pairs", part=0.5, head_norm="layer", softcap=3.0, band="window")
    result = optimized(source, precision=precision, varlen="packed")
    assert_same_in_a_session(source, result, "left", 1e-4 if precision == "fp32" else 1e-2, "kernels")


def test_angles_stay_in_fp32():
    source = embedder(angles="input", positions=4096)
    model = optimized(source, precision="bf16").model
    (rotary,) = (node for node in model.graph.node if node.op_type == "Rotary")
    casts = {node.output[0] for node in model.graph.node if node.op_type == "Cast" and node.attribute[0].i == 16}
    assert casts.isdisjoint(rotary.input[2:])
    assert trtfuse.verify(source, model).error < 0.05


@pytest.mark.parametrize("skip", [["rotary"], ["simplify"], ["simplify", "rotary", "collapse-layouts"]])
def test_an_empty_slice_does_not_stop_padding_removal(skip):
    source = embedder()
    assert_same_encoder(source, optimized(source, varlen="packed", skip=skip).model, "packed")


def test_bert_is_as_it_was():
    result = optimized(encoder())
    assert "Rotary" not in result.report.counts
    assert np.all(["Grouped" not in op_type for op_type in ops(result.model)])
