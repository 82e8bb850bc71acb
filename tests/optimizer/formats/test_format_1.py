"""Files that two commits wrote in format 1, with the outputs that those commits gave. They are never written again.

`tests/data/format-1/write.py` made them. The engines themselves are not kept, so a stand-in runs under their metadata.
"""

import json
import re
import runpy
import shutil

import numpy as np
import onnx
import pytest

import trtfuse
from tests.support import DATA
from tests.support.stand_ins.server import install, request, started

STORED = DATA / "format-1"
COMMITS = ["2ba0a4c", "bea1d31"]
ENCODER, EMBEDDER, RERANKER = (STORED / "sources" / name for name in ("encoder.onnx", "embedder", "reranker"))
SOURCES = {"first-token.onnx": RERANKER / "model.onnx", "embedder.onnx": EMBEDDER, "reranker.onnx": RERANKER}
FUSED = sorted(path for commit in COMMITS for path in (STORED / commit).glob("*.onnx"))
REPOSITORIES = [STORED / "2ba0a4c/repository", STORED / "bea1d31/repository", STORED / "bea1d31/text-repository"]
# The last bits depend on the CPU, and in half precision or 8 bits they can move a value by one step.
TOLERANCES = {"fp16.onnx": 5e-3, "int8.onnx": 2e-2}


def each(paths):
    return pytest.mark.parametrize("path", paths, ids=[f"{path.parent.name}/{path.name}" for path in paths])


def calls_of(path):
    return json.loads((path.parent / "calls.json").read_text())[path.name]


def assert_outputs(got, want, tolerance=1e-5):
    if isinstance(want, dict):
        assert list(got) == list(want)
        for name in want:
            assert_outputs(got[name], want[name], tolerance)
    else:
        assert got.shape == np.shape(want)
        assert abs(got - want).max() <= tolerance * np.abs(want).max()


def assert_answers_as(path, model, runtime=None):
    """`model` gives the outputs that were recorded for the file at `path`."""
    with trtfuse.load(model, runtime) as session:
        for call in calls_of(path):
            got = getattr(session, call["method"])(**call["arguments"])
            assert_outputs(got, call["outputs"], TOLERANCES.get(path.name, 1e-5))


def test_every_file_with_recorded_outputs_is_there():
    recorded = {STORED / c / name for c in COMMITS for name in json.loads((STORED / c / "calls.json").read_text())}
    assert recorded == {*FUSED, *REPOSITORIES}


@each(FUSED)
def test_a_fused_file_gives_the_outputs_that_it_gave(path):
    assert_answers_as(path, path)


@each([STORED / commit / "packed.onnx" for commit in COMMITS])
def test_the_kernels_run_a_fused_file(path):
    assert_answers_as(path, path, "kernels")


@each(FUSED)
def test_a_fused_file_verifies_against_its_source(path):
    assert trtfuse.verify(SOURCES.get(path.name, ENCODER), path).trials


@each(FUSED)
def test_a_fused_file_can_be_optimized_again(path):
    result = trtfuse.optimize(path, verify=False)
    assert_answers_as(path, result)
    before, after = (json.loads(model.metadata_props[0].value) for model in (onnx.load(path), result.model))
    assert (before["format"], after["format"]) == (1, 2)
    for key in ("precision", "varlen", "pooling", "quantize", "losses"):
        assert after[key] == before.get(key)
    assert (after["assumes"] is None) == ("assumes" not in before)


@each([STORED / commit / "padded.onnx" for commit in COMMITS])
def test_a_fused_file_can_be_taken_further(path):
    report = trtfuse.optimize(path, "fp16", "packed", "native").report
    assert (report.precision, report.varlen, report.target) == ("fp16", "packed", "native")


@pytest.mark.parametrize(
    ("engine", "graph"),
    [
        ("2ba0a4c/native.plan", "2ba0a4c/native.onnx"),
        ("bea1d31/native.plan", "bea1d31/native.onnx"),
        ("bea1d31/embedder.plan", "bea1d31/embedder.onnx"),
    ],
)
def test_an_engine_builds_from_a_fused_file_and_runs_under_its_stored_metadata(machine, tmp_path, engine, graph):
    machine.has(89)
    built = trtfuse.build(STORED / graph, tmp_path / "e", "fp32", verify=False).report.engine
    assert_answers_as(STORED / graph, tmp_path / "e")
    of_the_stand_in = {key: built[key] for key in ("bytes", "sha256", "tensorrt")}
    (tmp_path / "e.json").write_text(json.dumps(json.loads((STORED / f"{engine}.json").read_text()) | of_the_stand_in))
    assert_answers_as(STORED / graph, tmp_path / "e")


@pytest.mark.parametrize("commit", COMMITS)
def test_a_counts_file_holds_for_the_source_and_for_the_fused_file(commit):
    counts = STORED / commit / "counts.json"
    for model in (ENCODER, STORED / commit / "padded.onnx"):
        assert trtfuse.check(model, counts, verify=False).counts == json.loads(counts.read_text())


@each(REPOSITORIES)
def test_the_backend_serves_a_repository(path, monkeypatch):
    (folder,), (call,) = path.iterdir(), calls_of(path)
    install(monkeypatch)
    model = runpy.run_path(str(folder / "1/model.py"))["TritonPythonModel"]()
    (file,) = re.findall(r'string_value: "(.*?)"', (folder / "config.pbtxt").read_text())
    if call["method"] == "embed":
        inputs = {"text": np.array([[text.encode()] for text in call["arguments"]["texts"]], object)}
        want = {"sentence_embedding": call["outputs"]}
    else:
        inputs, want = {name: np.array(rows) for name, rows in call["arguments"]["inputs"].items()}, call["outputs"]
    with started(model, folder, file):
        (response,) = model.execute([request(**inputs)])
    assert_outputs(response.outputs, want)


@each(REPOSITORIES)
def test_deploy_writes_over_a_repository(path, tmp_path):
    (folder,) = shutil.copytree(path, tmp_path / "models").iterdir()
    source, pooling = (EMBEDDER, "mean") if folder.name == "embedder" else (ENCODER, None)
    result = trtfuse.deploy(source, folder.parent, name=folder.name, pooling=pooling, verify=False)
    assert onnx.load(folder / "1/fused.onnx") == result.model
    assert_answers_as(path, folder / "1/fused.onnx")


def keys_in(value, path=()):
    if isinstance(value, list):
        return {key for item in value for key in keys_in(item, path)}
    if isinstance(value, dict):
        return {key for name, item in value.items() for key in {(*path, name), *keys_in(item, (*path, name))}}
    return set()


@pytest.mark.parametrize(
    ("name", "source", "options"),
    [
        ("fp16.onnx", ENCODER, {"precision": "fp16", "varlen": "packed"}),
        ("int8.onnx", ENCODER, {"quantize": "int8"}),
        ("embedder.onnx", EMBEDDER, {"pooling": "mean", "varlen": "packed"}),
        ("native.plan", ENCODER, {"precision": "fp32", "varlen": "packed", "gpus": ["sm_89"]}),
    ],
)
def test_a_report_keeps_every_key(machine, tmp_path, name, source, options):
    machine.has()
    is_engine = "gpus" in options
    result = trtfuse.build(source, tmp_path / "e", **options) if is_engine else trtfuse.optimize(source, **options)
    stored = [json.loads(path.read_text()) for path in STORED.glob(f"*/{name}.report.json")]
    assert stored
    assert keys_in(stored) <= keys_in(result.report.to_dict())
