"""Repositories and batching. `serve_check.py` tries the real server."""

import numpy as np
import onnx
import pytest
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

import trtfuse
from tests.compare import assert_close, run
from tests.encoders import encoder, feed
from tests.stand_ins import install_builder
from tests.test_session import INPUTS, SOURCE, WANT
from trtfuse import builder
from trtfuse.metadata import read_metadata
from trtfuse.serving import repository
from trtfuse.serving.batching import answer


def config(folder):
    return text_format.Parse((folder / "config.pbtxt").read_text(), model_config_pb2.ModelConfig())


@pytest.fixture
def deploy(cli, tmp_path, monkeypatch):
    def run(*flags, model=SOURCE, flavour=None):
        monkeypatch.setattr(repository, "flavour_that_runs", lambda: flavour)
        run.jobs = install_builder(monkeypatch, flavour)
        onnx.save(model, tmp_path / "my model.onnx")
        return cli("deploy", "my model.onnx", "-o", "models", *flags)

    return run


def test_the_python_backend_takes_ragged_requests(deploy, tmp_path):
    assert deploy("--batch", "1:4:16").status == 0
    found = config(tmp_path / "models/my_model")
    assert (found.backend, found.max_batch_size, found.HasField("dynamic_batching")) == ("python", 16, True)
    assert [(t.name, t.dims, t.allow_ragged_batch, t.optional) for t in found.input] == [
        ("ids", [-1], True, False),
        ("mask", [-1], True, True),
    ]
    assert [(t.name, t.dims) for t in found.output] == [("total", [-1, 32]), ("pooled", [32])]
    assert_close(trtfuse.load(tmp_path / "models/my_model/1/fused.onnx").run(INPUTS)["pooled"], WANT["pooled"])


def test_the_tensorrt_backend_never_merges_the_rows_of_a_request(deploy, tmp_path):
    assert deploy("--batch", "2:4:16", "--name", "m", flavour=builder.FULL).status == 0
    front, inner = config(tmp_path / "models/m"), config(tmp_path / "models/m_internal")
    assert (front.platform, front.max_batch_size) == ("ensemble", 1)
    assert front.ensemble_scheduling.step[0].model_name == inner.name
    assert (inner.backend, inner.max_batch_size, inner.input[0].allow_ragged_batch) == ("tensorrt", 16, True)
    assert {one.target_name[0]: model_config_pb2.BatchInput.Kind.Name(one.kind) for one in inner.batch_input} == {
        "cu_seqlens": "BATCH_ACCUMULATED_ELEMENT_COUNT_WITH_ZERO",
        "max_seqlen": "BATCH_MAX_ELEMENT_COUNT_AS_SHAPE",
    }
    assert [one.target_name for one in inner.batch_output] == [["total"]]
    assert (tmp_path / "models/m_internal/1/model.plan").exists()
    (profile,) = deploy.jobs[0].profiles
    assert (profile["ids"][::2], profile["cu_seqlens"][::2]) == ([[1], [16 * 48]], [[2], [17]])

    assert deploy("--name", "m").status == 0
    assert [path.name for path in (tmp_path / "models").iterdir()] == ["m"]


def test_a_model_that_cannot_be_packed_is_served_padded(deploy, tmp_path):
    assert deploy(model=encoder(head="unmasked mean"), flavour=builder.FULL).status == 0
    assert not any(tensor.allow_ragged_batch for tensor in config(tmp_path / "models/my_model").input)
    assert deploy("--varlen", "packed", model=encoder(head="unmasked mean")).is_refusal("ReduceMean")


def test_refusals_leave_the_repository_alone(deploy, tmp_path):
    (tmp_path / "models/theirs").mkdir(parents=True)
    (tmp_path / "models/theirs/config.pbtxt").write_text("mine")
    assert deploy("--name", "theirs").is_refusal("did not write")
    assert deploy("--name", "../up").is_refusal("must be letters")
    assert deploy("--backend", "tensorrt").is_refusal("--backend python")
    assert deploy("--seq", "1:8:99").is_refusal("48 positions")
    assert [path.name for path in (tmp_path / "models").rglob("*")] == ["theirs", "config.pbtxt"]


@pytest.mark.parametrize(("varlen", "runs"), [("packed", 1), ("off", 2)])
def test_requests_run_together_and_a_bad_one_fails_alone(varlen, runs, tmp_path, deploy, monkeypatch):
    deploy("--varlen", varlen)
    path = tmp_path / "models/my_model/1/fused.onnx"
    session, calls = trtfuse.load(path), []
    monkeypatch.setattr(session, "run", lambda inputs, run=session.run: calls.append(1) or run(inputs))
    good = [feed(SOURCE, lengths, seq) for lengths, seq in (([3], 3), ([7, 2], 7), ([1], 3))]
    bad = {"ids": np.array([[99]]), "mask": np.array([[1]])}
    failure, *answers = answer(
        session, read_metadata(onnx.load(path)).interface, [bad, *(inputs for inputs, _ in good)]
    )
    assert "holds 99" in str(failure)
    assert len(calls) == runs
    for (inputs, real), got in zip(good, answers, strict=True):
        want = run(SOURCE, inputs)
        assert_close(got["total"][real], want["total"][real])
        assert_close(got["pooled"], want["pooled"])
