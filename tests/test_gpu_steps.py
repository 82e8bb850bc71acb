"""Every step of `make gpu` and `make tune` but the timing, on PyTorch's CPU device with the kernels interpreted."""

import contextlib
import json
from types import SimpleNamespace

import numpy as np
import pytest

pytest.importorskip("torch")
pytest.importorskip("transformers")

import torch

import trtfuse
from benchmarks.gpu import tune
from benchmarks.gpu.__main__ import main
from benchmarks.gpu.cases import attention_case
from benchmarks.gpu.large_tiles import LARGE, large_launch
from benchmarks.gpu.race import OURS, race, speedup
from tests.compare import assert_close, graph, run
from tests.encoders import draw, encoder, feed
from trtfuse.formats.metadata import read_metadata
from trtfuse.plugins.launch.driver import launch_op, use_device
from trtfuse.plugins.ops.attention import FusedAttention
from trtfuse.plugins.ops.tiles import Key, Tile
from trtfuse.result import light_model
from trtfuse.runtime.backends import kernels_torch as torch_graph
from trtfuse.runtime.backends.kernels_torch import TorchKernels


def test_the_whole_run_at_toy_sizes(tmp_path):
    assert main(["--toy", "--no-checkpoint", "--output", str(tmp_path / "gpu.json")]) == 0
    report = json.loads((tmp_path / "gpu.json").read_text())
    assert not any(row["faults"] for row in report["correctness"])
    assert all(OURS in row["microseconds"] for key in ("attention", "norms", "models") for row in report[key])
    assert [(len(row["microseconds"]), row["failed"]) for row in report["large_tiles"]] == [(1 + len(LARGE), {})]
    assert all(row["error"] < 1e-2 and not row["failed"] for row in report["models"])


def test_a_large_tile_opts_in_to_its_shared_memory(machine):
    machine.has(90)
    case = attention_case(FusedAttention("Packed"), [1], "float16", 12, 64)
    with use_device(0):
        for launch in (None, large_launch(case, LARGE[0], 90)):
            launch_op(case.op, case.operands, case.attrs, [256] * 6, 0, 90, launch)
    assert machine.driver.launches[0] <= 48 * 1024 < machine.driver.launches[1]


def test_a_peer_that_fails_stops_nothing():
    row = race({"peer": lambda: 1 / 0, OURS: lambda: int}, "cpu")
    assert row == {"microseconds": {OURS: None}, "failed": {"peer": "ZeroDivisionError: division by zero"}}
    assert speedup(row) is None
    assert speedup({"microseconds": {OURS: 2, "slow": 9, "fast": 3}}) == 1.5


def test_tuning_tries_tiles_and_rewrites_only_its_rows(tmp_path):
    key, tiles = Key(90, True, 32, False), [Tile(64, 64, 4, 2, 168), Tile(16, 16, 4, 1, 255)]
    assert tune.slowness(key, tiles, "cpu", toy=True) == dict.fromkeys(tiles)
    assert not tune.fits(key._replace(head_size=128), tiles[0])
    tune.write_rows(tmp_path / "t.json", {key: (tiles[0], None), key._replace(arch=80): (tiles[0], None)})
    tune.write_rows(tmp_path / "t.json", {key: (tiles[1], "a GPU")})
    rows = json.loads((tmp_path / "t.json").read_text())
    assert [(row["tile"][0], row["measured"]) for row in rows] == [(64, None), (16, "a GPU")]


@pytest.mark.parametrize("seed", range(6))
def test_drawn_encoders_through_pytorch(seed):
    source, precision = encoder(draw(seed), layers=1), ("fp32", "fp16")[seed % 2]
    model = light_model(trtfuse.optimize(source, precision, ("off", "inside", "packed")[seed % 3], verify=False))
    session = trtfuse.Session(TorchKernels(model, read_metadata(model.proto), "cpu"))
    for lengths in ((5, 2, 9), (9, 7, 1)):  # the second reuses what the first computed from the shapes
        inputs, real = feed(source, lengths)
        ((name, want),) = run(source, inputs).items()
        got, rows = session.run(inputs, out={name: np.empty_like(want)})[name], real if want.ndim == 3 else ...
        assert_close(got[rows], want[rows], 1e-4 if precision == "fp32" else 2e-2)


def test_a_pool_whose_graphs_are_all_gone_is_not_used_again(monkeypatch):
    model = light_model(trtfuse.optimize(graph("(float[b, 4] x) => (float[b, 4] y) { y = Relu(x) }"), verify=False))
    backend, pools = TorchKernels(model, read_metadata(model.proto), "cpu"), []
    backend.device, backend._capture_stream = 0, None
    monkeypatch.setattr(torch_graph, "MAX_SHAPES", 2)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", object)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: SimpleNamespace(replay=int))
    monkeypatch.setattr(torch.cuda, "graph", lambda _, pool, *rest, **more: contextlib.nullcontext(pools.append(pool)))
    for batch in (1, 1, 2, 2, 3, 4, 4):  # a shape's second run captures, and 3 and 4 evict both graphs
        backend.execute(backend.prepare({"x": np.zeros((batch, 4), "f")}))
    assert [pool is pools[0] for pool in pools] == [True, True, False]
