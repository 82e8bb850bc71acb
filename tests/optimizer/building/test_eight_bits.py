import pytest

import trtfuse
from tests.support.encoders import encoder
from tests.support.quantized import dynamically, products, statically


def test_real_engines_take_about_half_the_bytes(tmp_path):
    pytest.importorskip("tensorrt_rtx")
    source, sizes = encoder(heads=8, head_size=64), {}
    for format in (None, "int8", "fp8"):
        result = trtfuse.build(source, tmp_path / "e", varlen="packed", quantize=format, tolerance=0.5, verify=False)
        sizes[format] = result.report.engine["bytes"]
    assert result.report.engine["gpus"] == ["sm_89", "sm_120", "sm_121"]
    projections = 8 * 512 * 512 * 2  # bytes in fp16
    assert min(sizes[None] - sizes[format] for format in ("int8", "fp8")) > 0.4 * projections


def test_a_real_engine_from_a_quantized_file(tmp_path):
    pytest.importorskip("tensorrt_rtx")
    result = trtfuse.build(statically(encoder(), tmp_path / "q.onnx"), tmp_path / "e", varlen="packed")
    assert len(products(result.model)) == 4
    assert any("INT8 for weights alone" in note for note in result.report.notes)


@pytest.mark.parametrize(
    ("gpus", "full", "flags"), [((), None, ("--gpu", "sm_86")), ((86,), None, ()), ((86,), "11.2.1", ())]
)
@pytest.mark.parametrize("command", ["build", "deploy"])
def test_fp8_for_a_gpu_that_lacks_it(cli, source, machine, command, gpus, full, flags):
    machine.has(*gpus, full=full)
    assert cli(command, source, "-o", "out", "--quantize", "fp8", *flags).is_refusal("sm_89 or later", "sm_86")
    assert not machine.plans


@pytest.mark.parametrize("cause", ["zero point", "DynamicQuantizeLinear"])
def test_what_tensorrt_cannot_take_is_refused_and_still_optimizes(cli, tmp_path, machine, cause):
    machine.has()
    if cause == "zero point":
        statically(encoder(), tmp_path / "q.onnx", options={})
    else:
        dynamically(encoder(), tmp_path / "q.onnx")
    assert cli("build", "q.onnx", "-o", "e").is_refusal(cause, "float model", "--quantize")
    for precision in ("fp32", "fp16"):
        assert cli("optimize", "q.onnx", "-o", "out.onnx", "--precision", precision).status == 0
        assert cli("verify", "q.onnx", "out.onnx").status == 0


@pytest.mark.parametrize(("half_seconds", "is_quantized"), [(3, True), (1, False)])
def test_the_fastest_has_half_precision_beside_it(tmp_path, machine, monkeypatch, half_seconds, is_quantized):
    machine.has(89)
    build = machine._build

    def timed_by_folder(model, job, path, *others):
        built = build(model, job, path, *others)
        machine.plan.name += " in half" * (path.parent.name == "unquantized")
        return built

    monkeypatch.setattr("trtfuse.building.candidates.run_builder", timed_by_folder)
    machine.seconds = {"native engine": 2, "native engine in half": half_seconds, "plain engine in half": 9}
    report = trtfuse.build(encoder(), tmp_path / "e", varlen="packed", target="fastest", quantize="int8").report
    assert [row["name"] for row in report.race["results"]] == ["plain engine", "native engine", "native engine in int8"]
    assert (report.quantization is not None, report.verification.ran) == (is_quantized, "engine")
    assert any("not in int8" in note for note in report.race["notes"]) != is_quantized


def test_a_wrong_engine_is_not_written(cli, source, machine):
    machine.has(89).faults["native engine"] = "is wrong"
    assert cli("build", source, "-o", "e", "--quantize", "int8").is_refusal("on the GPU", "loss", status=1)


def test_bench_times_both_precisions(cli, source):
    assert "result in int8" in cli("bench", source, "--quantize", "int8", "--runs", "1").out
