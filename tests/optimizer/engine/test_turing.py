"""The check must refuse just what the real TensorRT-RTX cannot build for sm_75."""

import pytest

import trtfuse
from tests.support.compare import graph
from tests.support.encoders import encoder
from trtfuse.engine.builder import Job, run_builder
from trtfuse.engine.toolchain import Toolchain
from trtfuse.engine.turing import require_fit_for_turing
from trtfuse.formats.distributions import RTX
from trtfuse.onnx_model.light_model import lighten
from trtfuse.options import silent


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--precision", "fp32"), ("no fp32 matrix product for sm_75", "MatMul node", "--precision fp16")),
        (("--precision", "bf16"), ("sm_75 has no bf16", "--precision fp16")),
        (("--keep-fp32", "FullyConnected*"), ("MatMul node", "and 3 more in fp32")),
        (("--precision", "fp32", "--gpu", "sm_75", "--gpu", "sm_89"), ("sm_75",)),
    ],
)
def test_it_is_refused_before_any_build(cli, source, machine, flags, words):
    machine.has(75)
    assert cli("build", source, "-o", "e", "--no-verify", *flags).is_refusal(*words, "full TensorRT")
    assert not machine.plans


def test_a_product_that_would_overflow_is_refused(tmp_path, machine):
    machine.has(75)
    with pytest.raises(trtfuse.Unsupported, match=r"MatMul node .* in fp32; build on that GPU with full TensorRT"):
        trtfuse.build(encoder(gain=1e5), tmp_path / "e", "fp16", verify=False)


def test_full_tensorrt_has_fp32_there(tmp_path, machine):
    machine.has(75, full="11.2.1")
    assert trtfuse.build(encoder(), tmp_path / "e", "fp32", verify=False).report.engine["gpus"] == ["sm_75"]


def test_a_real_packed_embedder_in_fp16(tmp_path):
    pytest.importorskip(RTX)
    result = trtfuse.build(encoder(head="mean"), tmp_path / "e", "fp16", "packed", gpus=[75], verify=False)
    assert result.report.engine["gpus"] == ["sm_75"]


@pytest.mark.parametrize(
    ("nodes", "output", "builds"),
    [
        ("y = MatMul(wide, w)", "float", False),
        ("b = Cast<to = 16>(x)  s = Add(b, b)  y = Cast<to = 1>(s)", "float", False),
        ("p = MatMul(wide, w)  y = Cast<to = 10>(p)", "float16", True),
    ],
)
def test_the_real_builder_agrees(tmp_path, nodes, output, builds):
    pytest.importorskip(RTX)
    text = f"(float16[8, 64] x) => ({output}[8, 64] y) {{ wide = Cast<to = 1>(x)  {nodes} }}"
    model, job = lighten(graph(text, w=(64, 64))), Job(RTX, [], [75], None, [])
    if builds:
        require_fit_for_turing(model, Toolchain(RTX, (75,)), "fp16")
        run_builder(model, job, tmp_path / "e", None, silent)
        assert (tmp_path / "e").stat().st_size
        return
    with pytest.raises(trtfuse.Unsupported, match="sm_75"):
        require_fit_for_turing(model, Toolchain(RTX, (75,)), "fp16")
    with pytest.raises(trtfuse.BuildFailed, match=r"(?i)sm75"):
        run_builder(model, job, tmp_path / "e", None, silent)
