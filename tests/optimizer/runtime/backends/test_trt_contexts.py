"""What an engine costs to load and to keep running: execution contexts, and TensorRT-RTX's compilations."""

import numpy as np
import pytest

import trtfuse
from tests.support.encoders import encoder
from tests.support.examples import INPUTS, SOURCE
from trtfuse.runtime.backends import rtx_cache

pytestmark = pytest.mark.usefixtures("fused_once")

CALLS = 2000


@pytest.fixture
def replay(machine, tmp_path):
    """Mixed traffic: 1 to 32 sequences, with a median length of 60 and a long tail."""

    def run(**options):
        machine.computes = False
        trtfuse.build(encoder(positions=512), tmp_path / "e", "fp16", "packed", verify=False, **options)
        rng = np.random.default_rng(0)
        with trtfuse.load(tmp_path / "e") as session:
            at_load = machine.plan.contexts
            for _ in range(CALLS):
                lengths = rng.lognormal(np.log(60), 0.7, rng.integers(1, 33)).round().clip(1, 512).astype(int)
                ids = np.ones(lengths.sum(), np.int64)
                session.run({"ids": ids, "cu_seqlens": np.cumsum([0, *lengths])})
        assert len(machine.plan.runs) == CALLS
        return at_load

    return run


def test_rtx_has_one_context_a_profile(machine, replay):
    machine.has(89)
    assert replay(seq=["1:64:128", "1:256:512"]) == machine.plan.contexts == 2
    assert {profile for profile, *_ in machine.plan.runs} == {0, 1}
    assert not machine.driver.calls["cuStreamBeginCapture"]  # it keeps its own graphs


@pytest.mark.parametrize(("target", "least_replayed"), [("plugin", 0.85), ("native", 0.1)])
def test_full_tensorrt_makes_a_context_on_few_calls(machine, replay, target, least_replayed):
    machine.has(90, full="11.2.1")
    replay(target=target)
    assert machine.plan.contexts < 0.05 * CALLS
    assert machine.driver.calls["cuGraphInstantiate"] < 0.05 * CALLS
    assert machine.driver.calls["cuGraphLaunch"] > least_replayed * CALLS


@pytest.fixture
def rtx_engine(machine, tmp_path):
    machine.has(89, 86)
    trtfuse.build(SOURCE, tmp_path / "e", "fp32", verify=False)
    return tmp_path / "e"


def test_rtx_compiles_an_engine_once_for_each_model_of_gpu(machine, rtx_engine, cache_folder):
    with trtfuse.load(rtx_engine) as session:
        (file,) = cache_folder.iterdir()  # already, since a server may be killed
        at_load = file.stat().st_size
        session.run(INPUTS)
    assert file.stat().st_size > at_load
    trtfuse.load(rtx_engine).close()
    assert machine.plan.compilations == 1
    trtfuse.load(rtx_engine, device=1).close()
    assert machine.plan.compilations == 2


def test_a_damaged_cache_is_replaced(machine, rtx_engine, cache_folder):
    trtfuse.load(rtx_engine).close()
    next(cache_folder.iterdir()).write_text("damaged")
    for _ in range(2):
        trtfuse.load(rtx_engine).close()
    assert machine.plan.compilations == 2


def test_a_cache_that_cannot_be_written_only_warns(rtx_engine, monkeypatch):
    monkeypatch.setenv("TRTFUSE_CACHE", str(rtx_engine / "below a file"))
    with pytest.warns(UserWarning, match="set TRTFUSE_CACHE"), trtfuse.load(rtx_engine) as session:
        assert list(session.run(INPUTS)) == ["total", "pooled"]


def test_the_cache_is_bounded_and_spares_other_files(rtx_engine, cache_folder, monkeypatch):
    monkeypatch.setattr(rtx_cache, "MAX_FILES", 1)
    (cache_folder / "theirs").touch()
    for device in (0, 1):
        trtfuse.load(rtx_engine, device=device).close()
    assert sorted(file.suffix for file in cache_folder.iterdir()) == ["", ".rtx-cache"]


@pytest.mark.parametrize(
    ("arch", "invalidity", "words"),
    [
        (75, None, "this GPU is sm_75; build with --gpu sm_75"),
        (90, None, "this GPU is sm_90; .* install full TensorRT"),
        (89, 4 | 16, "driver is too old.* too little memory"),
        (89, 0, "the runtime's own words"),
    ],
)
def test_rtx_says_why_an_engine_cannot_run(machine, rtx_engine, arch, invalidity, words):
    machine.archs, machine.invalidity = [arch], invalidity
    with pytest.raises(trtfuse.Error, match=words):
        trtfuse.load(rtx_engine)
    assert not machine.driver.streams
