"""Which engine `build` writes on a machine with a GPU, against stand-ins."""

import json
import sys

import onnx
import pytest

import trtfuse
from tests.support.compare import assert_close, ops, run
from tests.support.encoders import encoder, feed
from trtfuse.driver.candidates import NATIVE, PACKED_ATTENTION, PLAIN, PLUGIN
from trtfuse.processes import Worker
from trtfuse.verification import engine_trials

NEW = "11.2.1"


@pytest.fixture
def build(cli, source, tmp_path):
    def run(*flags):
        outcome = cli("build", source, "-o", "e", "--report", "report.json", *flags)
        run.report = json.loads((tmp_path / "report.json").read_text()) if outcome.status == 0 else None
        return outcome

    return run


def written(machine, tmp_path):
    return machine.plans[(tmp_path / "e").read_bytes()]


@pytest.mark.parametrize(("full", "name"), [(NEW, PACKED_ATTENTION), (None, NATIVE)])
def test_the_engine_runs_beside_the_source_and_the_summary_says_so(machine, build, tmp_path, full, name):
    machine.has(89, full=full)
    status, out, _ = build("--varlen", "packed")
    assert (status, written(machine, tmp_path).name) == (0, name)
    assert "Verified  the engine, in TensorRT" in out
    assert "2.5 MB" in out
    assert "Not run" not in out
    assert len(machine.plan.runs) > len(build.report["verification"]["trials"]) > 4
    assert not machine.driver.blocks


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("does not build", "no tactic"),
        ("is wrong", "output 'states'"),
        ("is wrong when replayed", "after other calls of that shape"),
        ("faults", "CUDA_ERROR_ILLEGAL_ADDRESS"),
    ],
)
def test_an_engine_that_fails_is_not_written(machine, build, tmp_path, fault, words):
    machine.has(90, full=NEW).faults[PLUGIN] = fault
    assert build("--target", "plugin").is_refusal(words, status=3 if fault == "does not build" else 1)
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]


@pytest.mark.parametrize(
    ("options", "forms"),
    [
        ({}, set()),
        ({"target": "fastest"}, set()),
        ({"target": "fastest", "quantize": "int8"}, set()),
        ({"target": "fastest", "jit": True}, {"jit"}),
        ({"jit": True}, {"jit"}),
        ({"target": "plugin"}, {"aot"}),
    ],
)
def test_plugins_are_embedded_only_on_request(machine, source, tmp_path, monkeypatch, options, forms):
    machine.has(90, full=NEW).seconds = {PLUGIN: 0.1}
    monkeypatch.setattr("trtfuse.runtime.backends.trt.register_plugins", lambda op_types: None)
    report = trtfuse.build(source, tmp_path / "e", batch="1:2:4", seq="1:8:16", **options).report
    assert set(report.engine["plugins"].values()) == forms
    assert any(plan.job.plugins for plan in machine.plans.values()) == bool(forms)


def test_when_every_engine_is_wrong_the_earlier_one_stays(machine, build, tmp_path):
    machine.has(90, full=NEW).faults = {PACKED_ATTENTION: "does not build", NATIVE: "is wrong"}
    (tmp_path / "e").write_text("earlier")
    outcome = build("--varlen", "packed", "--precision", "fp16")
    assert outcome.is_refusal("in the native engine", f"no tactic for the {PACKED_ATTENTION}", status=1)
    assert (tmp_path / "e").read_text() == "earlier"


def test_an_engine_that_kills_its_process_does_not_kill_the_build(machine, build, monkeypatch):
    machine.has(90, full=NEW)
    workers = [engine_trials.Worker, engine_trials.Worker]
    workers.append(lambda _: Worker([sys.executable, "-c", "import os; os.kill(os.getpid(), 9)"]))
    monkeypatch.setattr(engine_trials, "Worker", lambda command: workers.pop()(command))
    assert (build("--varlen", "packed").status, build.report["built"]) == (0, NATIVE)
    assert "its process was killed" in build.report["notes"][0]


def test_the_real_child_reports_what_it_cannot_load(tmp_path):
    with pytest.raises(trtfuse.Error, match="writes beside the engine"), engine_trials.trials_in_child(tmp_path / "e"):
        pass


