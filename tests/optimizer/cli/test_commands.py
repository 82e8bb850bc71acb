import json
import subprocess
import sys

import onnx
import pytest

from tests.support.compare import assert_same_encoder, graph
from tests.support.encoders import encoder
from tests.support.examples import COUNTS


def test_optimize_writes_the_graph_and_says_what_it_ran(cli, source, tmp_path):
    status, out, _ = cli("optimize", source, "-o", "new/fused.onnx", "--report", "report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    assert status == 0
    assert (report["format"], report["counts"], report["missed"]) == (2, COUNTS, [])
    assert report["verification"]["error"] < report["verification"]["tolerance"] == 1e-4
    assert all(words in out for words in ("1 FusedAttention", "the graph, in", "Not run", "--varlen packed"))
    assert_same_encoder(encoder(), onnx.load(tmp_path / "new/fused.onnx"))


def test_nothing_to_fuse_is_said_plainly(cli, tmp_path):
    onnx.save(graph("(float[b, 4] x) => (float[b, 4] y) { y = Relu(x) }"), tmp_path / "relu.onnx")
    status, out, _ = cli("optimize", "relu.onnx", "-o", "out.onnx")
    assert status == 0
    assert "nothing to fuse" in out


@pytest.mark.parametrize("varlen", ["off", "inside", "packed"])
@pytest.mark.parametrize("runtime", ["onnxruntime", "kernels"])
def test_verify_passes_our_result_and_fails_that_of_another_model(cli, source, tmp_path, varlen, runtime):
    onnx.save(encoder(gain=1.5), tmp_path / "other.onnx")
    cli("optimize", source, "-o", "fused.onnx", "--varlen", varlen, "--no-verify")
    status, out, _ = cli("verify", source, "fused.onnx", "--runtime", runtime)
    assert status == 0
    assert ("the kernels, in" in out) == (runtime == "kernels")
    assert cli("verify", "other.onnx", "fused.onnx", "--runtime", runtime).is_refusal("'states' is off by", status=1)


def test_skip_and_dump(cli, source, tmp_path):
    assert "0 SkipNorm" in cli("optimize", source, "-o", "out.onnx", "--skip", "skip-norm", "--dump", "steps").out
    steps = sorted((tmp_path / "steps").iterdir())
    assert any("attention" in step.name for step in steps)
    for step in steps:
        assert_same_encoder(encoder(), onnx.load(step))
    assert cli("optimize", source, "-o", "out.onnx", "--skip", "nope").is_refusal("'nope'", "skip-norm")


def test_bench_times_both_sides(cli, source, tmp_path):
    flags = "--varlen", "packed", "--seq", "4:8:16", "--runs", 3, "--report", "bench.json"
    status, out, _ = cli("bench", source, *flags)
    found = json.loads((tmp_path / "bench.json").read_text())
    assert status == 0
    assert len(found["results"]) >= 2
    assert all(0 < one["p50_ms"] <= one["p99_ms"] and one["name"] in out for one in found["results"])
    assert found["results"][0]["speedup"] == 1


def test_bench_takes_its_lengths_from_samples(cli, source, tmp_path):
    (tmp_path / "ids.jsonl").write_text("[1, 2, 3, 4]\n[5]\n[6]\n[7, 8]\n")
    assert "50% real tokens" in cli("bench", source, "--samples", "ids.jsonl", "--runs", 1).out


def test_help_loads_nothing_heavy():
    heavy = {"onnxruntime", "tensorrt", "tensorrt_rtx", "triton", "torch"}
    code = "import atexit, sys, trtfuse.cli; atexit.register(lambda: print(*sys.modules)); trtfuse.cli.main(['--help'])"
    words = set(subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split())
    assert {"build", "typer"} <= words
    assert not heavy & words


def test_optimize_and_check_need_neither_onnxruntime_nor_tensorrt(source, tmp_path):
    hide = "import sys; sys.modules.update(onnxruntime=None, tensorrt=None, tensorrt_rtx=None)"
    command = [sys.executable, "-c", f"{hide}; import trtfuse.cli; trtfuse.cli.main()"]

    def run(*arguments):
        return subprocess.run([*command, *arguments], capture_output=True, text=True, cwd=tmp_path)

    done = run("optimize", source, "-o", "fused.onnx", "--varlen", "packed", "--precision", "fp16")
    assert done.returncode == 0, done.stderr
    assert "ONNX's reference evaluator" in done.stdout
    assert run("check", source, "--expect", "counts.json", "--update").returncode == 0
    assert "neither is installed" in run("build", source, "-o", "model.engine").stderr


def test_verbose_logs_to_stderr_before_or_after_the_command(cli, source):
    arguments = "optimize", source, "-o", "out.onnx"
    for verbose in (cli("--verbose", *arguments), cli(*arguments, "-v")):
        quiet = cli(*arguments)
        assert (verbose.out, quiet.err) == (quiet.out, "")
        assert verbose.err.count("info: pass attention: ") == 1
        assert "info: comparing the graph with the source" in verbose.err
