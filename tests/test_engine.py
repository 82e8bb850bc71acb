"""A session over an engine. The first tests use stand-ins; the last needs TensorRT and a GPU."""

import importlib.util
import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import trtfuse
from tests import stand_ins
from tests.compare import assert_close, packed, run
from tests.encoders import encoder, feed
from tests.test_session import INPUTS, PACKED, REAL, SOURCE, WANT
from trtfuse import api, builder
from trtfuse.engine_metadata import read_engine_metadata
from trtfuse.runtimes import engine as engine_module

pytest.importorskip("cuda.bindings")


@pytest.fixture
def opened(monkeypatch, tmp_path):
    def make(varlen="packed", source=SOURCE, **sizes):
        stand_ins.install_builder(monkeypatch, builder.FULL)
        result = trtfuse.build(source, tmp_path / "e", "fp32", varlen, verify=False, **sizes)
        engine = stand_ins.install(monkeypatch, api.light_model(result), read_engine_metadata(tmp_path / "e"))
        sessions.append(trtfuse.load(tmp_path / "e"))
        return sessions[-1], engine

    sessions = []
    yield make
    for session in sessions:
        session.close()


def assert_right(session, lengths, seq=None):
    inputs, real = feed(SOURCE, lengths, seq or max(lengths))
    got, want = session.run(inputs), run(SOURCE, inputs)
    assert_close(got["total"][real], want["total"][real])
    assert_close(got["pooled"], want["pooled"])


@pytest.mark.parametrize("varlen", ["off", "inside", "packed"])
def test_drawn_batches_are_split_rounded_and_put_back(opened, varlen):
    session, engine = opened(varlen, batch="2:4:6", seq="3:8:40")
    rng = np.random.default_rng(0)
    for _ in range(15):
        assert_right(session, rng.integers(1, rng.integers(2, 41), rng.integers(1, 15)).tolist())
    assert len(engine.runs) > 15


def test_a_batch_is_split_by_its_tokens(opened):
    session, engine = opened(batch="1:8:32", tokens="1:16:32")
    assert_right(session, [20, 12, 1, 30, 32])
    assert [tokens for _, (tokens,), *_ in engine.runs] == [32, 32, 32]


def test_each_call_takes_the_nearest_profile_that_fits(opened):
    session, engine = opened(seq=["1:4:16", "1:40:48"], batch="1:1:2")
    for length in (3, 20, 16, 5):
        assert_right(session, [length])
    assert [profile for profile, *_ in engine.runs] == [0, 1, 1, 0]


def test_lengths_share_buckets_and_replay_graphs(opened):
    session, engine = opened()
    for length in (*range(1, 49), 3, 3, 3):
        assert_right(session, [length])
    assert len(set(engine.runs)) == 3
    assert engine.driver.calls.count("cuGraphLaunch") >= 45
    session.close()
    assert not engine.driver.blocks
    assert not engine.driver.graphs


def test_contexts_are_bounded(opened, monkeypatch):
    monkeypatch.setattr(engine_module, "MAX_CONTEXTS", 2)
    session, engine = opened()
    for length in (40, 40, 20, 20, 5, 5, 40, 40):
        assert_right(session, [length])
    assert len(engine.driver.graphs) == 2


def test_a_model_that_padding_changes_is_never_padded(opened):
    source = encoder(head="unmasked mean")
    session, _ = opened("off", source)
    assert_close(session.run(INPUTS)["pooled"], run(source, INPUTS)["pooled"])


def test_a_shape_outside_every_profile(opened):
    session, _ = opened(seq=["1:4:8", "1:9:16"])
    with pytest.raises(trtfuse.Error, match=r"'ids' has seq 17.* 1 to 8 or 1 to 16"):
        session.run({"ids": [[1] * 17]})


def test_gpu_arrays_go_in_and_are_computed_into(opened):
    session, engine = opened()
    inputs = {name: engine.driver.array(value)[0] for name, value in PACKED.items()}
    for _ in range(3):
        total, host = engine.driver.array(np.zeros((16, 32), "f"))
        engine.driver.calls.clear()
        assert session.run(inputs, out={"total": total})["total"] is total
        assert_close(host, WANT["total"][REAL])
        assert engine.driver.calls.count("cuMemcpyAsync") == len(inputs) + 1  # and none for "total"