@pytest.mark.parametrize(("invalidity", "words"), [(32, "it is damaged"), (4, "driver is too old")])
def test_an_engine_for_this_gpu_that_does_not_load_is_not_written(machine, build, tmp_path, invalidity, words):
    machine.has(89).invalidity = invalidity
    (tmp_path / "e").write_text("earlier")
    assert build().is_refusal(words, "--no-verify", status=3)
    assert (tmp_path / "e").read_text() == "earlier"


def test_an_engine_for_another_gpu_is_written_and_not_called_verified(machine, build):
    machine.has(89)
    status, out, _ = build("--gpu", "sm_86")
    assert (status, build.report["verification"]["ran"]) == (0, "graph")
    assert "Not run   the engine itself" in out
    assert "not for this machine's GPU" in build.report["notes"][0]


@pytest.mark.parametrize("kernels", ["fallback", "specialized"])
def test_both_kinds_of_rtx_kernels_must_be_right(machine, build, kernels):
    machine.has(89).faults[NATIVE] = f"is wrong in {kernels} kernels"
    assert build().is_refusal(f"TensorRT-RTX's {kernels} kernels", status=1)


@pytest.mark.parametrize(
    ("arch", "full", "hidden", "distribution", "gpus", "words"),
    [
        (89, "10.8.0", None, "tensorrt_rtx", [80, 86, 89, 120, 121], "TensorRT 10.8.0 is too old"),
        (90, "11.0.0", None, "tensorrt", [90], "NumPy below 2.4"),
        (90, NEW, "triton", "tensorrt", [90], "plugins need Triton"),
        (75, NEW, None, "tensorrt", [75], "this GPU is sm_75"),
        (75, None, None, "tensorrt_rtx", [75], None),
        (90, None, None, "tensorrt_rtx", [80, 86, 89, 120, 121], "install full TensorRT"),
    ],
)
def test_what_the_machine_lacks(machine, source, tmp_path, monkeypatch, arch, full, hidden, distribution, gpus, words):
    machine.has(arch, full=full)
    monkeypatch.setattr("numpy.__version__", "2.4.0")
    if hidden:
        monkeypatch.setitem(sys.modules, hidden, None)
    report = trtfuse.build(source, tmp_path / "e", verify=False).report
    assert (report.target, machine.plan.job.distribution, machine.plan.job.gpus) == ("native", distribution, gpus)
    is_full = distribution == "tensorrt"
    assert words in report.notes[0] if words and not is_full else not report.notes
    with pytest.raises(trtfuse.Error, match=words if is_full else "plugins need full TensorRT"):
        trtfuse.build(source, tmp_path / "e", target="plugin")


def test_a_tensorrt_that_is_too_old_and_alone(machine, build):
    machine.has(89, full="10.8.0", rtx=False)
    assert build().is_refusal("10.8.0 is too old", "install TensorRT")


@pytest.mark.parametrize("changes", [{}, {"band": "causal", "head_size": 12, "head": "mean"}])
def test_packed_attention_has_no_padding_around_it(machine, tmp_path, changes):
    machine.has(90, full="11.1.0")
    source = encoder(**changes)
    report = trtfuse.build(source, tmp_path / "e", "fp16", "packed", "native").report
    assert (report.built, report.verification.ran, report.engine["pads_again"]) == (PACKED_ATTENTION, "engine", False)
    assert [ops(machine.plan.model.proto)[op] for op in ("TRT_Attention", "Attention")] == [1, 0]
    inputs, real = feed(source)
    ((name, want),) = run(source, inputs).items()
    with trtfuse.load(tmp_path / "e") as session:
        assert_close(session.run(inputs)[name], want * real[..., None] if want.ndim == 3 else want, 2e-2)


@pytest.mark.parametrize(
    ("full", "changes", "options"),
    [
        ("11.0.0", {}, {}),
        (None, {}, {}),
        (NEW, {}, {"verify": False}),
        (NEW, {}, {"precision": "fp32"}),
        (NEW, {"band": "window"}, {}),
        (NEW, {"relative": True}, {}),
    ],
)
def test_where_packed_attention_must_not_be_tried(machine, tmp_path, full, changes, options):
    machine.has(89, full=full)
    trtfuse.build(encoder(**changes), tmp_path / "e", varlen="packed", target="native", **options)
    assert [plan.name for plan in machine.plans.values()] == [NATIVE]


