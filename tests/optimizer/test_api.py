"""The public functions: their documentation, their settings, and what they take."""

import dataclasses
import inspect
import json
import logging
import re

import numpy as np
import onnx
import pytest

import trtfuse
from tests.support.compare import assert_close, graph, ops
from tests.support.encoders import encoder
from tests.support.examples import COUNTS, INPUTS, SOURCE, WANT
from trtfuse.cli.commands import app
from trtfuse.options import Settings
from trtfuse.serving.http.options import ServerOptions

pytestmark = pytest.mark.usefixtures("fused_once")

FUNCTIONS = [function for name in trtfuse.__all__ if inspect.isfunction(function := getattr(trtfuse, name))]
SETTINGS = {field.name for field in dataclasses.fields(Settings)}
# Arguments that say what to work on or where to write, and so are not settings.
OPERANDS = {"model", "source", "result", "output", "expect", "update", "name", "backend", "runtime"}


@pytest.mark.parametrize("function", [*FUNCTIONS, trtfuse.Session.run, trtfuse.Result.save, trtfuse.Report.save])
def test_every_argument_is_documented(function):
    documented = ", ".join(
        re.findall(r"^    ([\w, ]+): ", inspect.getdoc(function).partition("Args:")[2], re.MULTILINE)
    )
    assert set(inspect.signature(function).parameters) - {"self"} <= set(documented.split(", "))


def test_no_argument_is_lost_on_its_way_to_the_settings():
    """`Settings.from_arguments` ignores a name that it does not know."""
    for function in (trtfuse.optimize, trtfuse.build, trtfuse.check, trtfuse.deploy, trtfuse.explain):
        assert set(inspect.signature(function).parameters) <= SETTINGS | OPERANDS
    for command in app.registered_commands:
        own = {"no_verify", "verbose", "report", "html", "runs"}
        if command.callback.__name__ == "embed":
            own |= {"texts", "field", "prompt", "prompt_name", "dimensions", "device", "threads"}
        if command.callback.__name__ == "serve":
            own |= {"dtype", "cache_tokens", "device", "threads", *ServerOptions.__dataclass_fields__}
        assert set(inspect.signature(command.callback).parameters) <= SETTINGS | OPERANDS | own


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"target": "fastest"}, "target must be one of plugin, native"),
        ({"varlen": "ragged"}, "varlen must be one of"),
        ({"target": "native", "jit": True}, "needs the plugin target"),
    ],
)
def test_bad_settings(arguments, words):
    with pytest.raises(trtfuse.Error, match=words):
        trtfuse.optimize(SOURCE, **arguments)


@pytest.mark.parametrize(("gpus", "wanted"), [(89, [89]), ("sm_89", [89]), (np.array([89, 80]), [80, 89])])
def test_the_forms_of_gpus(machine, tmp_path, gpus, wanted):
    machine.has()
    trtfuse.build(SOURCE, tmp_path / "e", "fp32", gpus=gpus, verify=False)
    assert machine.plan.job.gpus == wanted


def test_a_result_can_be_loaded_verified_and_built(machine, tmp_path):
    machine.has()
    result = trtfuse.optimize(SOURCE, varlen="packed", verify=False)
    assert_close(trtfuse.load(result).run(INPUTS)["pooled"], WANT["pooled"])
    assert trtfuse.verify(SOURCE, result).ran == "graph"
    with pytest.raises(trtfuse.CheckFailed):
        trtfuse.verify(encoder(mutation="sum out", head="mean", gain=2), result)
    built = trtfuse.build(result, tmp_path / "e")
    assert (built.report.varlen, built.report.precision, built.engine_path) == ("packed", "fp16", tmp_path / "e")
    assert trtfuse.verify(SOURCE, built).ran == "graph"
    with pytest.raises(trtfuse.Unsupported, match="needs an NVIDIA GPU"):
        trtfuse.load(built, "tensorrt")


def test_edits_to_a_results_model_count():
    result = trtfuse.optimize(SOURCE, verify=False)
    weight = next(tensor for tensor in result.model.graph.initializer if list(tensor.dims) == [32, 64])
    weight.CopyFrom(onnx.numpy_helper.from_array(2 * onnx.numpy_helper.to_array(weight), weight.name))
    with pytest.raises(trtfuse.CheckFailed):
        trtfuse.verify(SOURCE, result)


def test_a_built_result_runs_its_engine_on_a_gpu_that_it_is_for(machine, tmp_path):
    machine.has(89, 90)
    result = trtfuse.build(SOURCE, tmp_path / "e", "fp32", verify=False)
    assert trtfuse.verify(SOURCE, result).ran == "engine"
    with trtfuse.load(result) as session:
        assert session.runs_on.startswith("TensorRT-RTX")
    assert trtfuse.verify(SOURCE, result, "onnxruntime").ran == "graph"
    machine.has(90)
    assert trtfuse.verify(SOURCE, result).ran == "graph"
    machine.has(89)
    trtfuse.build(encoder(), tmp_path / "e", "fp32", verify=False)
    with pytest.raises(trtfuse.Error, match="was replaced after this result was built"):
        trtfuse.load(result)


def test_explain_gives_what_the_command_prints(cli, source):
    explanation = trtfuse.explain(source)
    assert f"{explanation}\n" == cli("explain", source).out
    assert [layer.title for layer in explanation.layers] == ["Embedding", "Layer 1"]
    assert explanation.report.counts == COUNTS
    assert trtfuse.explain(source, skip="skip-norm").report.counts["SkipNorm"] == 0


def test_a_miss_has_its_cause_and_its_advice_apart():
    report = trtfuse.explain(encoder(mutation="probabilities out")).report
    (stored,) = json.loads(json.dumps(report.to_dict()))["missed"]
    assert stored["cause"] == "its probabilities are an output or have another reader"
    assert stored["advice"] == "export without attention outputs"
    assert stored["reason"] == f"{stored['cause']}; {stored['advice']}"


def test_a_semicolon_in_a_nodes_name_does_not_become_advice():
    body = "s = Add(x, r)  t = Abs(s)  y = LayerNormalization(t, g)"
    source = graph(f"(float[b, 8] x, float[b, 8] r) => (float[b, 8] y) {{{body}}}", g=(8,))
    source.graph.node[1].name = "first; second"
    (miss,) = trtfuse.explain(source).report.missed
    assert miss.cause.endswith("'first; second'")
    assert miss.advice.startswith("change the model")


def test_a_decline_that_is_no_miss_is_logged(caplog):
    body = "moved = Add(x, shift)  [norm] y = LayerNormalization(moved, gamma)"
    source = graph(f"(float[b, s, 16] x) => (float[b, s, 16] y) {{{body}}}", shift=(16,), gamma=(16,))
    with caplog.at_level(logging.DEBUG, "trtfuse"):
        result = trtfuse.optimize(source, verify=False)
    assert (result.report.missed, ops(result.model)["LayerNormalization"]) == ([], 1)
    assert "declined LayerNormalization node 'norm': " in caplog.text
    assert "is broadcast, so it is no residual" in caplog.text
