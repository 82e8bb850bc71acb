"""Real engines from TensorRT-RTX, which needs no GPU, and builders that die."""

import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from types import SimpleNamespace

import onnx
import pytest

import trtfuse
from tests.support.compare import graph, ops
from tests.support.encoders import encoder
from trtfuse.driver import engines
from trtfuse.driver.candidates import NATIVE, PACKED_ATTENTION
from trtfuse.driver.loop import Compilation, open_source
from trtfuse.engine import builder, builder_process
from trtfuse.options import Settings

trt = pytest.importorskip("tensorrt_rtx")
REAL_CHILD = builder.CHILD
ONE_GPU = "--gpu", "sm_89"  # which also chooses TensorRT-RTX where there is full TensorRT


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_a_packed_engine_with_two_profiles(cli, source, tmp_path):
    sizes = ["--batch", "1:2:4", "--seq", "1:8:16", "--seq", "17:32:48", "--workspace", "1G"]
    status, out, _ = cli("build", source, "-o", "model.engine", "--varlen", "packed", *sizes, *ONE_GPU)
    metadata = json.loads((tmp_path / "model.engine.json").read_text())
    assert status == 0
    assert "Not run   the engine itself" in out
    assert (metadata["tensorrt"]["flavour"], metadata["gpus"], metadata["precision"]) == (
        "tensorrt_rtx",
        ["sm_89"],
        "fp16",
    )
    assert f"{metadata['activation_bytes'] / 1e6:.1f} MB" in out
    assert metadata["bytes"] == (tmp_path / "model.engine").stat().st_size
    assert metadata["profiles"][1] == {
        "ids": [[17], [64], [192]],
        "cu_seqlens": [[2], [3], [5]],
        "max_seqlen": [[17], [32], [48]],
    }


@pytest.mark.parametrize(("precision", "attention"), [("fp16", 1), ("bf16", 1), ("fp32", 0)])
def test_half_attention_is_the_op_that_builds_only_as_a_fused_kernel(tmp_path, precision, attention):
    shapes = {"min_shapes": "ids:1x2", "opt_shapes": "'ids':2x8", "max_shapes": {"ids": (3, 9)}}
    steps = []
    model, progress = encoder(head_size=26), lambda what, *_: steps.append(what)
    result = trtfuse.build(model, tmp_path / "e", precision, gpus=[89], progress=progress, **shapes)
    assert ops(result.model)["Attention"] == attention
    assert result.report.engine["profiles"][0]["mask"] == [[1, 2], [2, 8], [3, 9]]
    assert steps[:3] == ["Fusing", "Verifying", "Building"]
    assert len(steps) > 3


@pytest.mark.parametrize(("varlen", "band"), [("packed", "all"), ("off", "causal")])
def test_activation_memory_grows_no_faster_than_the_length(tmp_path, varlen, band):
    source = encoder(band=band, positions=2048)

    def activation_bytes(longest):
        sizes = {"batch": "1:2:16", "seq": f"1:64:{longest}"}
        result = trtfuse.build(source, tmp_path / "e", "fp16", varlen, gpus=[89], verify=False, **sizes)
        return result.report.engine["activation_bytes"]

    short, long = activation_bytes(512), activation_bytes(2048)
    assert short < long <= 4 * short


def test_fp32_is_not_tf32(tmp_path, monkeypatch):
    configs = []

    class Builder(trt.Builder):
        def build_serialized_network(self, network, config):
            configs.append(config)

    onnx.save(graph("(float[4] x) => (float[4] y) { y = Relu(x) }"), tmp_path / "model.onnx")
    job = {"distribution": "tensorrt_rtx", "profiles": [], "gpus": [89], "workspace": None, "plugins": []}
    monkeypatch.setattr(builder_process, "notify", print)
    builder_process.build(SimpleNamespace(**vars(trt) | {"Builder": Builder}), tmp_path, tmp_path / "e", job)
    assert trt.Builder(trt.Logger()).create_builder_config().get_flag(trt.BuilderFlag.TF32)
    assert [config.get_flag(trt.BuilderFlag.TF32) for config in configs] == [False]


def test_nvidias_parser_reads_packed_attention():
    """TensorRT-RTX has no kernel for it, so this is as far as it goes without full TensorRT."""
    settings = Settings(varlen="packed", verify=False)
    compilation = Compilation(open_source(encoder(band="causal"), settings), settings)
    lowered = compilation.first_that_passes(compilation.first_attempt("fp16", [PACKED_ATTENTION, NATIVE])).lowered
    logger = trt.Logger(trt.Logger.ERROR)
    network = trt.Builder(logger).create_network(0)
    assert trt.OnnxParser(network, logger).parse(lowered.engine_model.whole().SerializeToString())
    assert [layer.type.name for layer in network].count("ATTENTION_OUTPUT") == 1


def test_what_rtx_cannot_build_is_refused_beforehand(cli, source):
    assert cli("build", source, "-o", "e", "--varlen", "inside", *ONE_GPU).is_refusal("use varlen packed")
    assert cli("build", source, "-o", "e", "--target", "plugin", *ONE_GPU).is_refusal("native target")


def test_a_failure_gives_tensorrts_reason(cli, tmp_path):
    onnx.save(graph("(float[b, 4] x) => (float[b, 4] y) { y = custom.Mystery(x) }"), tmp_path / "model.onnx")
    outcome = cli("build", "model.onnx", "-o", "e", "--no-verify", *ONE_GPU)
    assert outcome.is_refusal("TensorRT-RTX", "Mystery", "Plugin not found", status=3)
    assert names(tmp_path) == ["model.onnx"]