@pytest.mark.parametrize("fault", ["does not build", "is wrong"])
def test_packed_attention_falls_back_to_padding(machine, build, fault):
    machine.has(90, full=NEW).faults[PACKED_ATTENTION] = fault
    assert (build("--varlen", "packed", "--target", "native").status, build.report["built"]) == (0, NATIVE)
    assert f"fell back from the {PACKED_ATTENTION}" in build.report["notes"][0]


def test_a_key_mask_falls_back_to_a_full_one(machine, build):
    machine.has(89).faults[NATIVE] = ["is wrong", None]
    assert build().status == 0
    assert "[batch, 1, seq, seq] mask" in build.report["notes"][0]
    for plan, is_expanded in zip(machine.plans.values(), (False, True), strict=True):
        producers = {node.output[0]: node.op_type for node in plan.model.proto.graph.node}
        (attention,) = (node for node in plan.model.proto.graph.node if node.op_type == "Attention")
        assert (producers[attention.input[3]] == "Expand") == is_expanded


@pytest.mark.parametrize(
    ("varlen", "seconds", "winner"),
    [
        ("off", {NATIVE: 0.5}, NATIVE),
        ("off", {PLAIN: 0.5}, PLAIN),
        ("packed", {PLAIN: 0.25, PACKED_ATTENTION: 0.5}, PACKED_ATTENTION),
    ],
)
def test_the_fastest_with_the_same_inputs_wins(machine, build, source, tmp_path, varlen, seconds, winner):
    machine.has(90, full=NEW).seconds = seconds
    status, out, _ = build("--target", "fastest", "--varlen", varlen, "--batch", "1:2:4", "--seq", "1:8:16")
    assert (status, written(machine, tmp_path).name, build.report["built"]) == (0, winner, winner)
    speedups = {row["name"]: row["speedup"] for row in build.report["race"]["results"]}
    names = [PLAIN, NATIVE, *([PACKED_ATTENTION] if varlen == "packed" else [])]
    assert speedups == {name: seconds.get(PLAIN, 1) / seconds.get(name, 1) for name in names}
    assert all(name in out for name in names)
    assert ("--varlen off lets it win" in out) == (varlen == "packed")
    plain = next(plan for plan in machine.plans.values() if plan.name == PLAIN)
    assert [ops(plain.model.proto)[op] for op in ("Softmax", "Attention")] == [1, 0]
    assert plain.runs[-1] == (0, (2, 16), (2, 16))  # the usual 2x8, in its bucket
    assert trtfuse.verify(source, tmp_path / "e").ran == "engine"


def test_a_fast_engine_that_is_wrong_does_not_race(machine, build, source, tmp_path):
    machine.has(90, full=NEW).faults[PLAIN] = "is wrong"
    machine.seconds = {PLAIN: 0.1, NATIVE: 0.5}
    inputs, _ = feed(onnx.load(source), [33, 20], 33)
    rows = [{name: value[row].tolist() for name, value in inputs.items()} for row in range(2)]
    (tmp_path / "samples.jsonl").write_text("\n".join(map(json.dumps, rows)))
    status, out, _ = build("--target", "fastest", "--samples", "samples.jsonl")
    assert (status, build.report["built"]) == (0, NATIVE)
    assert "Left out: plain engine, since verification failed" in out
    assert written(machine, tmp_path).runs[-1] == (0, (2, 40 + 8), (2, 40 + 8))


def test_fastest_needs_a_gpu_that_the_engines_run_on(machine, build):
    machine.has()
    assert build("--target", "fastest").is_refusal("no GPU")
    machine.has(90)
    assert build("--target", "fastest").is_refusal("install full TensorRT")
    assert not machine.plans


def test_bench_races_the_same_engines(machine, cli, source, tmp_path):
    machine.has(89).seconds = {NATIVE: 0.5}
    assert cli("bench", source, "--varlen", "packed", "--runs", "8", "--report", "bench.json").status == 0
    results = json.loads((tmp_path / "bench.json").read_text())["results"]
    assert [(row["name"], row["speedup"]) for row in results] == [(PLAIN, 1), (NATIVE, 2)]
