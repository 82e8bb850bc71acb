"""With no precision given, an engine has the fastest that verifies."""

import numpy as np
import pytest

import trtfuse
from tests.support.compare import graph
from tests.support.encoders import encoder
from trtfuse.driver import fp32_nodes
from trtfuse.driver.candidates import NATIVE

pytestmark = pytest.mark.usefixtures("fused_once")

ROTATION = np.linalg.qr(np.random.default_rng(0).normal(size=(16, 16)))[0]  # values keep their size through it


def chain(steps, **constants):
    """`steps` make x1 from x0, and so on."""
    body = "  ".join(step.format(x=f"x{i}", y=f"x{i + 1}") for i, step in enumerate(steps))
    return graph(f"(float[b, 16] x0) => (float[b, 16] x{len(steps)}) {{{body}}}", w=ROTATION, **constants)


PRODUCT = "[{y}] {y} = MatMul({x}, w)"
# fp16 holds a sum with 3,000 only to the nearest 2.
LOSSY = "[{y}] {y}a = MatMul({x}, w)  {y}b = Add({y}a, large)  {y} = Sub({y}b, large)"


def test_fp16_is_first_and_the_summary_says_so(machine, cli, source):
    machine.has()
    assert "Chose     fp16, since it is the fastest, and it verifies" in cli("build", source, "-o", "e").out
    assert "Chose" not in cli("build", source, "-o", "e", "--precision", "fp16", "--no-verify").out


def test_none_keeps_the_sources_precision_and_optimize_has_no_auto(machine, tmp_path):
    machine.has()
    assert trtfuse.build(chain([PRODUCT]), tmp_path / "e", precision=None).report.precision == "fp32"
    with pytest.raises(trtfuse.Error, match="one of fp32, fp16, bf16"):
        trtfuse.optimize(chain([PRODUCT]), "auto")


def test_a_few_nodes_in_fp32_keep_the_rest_in_fp16(machine, tmp_path):
    machine.has()
    report = trtfuse.build(chain([LOSSY, *[PRODUCT] * 11], large=3000.0), tmp_path / "e").report
    assert (report.precision, report.notes) == ("fp16", ["fp16 failed verification without --keep-fp32 x1"])


def test_an_error_that_is_spread_out_gives_fp32_after_a_short_search(machine, tmp_path):
    machine.has()
    source, steps = chain([LOSSY] * 16, large=3000.0), []
    report = trtfuse.build(source, tmp_path / "e", keep_fp32="x1", progress=lambda step, *_: steps.append(step)).report
    assert (report.precision, report.verification.tolerance) == ("fp32", 1e-4)
    assert "in fp16 verification failed" in report.precision_reason
    assert sum("Looking for nodes" in step for step in steps) == 11
    assert trtfuse.deploy(source, tmp_path / "models", gpus=[89]).report.precision == "fp32"
    with pytest.raises(trtfuse.CheckFailed, match="no small set"):
        trtfuse.build(source, tmp_path / "e", "fp16")


@pytest.mark.parametrize(("layers", "precision"), [(1, "bf16"), (64, "fp32")])
def test_an_engine_that_is_wrong_on_the_gpu_falls_back_and_bf16_has_no_looser_limit(
    machine, tmp_path, layers, precision
):
    source = chain([PRODUCT] * layers)
    in_bf16 = trtfuse.optimize(source, "bf16", target="native").report.verification
    assert (in_bf16.error < 0.02) == (precision == "bf16")
    machine.has(89).faults[NATIVE] = ["is wrong", None]
    report = trtfuse.build(source, tmp_path / "e").report
    assert (report.precision, report.verification.ran) == (precision, "engine")
    assert report.verification.tolerance <= 0.02
    assert "failed on the GPU" in report.precision_reason


def test_a_build_that_fails_is_not_put_down_to_its_precision(machine, tmp_path):
    machine.has().faults[NATIVE] = ["does not build", "does not build", None]
    with pytest.raises(trtfuse.BuildFailed):
        trtfuse.build(encoder(), tmp_path / "e", verify=False)


def test_a_search_whose_tries_are_slow_is_left_to_an_explicit_precision(machine, tmp_path, monkeypatch):
    machine.has()
    monkeypatch.setattr(fp32_nodes, "_SHORT_TRIAL", 0)
    monkeypatch.setattr(fp32_nodes, "_QUICK_TRY", -1)
    source = chain([LOSSY, *[PRODUCT] * 3], large=3000.0)
    report = trtfuse.build(source, tmp_path / "e").report
    assert report.precision == "fp32"
    assert "--precision fp16 tries longer" in report.precision_reason
    assert trtfuse.build(source, tmp_path / "e", "fp16").report.kept_fp32


def test_a_precision_that_fails_does_not_cost_the_packing(machine, tmp_path):
    machine.has()
    report = trtfuse.build(encoder(), tmp_path / "e", varlen="auto", tolerance=1e-5, seq="1:4:8").report
    assert (report.precision, report.varlen) == ("fp32", "packed")