@pytest.mark.parametrize("on_gpu", [False, True])
def test_parts_are_written_into_one_buffer(opened, on_gpu):
    session, engine = opened(batch="1:1:2")
    want = {"total": WANT["total"][REAL], "pooled": WANT["pooled"]}
    pairs = {n: engine.driver.array(x * 0) if on_gpu else [x * 0] * 2 for n, x in want.items()}
    session.run(packed(INPUTS, REAL), out={name: given for name, (given, _) in pairs.items()})
    for name, (_, host) in pairs.items():
        assert_close(host, want[name])


def test_threads(opened):
    session, _ = opened()
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda length: assert_right(session, [length, 2]), range(1, 40)))


def test_verify_runs_the_engine(opened, tmp_path):
    opened(batch="1:2:4")
    assert trtfuse.verify(SOURCE, tmp_path / "e").ran == "engine"
    with pytest.raises(trtfuse.CheckFailed, match="'pooled'"):
        trtfuse.verify(encoder(mutation="sum out", head="mean", gain=2), tmp_path / "e")


def test_an_engine_that_cannot_run_here_names_both_sides(tmp_path):
    trt = pytest.importorskip("tensorrt_rtx")
    path, sidecar = tmp_path / "e", tmp_path / "e.json"
    trtfuse.build(SOURCE, path, gpus=[89], verify=False)
    fields, plan = json.loads(sidecar.read_text()), path.read_bytes()
    for change, words in (
        (
            {"tensorrt": {"flavour": "tensorrt_rtx", "version": "0.1"}},
            f"RTX 0.1, .* has TensorRT-RTX {trt.__version__}",
        ),
        ({"tensorrt": {"flavour": "tensorrt", "version": "0.1"}}, "by TensorRT 0.1, and this machine has TensorRT"),
        ({"format": 2}, "format 2, and this version reads 1"),
        ({"profiles": None, "inputs": 5}, "not an engine's metadata"),
        ({"sha256": "0" * 64}, "has SHA-256"),
    ):
        sidecar.write_text(json.dumps(fields | change))
        with pytest.raises(trtfuse.Error, match=words):
            trtfuse.load(path)
    path.write_bytes(plan[:100])
    with pytest.raises(trtfuse.Error, match=f"truncated: it has 100 bytes, and e.json records {len(plan)}"):
        trtfuse.load(path)
    sidecar.unlink()
    with pytest.raises(trtfuse.Error, match="writes beside the engine"):
        trtfuse.load(path)


@pytest.mark.parametrize("module", ["tensorrt_rtx", "tensorrt_lean"])
def test_every_name_that_we_call_is_in_nvidias_bindings(module):
    trt, text = pytest.importorskip(module), Path(engine_module.__file__).read_text()
    owners = {"context": trt.IExecutionContext, "_engine": trt.ICudaEngine, "_runtime": trt.Runtime, "trt": trt}
    used = re.findall(r"(context|_engine|_runtime|trt|config)\.(\w+)", text)
    missing = {name for owner, name in used if not hasattr(owners.get(owner, trt.IRuntimeConfig), name)}
    assert len(used) > 15
    assert missing == (set() if module == "tensorrt_rtx" else {"cuda_graph_strategy", "CudaGraphStrategy"})


@pytest.mark.skipif(not builder.flavour_that_runs(), reason="needs TensorRT and a GPU")
@pytest.mark.parametrize("varlen", ["off", "inside", "packed"])
@pytest.mark.parametrize(("target", "jit"), [("native", False), ("plugin", False), ("plugin", True)])
def test_a_real_engine_matches_its_source(tmp_path, target, jit, varlen):
    if (target == "plugin" or varlen == "inside") and not importlib.util.find_spec(builder.FULL):
        pytest.skip("needs full TensorRT")
    trtfuse.build(SOURCE, tmp_path / "e", "fp16", varlen, target, jit=jit, timing_cache=tmp_path / "timings")
    assert trtfuse.verify(SOURCE, tmp_path / "e").ran == "engine"
    with trtfuse.load(tmp_path / "e") as session:
        for _ in range(3):  # the last is a replay
            assert_close(session.run(INPUTS)["pooled"], WANT["pooled"], 2e-2)
