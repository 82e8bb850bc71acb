import io
import os
import threading

import numpy as np
import pytest
from loky.backend import context

import trtfuse
from tests.support.compare import assert_close
from tests.support.repositories import TEXTS, mean_embeddings, repository
from trtfuse.onnx_model.cores import usable_cores
from trtfuse.runtime.batching import batches_of_equal_work, keep_cores_busy


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    return trtfuse.optimize(repository(tmp_path_factory.mktemp("embedder")), varlen="packed", pooling="mean")


def threads_used(session, monkeypatch):
    """The threads that run a large call, and those that ONNX Runtime has for a small one."""
    seen, run = set(), session._backend.run
    monkeypatch.setattr(session._backend, "run", lambda *given: seen.add(threading.get_ident()) or run(*given))
    assert_close(session.embed(TEXTS * 300), np.tile(mean_embeddings(TEXTS), (300, 1)))
    return len(seen), session._backend._session.get_session_options().intra_op_num_threads


def test_the_caller_sets_the_threads(result, monkeypatch):
    assert threads_used(trtfuse.load(result, threads=1), monkeypatch) == (1, 1)
    side_by_side, in_one_run = threads_used(trtfuse.load(result, threads=3), monkeypatch)
    assert 1 < side_by_side <= in_one_run == 3


def test_no_session_plans_memory_for_each_shape(result):
    session = trtfuse.load(result, threads=2)
    session.embed(TEXTS * 300)
    for own in (session._backend._session, session._backend._one_core_session):
        assert not own.get_session_options().enable_mem_pattern


def test_a_containers_quota_bounds_the_threads(result, monkeypatch):
    exists = os.path.exists
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os.path, "exists", lambda path: path == "/sys/fs/cgroup/cpu.max" or exists(path))
    monkeypatch.setattr(context, "open", lambda path: io.StringIO("100000 100000"), raising=False)
    usable_cores.cache_clear()
    try:
        assert threads_used(trtfuse.load(result), monkeypatch) == (1, 1)
    finally:
        usable_cores.cache_clear()


@pytest.mark.parametrize("threads", [0, -1, 2.0, True, "2", 10**6])
def test_a_bad_number_of_threads(result, threads):
    with pytest.raises(trtfuse.Error, match="threads must be a whole number from 1"):
        trtfuse.load(result, threads=threads)


@pytest.mark.parametrize("seed", range(20))
def test_batches_hold_each_sequence_once_and_equal_work(seed):
    rng = np.random.default_rng(seed)
    lengths, cores = rng.integers(0, 200, rng.integers(1, 300)).tolist(), int(rng.integers(1, 9))
    batches = batches_of_equal_work(lengths, 512, cores)
    assert sorted(index for batch in batches for index in batch) == np.flatnonzero(lengths).tolist()
    loads = [sum(lengths[index] for index in batch) for batch in batches]
    assert max(loads) - min(loads) <= max(lengths)
    assert np.mean(loads) <= 512


def test_a_call_is_shared_among_the_cores_only_if_that_keeps_them_busy():
    assert batches_of_equal_work([40, 70, 30], 512, cores=2) == [[1], [0, 2]]
    assert len(batches_of_equal_work([200, 10, 10], 512, cores=2)) == 1
    assert len(batches_of_equal_work([10, 10], 512, cores=2)) == 1
    assert batches_of_equal_work([0, 0], 512, cores=2) == []
    assert keep_cores_busy([70, 70], 2)
    assert keep_cores_busy([1000] * 9, 2)
    assert not keep_cores_busy([8000, 100, 100], 2)
    assert not keep_cores_busy([1000, 1000], 8)
    assert not keep_cores_busy([], 2)
