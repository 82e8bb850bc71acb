"""The profiles that an engine gets beyond those given. The engines are stand-ins."""

import numpy as np
import pytest

import trtfuse
from tests.support.compare import assert_close, run
from tests.support.encoders import encoder, feed
from tests.support.repositories import TEXTS, mean_embeddings, repository
from trtfuse.formats.engine_metadata import read_engine_metadata
from trtfuse.formats.profiles import axis_ranges


@pytest.fixture
def build(machine, tmp_path):
    """Gives each profile's largest batch and length."""

    def make(source, varlen="packed", target="native", **options):
        machine.has(90, full="11.2.1")
        trtfuse.build(source, tmp_path / "e", "fp32", varlen, target, **{"verify": False} | options)
        built = read_engine_metadata(tmp_path / "e")
        found = [axis_ranges(profile, built.model.interface) for profile in built.profiles]
        assert all(1 <= least <= usual <= most for axes in found for least, usual, most in axes.values())
        return [(axes["batch"].most, axes["seq"].most) for axes in found]

    return make


@pytest.mark.parametrize("varlen", ["off", "packed"])
def test_many_short_texts_share_a_run(build, machine, tmp_path, varlen):
    source = repository(tmp_path / "m", positions=512)
    assert build(source, varlen, pooling="mean") == [(32, 512), (128, 128), (512, 32)]
    with trtfuse.load(tmp_path / "e") as session:
        got = session.embed(TEXTS * 170)
    assert len(machine.plan.runs) == 2
    assert_close(got, np.tile(mean_embeddings(TEXTS, positions=512), (170, 1)))


@pytest.mark.parametrize(
    ("positions", "options", "profiles"),
    [
        (48, {"verify": True}, [(32, 48), (128, 48), (512, 32)]),
        (512, {"batch": "1:2:4"}, [(4, 512)]),
        (512, {"seq": "1:8:64"}, [(32, 64)]),
    ],
)
def test_short_texts_keep_to_the_model_and_to_given_sizes(build, tmp_path, positions, options, profiles):
    assert build(repository(tmp_path / "m", positions=positions), pooling="mean", **options) == profiles


@pytest.mark.parametrize(
    ("options", "profiles"),
    [
        ({"batch": "1:64:512", "tokens": "1:1024:4096"}, [(8, 512), (32, 128), (128, 32), (512, 8)]),
        ({"batch": "4:4:40", "seq": "20:30:512", "tokens": "1:99:400"}, [(4, 512), (12, 32), (20, 20)]),
        ({"batch": "1:8:16", "tokens": "1:1024:4096"}, [(16, 512)]),
        ({"batch": "1:64:512", "tokens": "1:1024:4096", "target": "plugin"}, [(512, 512)]),  # it never pads again
    ],
)
def test_tokens_bound_what_attention_pads_to(build, options, profiles):
    assert build(encoder(positions=512), **options) == profiles


def test_any_batch_within_the_given_ranges_still_runs(build, tmp_path):
    source = encoder(head="mean")
    assert build(source, batch="1:8:32", tokens="1:50:100", verify=True) == [(2, 48), (8, 12), (32, 3)]
    with trtfuse.load(tmp_path / "e") as session:
        for lengths in ([48] + [1] * 31, [3] * 32, [2, 13, 1, 1, 40, 12, 12, 4]):
            inputs, _ = feed(source, lengths, max(lengths))
            assert_close(session.run(inputs)["pooled"], run(source, inputs)["pooled"])
