"""Seeded property tests: any spelling fuses, and no departure from BERT fuses wrongly."""

import pytest

import trtfuse
from tests.support.compare import assert_same_encoder, ops
from tests.support.encoders import MUTATIONS, SPELLINGS, draw, encoder

pytestmark = pytest.mark.usefixtures("fused_once")

UNFUSED = {"MatMul", "Gemm", "Einsum", "Softmax", "Erf", "Gelu", "Sqrt", "LayerNormalization"}


def assert_fully_fused(result, layers, pooler=False):
    wanted = {"FusedAttention": layers, "EmbedNorm": 1, "SkipNorm": 2 * layers, "FullyConnected": 4 * layers + pooler}
    assert result.report.counts == wanted
    assert not result.report.missed
    assert not UNFUSED & set(ops(result.model))
    assert "FusedAttentionBias" not in ops(result.model)


@pytest.mark.parametrize(
    ("name", "value"), [(name, value) for name, values in SPELLINGS.items() for value in values[1:]]
)
def test_each_spelling_fuses(name, value):
    source = encoder(**{name: value})
    result = trtfuse.optimize(source, verify=False)
    assert_fully_fused(result, 1, pooler=value == "first")
    assert_same_encoder(source, result.model)


@pytest.mark.parametrize("seed", range(24))
def test_drawn_encoder_fuses_in_every_mode(seed):
    spec = draw(seed)
    source = encoder(spec)
    assert_fully_fused(trtfuse.optimize(source, verify=False), spec.layers, pooler=spec.head == "first")
    varlen, target = ("off", "inside", "packed")[seed % 3], ("plugin", "native")[seed // 3 % 2]
    assert_same_encoder(source, trtfuse.optimize(source, varlen=varlen, target=target).model, varlen)


@pytest.mark.parametrize("seed", range(3 * len(MUTATIONS)))
def test_mutated_encoder_keeps_its_results(seed):
    source = encoder(draw(100 + seed), mutation=MUTATIONS[seed % len(MUTATIONS)])
    assert_same_encoder(source, trtfuse.optimize(source, verify=False).model)
    try:
        packed = trtfuse.optimize(source, varlen="packed", verify=False).model
    except trtfuse.Unsupported:
        return
    assert_same_encoder(source, packed, "packed")


@pytest.mark.parametrize(
    ("mutation", "family", "reason"),
    [
        ("softmax over queries", "FusedAttention", "sums over the queries"),
        ("probabilities out", "FusedAttention", "are an output"),
        ("squared weights", "FusedAttention", "pass through Mul"),
        ("scale by length", "FusedAttention", "pass through Div"),
        ("epsilon outside", "SkipNorm", "neither LayerNorm nor RMSNorm"),
    ],
)
def test_must_not_fuse(mutation, family, reason):
    source = encoder(mutation=mutation)
    report = trtfuse.optimize(source, verify=False).report
    assert report.counts[family] == 0
    miss = next(miss for miss in report.missed if miss.family == family)
    assert reason in miss.reason
    assert miss.node in {node.name for node in source.graph.node}


@pytest.mark.parametrize(
    ("changes", "op"),
    [
        ({"mutation": "weak mask"}, "FusedAttentionBias"),
        ({"mutation": "false gelu"}, "Erf"),
        ({"mutation": "sum out"}, "SkipNormSum"),
        ({"mutation": "captured"}, "SkipNormSum"),
        ({"relative": True}, "FusedAttentionMaskedRelative"),
        ({"activation": "gated"}, "FullyConnectedGatedGelu"),
        ({"norm": "rms", "prenorm": True}, "SkipNormRmsSum"),
        ({"mask": "outer", "head": "unmasked mean"}, "FusedAttentionBias"),
        ({"band": "window", "head": "unmasked mean"}, "FusedAttentionBias"),
    ],
)
def test_the_variant_that_keeps_the_meaning_is_chosen(changes, op):
    source = encoder(**changes)
    result = trtfuse.optimize(source, verify=False).model
    assert op in ops(result)
    assert_same_encoder(source, result)


@pytest.mark.parametrize(("band", "reach"), [("all", (-1, -1)), ("causal", (-1, 0)), ("window", (3, 3))])
def test_a_band_is_named(band, reach):
    (node,) = [n for n in trtfuse.optimize(encoder(band=band)).model.graph.node if "Attention" in n.op_type]
    attrs = {attribute.name: attribute.i for attribute in node.attribute}
    assert (attrs["before"], attrs["after"]) == reach
    assert len(set(node.input[:3])) == 1
