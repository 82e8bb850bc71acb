"""The kernels runtime on PyTorch's CPU device, with the kernels interpreted."""

import contextlib
from types import SimpleNamespace

import numpy as np
import pytest

import trtfuse
from tests.support.compare import assert_close, graph, run
from tests.support.encoders import draw, encoder, feed
from trtfuse.formats.metadata import read_metadata
from trtfuse.result import light_model

torch = pytest.importorskip("torch")

from trtfuse.runtime.backends import kernels_torch  # noqa: E402
from trtfuse.runtime.backends.kernels_torch import TorchKernels  # noqa: E402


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
    monkeypatch.setattr(kernels_torch, "MAX_SHAPES", 2)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", object)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: SimpleNamespace(replay=int))
    monkeypatch.setattr(torch.cuda, "graph", lambda _, pool, *rest, **more: contextlib.nullcontext(pools.append(pool)))
    for batch in (1, 1, 2, 2, 3, 4, 4):  # a shape's second run captures, and 3 and 4 evict both graphs
        backend.execute(backend.prepare({"x": np.zeros((batch, 4), "f")}))
    assert [pool is pools[0] for pool in pools] == [True, True, False]
