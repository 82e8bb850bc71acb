"""Whom the Python backend blames for a failure, with a stand-in for the server's module."""

import numpy as np
import pytest

import trtfuse
from tests.support.repositories import ids_of, repository
from tests.support.stand_ins.server import install, request, started


def with_ids(ids):
    return request(input_ids=np.array([ids]), attention_mask=np.ones((1, len(ids)), int))


def with_text(text):
    return request(text=np.array([[text]], object))


GOOD = {"ids": with_ids(ids_of("w9")), "text": with_text(b"w9")}


@pytest.fixture
def replica(machine, tmp_path, monkeypatch):
    machine.has(89)
    options = {"pooling": "mean", "seq": "1:4:8", "verify": False}
    trtfuse.build(repository(tmp_path / "m"), tmp_path / "1/e", "fp32", "packed", **options)
    with started(install(monkeypatch).TritonPythonModel(), tmp_path, "e", "GPU") as model:
        yield model


def codes(responses):
    return [response.code for response in responses]


def test_a_bad_request_is_the_clients_fault(replica):
    bad = {"holds 999": with_ids([2, 999]), "1 to 8": with_ids([5] * 9), "UTF-8": with_text(b"\xe9")}
    *refused, by_ids, by_text = replica.execute([*bad.values(), *GOOD.values()])
    assert [(words in one.message, one.code) for words, one in zip(bad, refused)] == [(True, "INVALID_ARG")] * 3
    assert codes([by_ids, by_text]) == ["OK", "OK"]
    assert replica.is_ready() is True


@pytest.mark.parametrize("form", GOOD)
def test_after_a_gpu_fault_nothing_runs_and_the_replica_is_not_ready(replica, machine, form):
    machine.plan.fault = "faults"
    for _ in range(2):
        responses = replica.execute([GOOD[form]] * 3)
        assert codes(responses) == ["INTERNAL"] * 3
        assert "CUDA_ERROR_ILLEGAL_ADDRESS" in responses[0].message
        assert replica.is_ready() is False
    assert machine.driver.calls["cuStreamSynchronize"] == 1


@pytest.mark.parametrize("fault", ["lacks memory", "logs an error in a run"])
def test_a_failure_that_may_pass_is_the_servers_and_leaves_it_ready(replica, machine, fault):
    machine.plan.fault = fault
    assert codes(replica.execute([*GOOD.values()] * 2)) == ["INTERNAL"] * 4
    assert replica.is_ready() is True
    machine.plan.fault = None
    assert codes(replica.execute([*GOOD.values()])) == ["OK"] * 2
