"""Any pass can be skipped, and the result is still right."""

import pytest

import trtfuse
from tests.support.compare import X, Y, assert_same_encoder, fused, graph, ops
from tests.support.encoders import draw, encoder
from trtfuse.compiler.pass_list import PASS_NAMES

SPELLED_OUT = {"dense": "gemm", "product": "einsum", "norm": "spelled", "qkv": "merged", "head": "mean"}


@pytest.mark.parametrize("name", PASS_NAMES)
@pytest.mark.parametrize("changes", [{"activation": "gated", "head": "first"}, SPELLED_OUT], ids=["ops", "spelled"])
def test_each_pass_can_be_skipped(name, changes):
    source = encoder(**changes)
    result = trtfuse.optimize(source, skip=[name], verify=False)
    ran = [record.name for record in result.report.passes[1:]]  # importing always simplifies once
    assert set(PASS_NAMES) - set(ran) == {name}
    assert_same_encoder(source, result.model)


# The passes were drawn once and written down, so that a new pass does not change what each seed must give. Seeds 10 and
# 15 fold their heads into the batch, which attention sees through only after resolve-shapes.
DRAWN = [
    # the encoder's seed, varlen, target, skipped passes, fused attention nodes, why the varlen mode is refused
    (0, "off", "plugin", "fold-sizes fully-connected broadcasts simplify activations", 1, None),
    (1, "inside", "native", "merge-qkv pick-early fully-connected", 1, None),
    (2, "packed", "plugin", "collapse-layouts embed-norm expand-products resolve-shapes fold-sizes", 1, None),
    (3, "off", "native", "quantizers broadcasts expand-products resolve-shapes embed-norm", 1, None),
    (4, "inside", "plugin", "skip-norm embed-norm activations broadcasts", 1, None),
    (5, "packed", "native", "fully-connected rotary simplify merge-qkv", 1, None),
    (6, "off", "plugin", "broadcasts activations norms", 1, None),
    (7, "inside", "native", "gated embed-norm broadcasts activations pick-early", 1, None),
    (8, "packed", "plugin", "fold-sizes broadcasts quantizers resolve-shapes", 1, None),
    (9, "off", "native", "fold-sizes broadcasts embed-norm", 1, None),
    (10, "inside", "plugin", "broadcasts embed-norm resolve-shapes pick-early", 0, "attention at node .* did not fuse"),
    (11, "packed", "native", "quantizers", 1, None),
    (12, "off", "plugin", "skip-norm broadcasts expand-products resolve-shapes", 1, None),
    (13, "inside", "native", "expand-products merge-qkv rotary embed-norm pick-early", 1, "Gemm"),
    (14, "packed", "plugin", "skip-norm", 1, None),
    (15, "off", "native", "resolve-shapes merge-qkv norms gated embed-norm", 0, None),
]


@pytest.mark.parametrize(("seed", "varlen", "target", "skipped", "attention_nodes", "refusal"), DRAWN)
def test_drawn_passes_can_be_skipped_in_any_mode(seed, varlen, target, skipped, attention_nodes, refusal):
    source, skip = encoder(draw(seed), layers=1), skipped.split()
    if refusal:
        with pytest.raises(trtfuse.Unsupported, match=refusal):
            trtfuse.optimize(source, varlen=varlen, target=target, skip=skip, verify=False)
        varlen = "off"
    result = trtfuse.optimize(source, varlen=varlen, target=target, skip=skip, verify=False)
    assert result.report.counts["FusedAttention"] == attention_nodes
    assert_same_encoder(source, result.model, varlen)


@pytest.mark.parametrize(
    ("norm", "op"),
    [
        ("LayerNormalization(t, g, c)", "SkipNorm"),
        ("LayerNormalization<axis = 2>(t, g)", "SkipNorm"),
        ("RMSNormalization(t, g)", "SkipNormRms"),
    ],
)
def test_a_norm_that_relies_on_defaults_fuses_without_the_norms_pass(norm, op):
    body = f"small = Mul(x, tiny)  t = Add(small, small)  y = {norm}"  # so small that epsilon matters
    source = graph(f"{X} => {Y} {{{body}}}", opset=23, tiny=1e-3, g=(8,), c=(8,))
    assert op in ops(fused(source, skip=["norms"]).model)
