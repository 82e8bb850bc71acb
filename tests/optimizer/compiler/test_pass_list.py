"""Any pass can be skipped, and the result is still right."""

import numpy as np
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


@pytest.mark.parametrize("seed", range(16))
def test_drawn_passes_can_be_skipped_in_any_mode(seed):
    rng, source = np.random.default_rng(seed), encoder(draw(seed), layers=1)
    skip = rng.choice([name for name in PASS_NAMES if name != "attention"], rng.integers(1, 6), replace=False).tolist()
    varlen, target = ("off", "inside", "packed")[seed % 3], ("plugin", "native")[seed % 2]
    report = trtfuse.explain(source, skip=skip).report
    if not report.counts["FusedAttention"]:  # some spellings need an earlier pass
        varlen = "off"
    if varlen != "off" and "expand-products" in skip and "Gemm" in (report.varlen_obstacle or ""):
        with pytest.raises(trtfuse.Unsupported, match="Gemm"):
            trtfuse.optimize(source, varlen=varlen, target=target, skip=skip, verify=False)
        varlen = "off"
    result = trtfuse.optimize(source, varlen=varlen, target=target, skip=skip, verify=False)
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
