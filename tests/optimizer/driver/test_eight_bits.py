import json
import re

import pytest

import trtfuse
from tests.support.encoders import encoder
from tests.support.quantized import dynamically, products, statically
from trtfuse.driver.engines import Builder
from trtfuse.runtime.session import Session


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
    assert any("8 bits were not timed" in note for note in result.report.notes)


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


@pytest.fixture
def named_by_precision(machine, monkeypatch):
    """Adds " in half" to the name of each plan whose attempt has no 8 bits."""
    build = Builder.build

    def named(builder, lowered, attempt):
        def run_builder(*arguments):
            built = machine._build(*arguments)
            machine.plan.name += "" if attempt.quantize else " in half"
            return built

        monkeypatch.setattr("trtfuse.driver.engines.run_builder", run_builder)
        return build(builder, lowered, attempt)

    monkeypatch.setattr(Builder, "build", named)


SMALL = "--varlen", "packed", "--batch", "1:2:4", "--seq", "1:8:16"


def test_8_bits_that_are_faster_are_written_with_their_times(cli, source, machine, named_by_precision, monkeypatch):
    machine.has(89).seconds = {"native engine in half": 1.5}
    order, run = [], Session.run
    monkeypatch.setattr(Session, "run", lambda own, feed: order.append((own, feed)) or run(own, feed))
    status, out, _ = cli("build", source, "-o", "e", "--quantize", "int8", *SMALL)
    assert status == 0
    assert re.search(r"native engine in int8 .* 1\.50x", out)
    assert "not timed" not in out
    timed = order[-200:]
    for (first, feed), (second, same_feed) in zip(timed[::2], timed[1::2]):
        assert first is not second
        assert feed is same_feed


@pytest.mark.parametrize("command", ["build", "deploy"])
def test_8_bits_that_are_slower_are_refused(cli, source, tmp_path, machine, named_by_precision, command):
    machine.has(89).seconds = {"native engine": 1.25}
    outcome = cli(command, source, "-o", "out", "--quantize", "int8", *SMALL[2:])
    assert outcome.is_refusal("int8 takes 1.25 times as long as fp16", "leave out --quantize")
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["model.onnx"]
    assert len(machine.plans) == 2  # with varlen auto too: padding could win only by being slower without 8 bits


@pytest.mark.parametrize(
    ("gpus", "flags", "reason"),
    [((), (), "this machine has no GPU"), ((89,), ("--no-verify",), "--no-verify runs no engine")],
)
def test_the_summary_says_when_8_bits_were_not_timed(cli, source, machine, gpus, flags, reason):
    machine.has(*gpus)
    out = cli("build", source, "-o", "e", "--quantize", "int8", *SMALL, *flags).out
    assert f"8 bits were not timed, and may be no faster: {reason}" in " ".join(out.split())


def test_a_source_in_8_bits_is_not_raced_with_itself(tmp_path, machine):
    machine.has(89)
    source = trtfuse.optimize(encoder(), quantize="int8")
    report = trtfuse.build(source, tmp_path / "e", quantize="int8", batch="1:2:4", seq="1:8:16").report
    assert (len(machine.plans), report.race) == (1, None)
    assert "the source is in 8 bits too" in report.notes[-1]


def test_8_bits_stay_when_half_precision_does_not_build(tmp_path, machine):
    machine.has(89).faults["native engine"] = [None, "does not build", "does not build"]
    report = trtfuse.build(encoder(), tmp_path / "e", quantize="int8", batch="1:2:4", seq="1:8:16").report
    assert "not timed, and may be no faster: for the engine in fp16, TensorRT could not build" in report.notes[-1]


@pytest.mark.parametrize(("half_seconds", "is_quantized"), [(3, True), (1, False)])
def test_the_fastest_has_half_precision_beside_it(tmp_path, machine, named_by_precision, half_seconds, is_quantized):
    machine.has(89)
    machine.seconds = {"native engine": 2, "native engine in half": half_seconds, "plain engine in half": 9}
    report = trtfuse.build(encoder(), tmp_path / "e", varlen="packed", target="fastest", quantize="int8").report
    assert [row["name"] for row in report.race["results"]] == ["plain engine", "native engine", "native engine in int8"]
    assert (report.quantization is not None, report.verification.ran) == (is_quantized, "engine")
    assert any("not in int8" in note for note in report.race["notes"]) != is_quantized


def test_a_wrong_engine_is_not_written(cli, source, machine):
    machine.has(89).faults["native engine"] = "is wrong"
    assert cli("build", source, "-o", "e", "--quantize", "int8").is_refusal("on the GPU", "loss", status=1)


def test_bench_times_both_precisions(cli, source, tmp_path, monkeypatch):
    ran, run = set(), Session.run
    monkeypatch.setattr(Session, "run", lambda own, feed: ran.add(own._backend.metadata.quantize) or run(own, feed))
    out = cli("bench", source, "--quantize", "int8", "--runs", "1", "--report", "bench.json").out
    rows = json.loads((tmp_path / "bench.json").read_text())["results"]
    assert [row["name"] for row in rows] == ["source", "result", "result in int8"]
    assert all(re.search(rf"^{row['name']}  .* {row['speedup']:.2f}x", out, re.MULTILINE) for row in rows)
    assert ran == {None, "int8"}