def child_after(code):
    """The real child, once it has run this code."""
    *python, serving = REAL_CHILD
    return [*python, f"{code}\n{serving}"]


def logging_also(message):
    """A child whose builder logs this error and then builds as usual."""
    return child_after(f"""
import tensorrt_rtx as trt
real = trt.Builder
trt.Builder = lambda logger: logger.log(trt.ILogger.ERROR, {message!r}) or real(logger)
""")


def test_an_error_in_the_log_fails_a_build_that_gave_a_plan(cli, tmp_path, monkeypatch):
    onnx.save(graph("(float[b, 4] x) => (float[b, 4] y) { y = Relu(x) }"), tmp_path / "model.onnx")
    monkeypatch.setattr(builder, "CHILD", logging_also("Error Code 4: a layer has no weights"))
    assert cli("build", "model.onnx", "-o", "e", *ONE_GPU).is_refusal("a layer has no weights", status=3)
    assert names(tmp_path) == ["model.onnx"]
    monkeypatch.setattr(builder, "CHILD", logging_also("Error Code: 9: Skipping tactic 0x1 due to exception"))
    assert cli("build", "model.onnx", "-o", "e", *ONE_GPU).status == 0


@pytest.mark.parametrize("lengths", ["n", "counted"])
def test_an_input_that_tensorrt_ignores_fails_the_build(cli, source, tmp_path, monkeypatch, lengths):
    """TensorRT-RTX ignores `nonpad_kv_seqlen`. Its warning depends on whether that is an input, or is made from one."""
    heads = "float16[2, 2, 8, 16]"
    ignored = graph(
        f"""({heads} q, {heads} k, {heads} v, int64[2] n) => ({heads} y) {{
            counted = Abs(n)
            y = Attention(q, k, v, , , , {lengths})
        }}""",
        opset=24,
    )
    run_builder = engines.run_builder

    def with_that_graph(model, job, *others):
        model.proto, model.weights = ignored, {}
        return run_builder(model, replace(job, profiles=[]), *others)

    monkeypatch.setattr(engines, "run_builder", with_that_graph)
    outcome = cli("build", source, "-o", "e", "--precision", "fp32", "--no-verify", *ONE_GPU)
    assert outcome.is_refusal("ignores input 'n'", status=3)
    assert names(tmp_path) == ["model.onnx"]


def test_inputs_whose_values_the_graph_does_not_read_may_be_unused(tmp_path):
    text = "(float[b, 4] x, int64[b] unused, float[b, 4] like) => (float[b, 4] y) { s = Shape(like) y = Reshape(x, s) }"
    assert trtfuse.build(graph(text), tmp_path / "e", gpus=[89]).engine_path.stat().st_size


def dying(last):
    """A child that writes half an engine, and then runs the statement `last`."""
    code = f"""
import os, resource, time
from trtfuse.processes import notify, serve
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
def handle(folder, engine, job):
    engine.write_text("half")
    print("last words", flush=True)
    {last}
serve("__main__:handle")
"""
    return [sys.executable, "-c", code]


@pytest.mark.parametrize(
    ("last", "words"),
    [
        ("os.abort()", "crashed (Aborted): last words"),
        ("os.kill(os.getpid(), 9)", "was killed, perhaps for lack of memory: last words"),
        ("notify('error', 'a bad layer'); os.abort()", "crashed (Aborted): a bad layer"),
    ],
)
def test_a_builder_that_dies_leaves_the_earlier_engine(cli, source, tmp_path, monkeypatch, last, words):
    monkeypatch.setattr(builder, "CHILD", dying(last))
    (tmp_path / "e").write_text("earlier")
    assert cli("build", source, "-o", "e").is_refusal(words, status=3)
    assert names(tmp_path) == ["e", "model.onnx"]
    assert (tmp_path / "e").read_text() == "earlier"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interrupted_build_leaves_no_file_and_no_child(source, tmp_path, number):
    child = dying("open('p', 'w').write(str(os.getpid())); os.rename('p', 'pid'); time.sleep(600)")
    code = "import signal, trtfuse.engine.builder, trtfuse.cli; signal.signal(2, signal.default_int_handler)"
    code += "; signal.signal(signal.SIGHUP, signal.SIG_DFL)"  # the tests may run under nohup
    code += f"; trtfuse.engine.builder.CHILD = {child!r}; trtfuse.cli.main()"
    command, env = [sys.executable, "-c", code, "build", source, "-o", "e"], os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, cwd=tmp_path, env=env, stderr=subprocess.PIPE) as parent:
        while not (tmp_path / "pid").exists() and parent.poll() is None:
            time.sleep(0.05)
        parent.send_signal(number)
        assert b"Traceback" not in parent.stderr.read()
    assert parent.returncode == 128 + number
    assert names(tmp_path) == ["model.onnx", "pid"]
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)


def test_a_full_disk_is_not_blamed_on_tensorrt(cli, source, tmp_path, monkeypatch):
    code = """
import pathlib, trtfuse.engine.builder_process as child
real = child.handle
child.handle = lambda folder, engine, job: real(folder, pathlib.Path("/dev/full"), job)
"""
    monkeypatch.setattr(builder, "CHILD", child_after(code))
    outcome = cli("build", source, "-o", "e", "--gpu", "sm_89")
    assert outcome.is_refusal("cannot write the engine", "No space left")
    assert names(tmp_path) == ["model.onnx"]


def test_one_head_builds(tmp_path):
    result = trtfuse.build(encoder(heads=1), tmp_path / "e", gpus=["sm_89"])
    assert result.report.counts["FusedAttention"] == 1
    assert (tmp_path / "e").stat().st_size
