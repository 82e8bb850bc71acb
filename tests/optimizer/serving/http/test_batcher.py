import asyncio
import random

import numpy as np
import pytest

from tests.support.servers.client import WAIT
from tests.support.servers.gates import Gate
from trtfuse.errors import DeviceFault, InvalidInput, RunFailed
from trtfuse.serving.http.batcher import Batcher
from trtfuse.serving.http.metrics import Metrics
from trtfuse.text.tokenizing import Tokens

FAILING = -1  # a row of this id fails any batch that it is in


def model(outputs, rows):
    """It gives its rows in another order, as the real one may."""
    if any(FAILING in row.ids for row in rows):
        raise RunFailed("a bad row")
    found = [{"ids": np.array(row.ids), "twice": 2 * np.array(row.ids)} for row in rows]
    return [(index, [found[index][name] for name in outputs]) for index in reversed(range(len(rows)))]


class Rig:
    """A batcher whose model is held in a first batch, so that all requests wait until `results` is called."""

    def __init__(self, most_tokens=10, most_rows=None):
        self.gate = Gate(model, lambda _, rows: [row.ids for row in rows])
        self.batcher = Batcher(self.gate, most_tokens, most_rows, Metrics())
        self.loop = asyncio.new_event_loop()
        self.first = self.gate.hold(lambda: self.request([0]))

    def request(self, *rows, output="ids", decode=lambda _, part: part.tolist()):
        task = self.loop.create_task(self.batcher.run([output], [Tokens(ids, []) for ids in rows], decode))
        self.turn()
        return task

    def turn(self):
        self.loop.run_until_complete(asyncio.sleep(0))

    def results(self, *requests):
        self.gate.open()
        together = asyncio.gather(self.first, *requests, return_exceptions=True)
        return self.loop.run_until_complete(asyncio.wait_for(together, WAIT))[1:]

    @property
    def batches(self):
        """The first id of each row."""
        return [[ids[0] for ids in batch] for batch in self.gate.calls[1:]]


@pytest.fixture
def rig(request):
    made = Rig(**getattr(request, "param", {}))
    yield made
    made.gate.open()
    made.batcher.close()
    made.loop.close()


def test_a_lone_request_starts_with_nothing_to_wait_for(rig):
    assert rig.gate.calls == [[[0]]]  # the event loop stands still, so no timer has fired
    assert rig.results(rig.first) == [[[0]]]


def test_requests_that_wait_share_batches_within_the_budget(rig):
    rows = [[number] * length for number, length in enumerate([4, 3, 3, 6, 5, 11, 1], 1)]
    assert rig.results(*(rig.request(row) for row in rows)) == [[row] for row in rows]
    assert rig.batches == [[1, 2, 3], [4], [5], [6], [7]]


@pytest.mark.parametrize("rig", [{"most_rows": 2}], indirect=True)
def test_the_rows_of_a_batch_can_be_limited(rig):
    rig.results(rig.request([1], [2], [3]))
    assert rig.batches == [[1, 2], [3]]


def test_a_small_request_is_in_the_next_batch_behind_a_large_one(rig):
    rig.results(rig.request(*[[1, 1]] * 50), rig.request([2, 2]))
    assert rig.batches[0] == [1, 1, 1, 1, 2]


def test_the_rows_of_a_cancelled_request_never_run(rig):
    gone, staying = rig.request([1], [1]), rig.request([2])
    assert rig.batcher.waiting_rows == 3
    gone.cancel()
    rig.first.cancel()  # this one is running already
    rig.turn()
    assert rig.batcher.waiting_rows == 1
    assert rig.results(staying) == [[[2]]]
    assert rig.batches == [[2]]


def test_a_row_that_fails_takes_only_its_own_request_with_it(rig):
    before, bad, after = rig.results(rig.request([1]), rig.request([FAILING], [9] * 9), rig.request([2]))
    assert (before, type(bad), after) == ([[1]], RunFailed, [[2]])
    assert rig.batches == [[1, FAILING, 2], [1], [FAILING], [2]]


def test_so_does_a_row_that_cannot_be_decoded(rig):
    def refuse(*_):
        raise InvalidInput("no")

    bad, good = rig.results(rig.request([1], decode=refuse), rig.request([2]))
    assert (type(bad), good, rig.batches) == (InvalidInput, [[2]], [[1, 2]])


@pytest.mark.parametrize("error", [DeviceFault("lost"), MemoryError()])
def test_the_batcher_outlives_any_error(rig, error):
    rig.gate.error = error
    assert rig.results(rig.request([1]), rig.request([2])) == [error, error]
    rig.gate.error = None
    assert rig.results(rig.request([3])) == [[[3]]]


@pytest.mark.parametrize("seed", range(4))
def test_each_request_gets_the_results_of_its_own_rows_in_order(rig, seed):
    rng, requests, wanted = random.Random(seed), [], []
    for number in range(80):
        if number == 40:  # the rest come while the model runs
            rig.gate.open()
        rows = [[rng.randrange(10**6) for _ in range(rng.randint(1, 12))] for _ in range(rng.choice([0, 1, 1, 2, 9]))]
        output, factor = rng.choice([("ids", 1), ("twice", 2)])
        fate = rng.choices(["good", "bad", "gone"], [8, 1, 1])[0]
        request = rig.request(*rows, *[[FAILING]] * (fate == "bad"), output=output)
        if fate == "gone":
            request.cancel()
            continue
        requests.append(request)
        wanted.append(RunFailed if fate == "bad" else [[factor * one for one in row] for row in rows])
    assert [own if isinstance(own, list) else type(own) for own in rig.results(*requests)] == wanted
    assert all(len(batch) == 1 or sum(map(len, batch)) <= 10 for batch in rig.gate.calls)
    assert rig.batcher.waiting_rows == 0
