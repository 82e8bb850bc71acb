"""The shapes that calls are rounded up to, where packed rows are padded again around attention."""

from collections import Counter

import numpy as np
import pytest

import trtfuse
from tests.support.encoders import encoder
from trtfuse.formats.metadata import read_metadata
from trtfuse.runtime.backends.trt_contexts import MAX_GRAPHS
from trtfuse.runtime.bucketing import Planner
from trtfuse.runtime.request import read_request


@pytest.fixture(scope="module")
def rounded():
    result = trtfuse.optimize(encoder(positions=2048), varlen="packed", target="native", seq="1:8:2048", verify=False)
    interface = read_metadata(result.model).interface
    planner = Planner(interface, [])

    def sizes(lengths):
        feed = {"ids": np.ones(sum(lengths), np.int64), "cu_seqlens": np.cumsum([0, *lengths])}
        (part,) = planner.split_request(read_request(interface, feed), rounds=True)
        return part.rounded["batch"], part.rounded["seq"], part.rounded["tokens"]

    return sizes


def test_most_mixed_calls_have_one_of_few_shapes(rounded):
    rng, calls = np.random.default_rng(0), 2000
    traffic = [rng.lognormal(np.log(60), 0.7, rng.integers(1, 33)).clip(1, 512).astype(int) for _ in range(calls)]
    shapes = [rounded(lengths) for lengths in traffic]
    assert sum(count for _, count in Counter(shapes).most_common(MAX_GRAPHS)) > 0.95 * calls
    assert sum(tokens for *_, tokens in shapes) < 1.12 * sum(map(sum, traffic))


def test_a_long_sequence_is_rounded_finely(rounded):
    assert [rounded([length])[1] for length in (257, 513, 1025)] == [512, 640, 1280]
