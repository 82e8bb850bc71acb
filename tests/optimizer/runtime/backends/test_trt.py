"""A session over an engine, against stand-ins. The last test needs TensorRT and a GPU."""

import importlib.util
import json
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

import trtfuse
from tests.support.compare import assert_close, packed, run
from tests.support.encoders import encoder, feed
from tests.support.examples import INPUTS, PACKED, REAL, SOURCE, WANT
from trtfuse.engine.toolchain import toolchain_that_runs
from trtfuse.errors import DeviceFault
from trtfuse.formats.distributions import FULL, RTX
from trtfuse.plugins.launch.driver import DEFAULT_STREAM, cuda, use_device
from trtfuse.runtime.backends import trt_contexts
from trtfuse.runtime.buffers import Buffer

pytestmark = pytest.mark.usefixtures("fused_once")


@pytest.fixture
def opened(machine, tmp_path):
    """Gives a session and its engine's plan."""

    def make(varlen="packed", source=SOURCE, distribution=FULL, device=None, **sizes):
        machine.has(89, 89, full="11.2.1" if distribution == FULL else None)
        trtfuse.build(source, tmp_path / "e", "fp32", varlen, verify=False, **sizes)
        sessions.append(trtfuse.load(tmp_path / "e", device=device))
        return sessions[-1], machine.plan

    sessions = []
    yield make
    for session in sessions:
        session.close()


def assert_right(session, lengths, seq=None):
    inputs, real = feed(SOURCE, lengths, seq or max(lengths))
    got, want = session.run(inputs), run(SOURCE, inputs)
    assert_close(got["total"][real], want["total"][real])
    assert_close(got["pooled"], want["pooled"])


@pytest.mark.parametrize(
    ("varlen", "distribution"), [("off", FULL), ("inside", FULL), ("packed", FULL), ("packed", RTX)]
)
def test_drawn_batches_are_split_rounded_and_put_back(opened, varlen, distribution):
    session, engine = opened(varlen, distribution=distribution, batch="2:4:6", seq="3:8:40")
    rng = np.random.default_rng(0)
    for _ in range(15):
        assert_right(session, rng.integers(1, rng.integers(2, 41), rng.integers(1, 15)).tolist())
    assert len(engine.runs) > 15


def test_a_batch_is_split_by_its_tokens(opened):
    session, engine = opened(target="plugin", batch="1:8:32", tokens="1:16:32")
    assert_right(session, [20, 12, 1, 30, 32])
    assert [tokens for _, (tokens,), *_ in engine.runs] == [32, 32, 32]


def test_each_call_takes_the_nearest_profile_that_fits(opened):
    session, engine = opened(seq=["1:4:16", "1:40:48"], batch="1:1:2")
    for length in (3, 20, 16, 5):
        assert_right(session, [length])
    assert [profile for profile, *_ in engine.runs] == [0, 1, 1, 0]


def test_lengths_share_buckets_and_replay_graphs(opened, machine):
    session, engine = opened("off")
    for length in range(1, 49):
        assert_right(session, [length])
    assert len(set(engine.runs)) == 3
    assert machine.driver.calls["cuGraphLaunch"] == 48 - 3 * trt_contexts.RECURRENCES
    session.close()
    assert not (machine.driver.blocks or machine.driver.graphs or machine.driver.streams or machine.driver.events)


def test_graphs_are_bounded_and_follow_the_traffic(opened, machine, monkeypatch):
    monkeypatch.setattr(trt_contexts, "MAX_GRAPHS", 2)
    session, engine = opened("off", seq=["1:8:16", "17:32:48"])
    for length in [40] * 4 + [20] * 4 + [5] * 12:
        assert_right(session, [length])
    replays = machine.driver.calls["cuGraphLaunch"]
    assert_right(session, [5])
    assert machine.driver.calls["cuGraphLaunch"] == replays + 1
    assert (len(machine.driver.graphs), engine.contexts) == (2, 2 + 2)


def test_a_graph_is_captured_again_when_the_memory_moves(opened, machine):
    session, _ = opened("off", batch="1:1:256")
    for lengths in [[5]] * 5 + [[48] * 256] + [[5]] * 3:
        assert_right(session, lengths)
    assert machine.driver.calls["cuMemFree"] == 1
    assert machine.driver.calls["cuGraphInstantiate"] == 2


def test_an_engine_that_cannot_be_captured_still_runs(opened, machine):
    machine.faults["native engine"] = "cannot be captured"
    session, _ = opened()
    for _ in range(7):
        assert_right(session, [5, 2])
    assert (machine.driver.calls["cuStreamBeginCapture"], machine.driver.calls["cuGraphLaunch"]) == (1, 0)


@pytest.mark.parametrize("distribution", [FULL, RTX])
def test_all_happens_on_the_gpu_that_was_asked_for(opened, machine, distribution):
    session, engine = opened(distribution=distribution, device=1)
    pooled = machine.array(WANT["pooled"] * 0, device=1)
    session.run({name: machine.array(value, device=1) for name, value in PACKED.items()}, out={"pooled": pooled})
    assert_close(pooled.host, WANT["pooled"])
    assert engine.devices == {1}
    assert {block.device for block in machine.driver.blocks.values()} == {1, None}
    with pytest.raises(trtfuse.InvalidInput, match="GPU 0, and this session writes to the host or GPU 1"):
        session.run(PACKED, out={"pooled": machine.array(WANT["pooled"])})


@pytest.mark.parametrize(
    ("device", "words"),
    [(2, r"no GPU 2: this machine has GPU 0 .*, GPU 1"), *((bad, "number of a GPU") for bad in (-1, "cuda:0", True))],
)
def test_a_gpu_that_is_not_there(opened, device, words):
    with pytest.raises(trtfuse.Error, match=words):
        opened(device=device)


@pytest.mark.parametrize("varlen", ["off", "packed"])
def test_copies_go_through_pinned_memory_that_the_caller_never_sees(opened, machine, varlen):
    session, _ = opened(varlen)
    forms = [feed(SOURCE, [16], 16)[0], INPUTS] + ([PACKED, {"ids": [[3, 4], [5]]}] if varlen == "packed" else [])
    for inputs in forms:
        for value in session.run(inputs).values():
            arrays = value if isinstance(value, list) else [value]
            assert {machine.driver.place(array.ctypes.data, 1) for array in arrays} == {"pageable"}
    assert set(machine.driver.copies) == {("pinned", 0), (0, "pinned")}
    assert machine.driver.calls["cuMemAllocHost"] == 1


def test_a_fault_on_the_gpu_is_an_error(opened, machine):
    machine.faults["native engine"] = "faults"
    with pytest.raises(DeviceFault, match="CUDA_ERROR_ILLEGAL_ADDRESS"):
        opened()[0].run(INPUTS)


@pytest.mark.parametrize("distribution", [FULL, RTX])
@pytest.mark.parametrize(
    ("when", "words"),
    [("in a run", "a kernel was not launched"), ("from a thread of its own", "a kernel did not compile")],
)
def test_an_error_that_is_only_logged_fails_its_call_and_no_other(opened, tmp_path, distribution, when, words):
    earlier, engine = opened(distribution=distribution)
    session = trtfuse.load(tmp_path / "e")  # TensorRT still reports to the earlier one's logger
    engine.fault = f"logs an error {when}"
    with session, pytest.raises(trtfuse.Error, match=f"could not run the engine: {words}") as caught:
        session.run(INPUTS)
    assert not isinstance(caught.value, trtfuse.InvalidInput)
    engine.fault = None
    assert_right(earlier, [5, 2])


def test_an_error_that_is_only_logged_fails_the_load(opened, machine):
    machine.faults["native engine"] = "logs an error at load"
    with pytest.raises(trtfuse.Error, match=r"could not load .*: a layer was dropped"):
        opened()


def test_a_plugin_that_raised_fails_the_run(opened, monkeypatch):
    session, _ = opened()
    assert_right(session, [5, 2])
    monkeypatch.setattr(trt_contexts, "take_plugin_failures", lambda: ["plugin SkipNorm raised KeyError"])
    with pytest.raises(trtfuse.Error, match="plugin SkipNorm raised"):
        assert_right(session, [5, 2])


def test_other_threads_use_the_default_stream_during_a_capture(opened, machine):
    session, _ = opened()
    reads = []
    with ThreadPoolExecutor(1) as pool:

        def read_in_another_thread():
            reads.append(pool.submit(lambda: Buffer.of(machine.array(np.arange(3)), "theirs").read()))
            wait(reads)

        machine.driver.during_capture = read_in_another_thread
        for _ in range(trt_contexts.CALLS_TO_REPLAY):
            assert_right(session, [5, 2])
    assert [read.result().tolist() for read in reads] == [[0, 1, 2]]


def test_a_model_that_padding_changes_is_never_padded(opened):
    source = encoder(head="unmasked mean")
    session, _ = opened("off", source)
    assert_close(session.run(INPUTS)["pooled"], run(source, INPUTS)["pooled"])


def test_a_shape_outside_every_profile(opened):
    session, _ = opened(seq=["1:4:8", "1:9:16"])
    with pytest.raises(trtfuse.InvalidInput, match=r"'ids' has seq 17.* 1 to 8 or 1 to 16"):
        session.run({"ids": [[1] * 17]})


@pytest.mark.parametrize(("distribution", "copies"), [(FULL, 0), (RTX, 1)])
def test_gpu_arrays_are_waited_for_and_computed_into(opened, machine, distribution, copies):
    """The stand-in's arrays are stale, and overwrite a result later, unless their producer is told to synchronize."""
    session, _ = opened(distribution=distribution)
    for _ in range(5):
        inputs = {name: machine.array(value) for name, value in PACKED.items()}
        total = machine.array(np.zeros((16, 32), "f"))
        machine.driver.copies.clear()
        assert session.run(inputs, out={"total": total})["total"] is total
        with use_device(0):
            cuda("cuStreamSynchronize", DEFAULT_STREAM)
        assert_close(total.host, WANT["total"][REAL])
        assert not total.is_pending
        assert machine.driver.copies.count((0, 0)) == copies


@pytest.mark.parametrize("on_gpu", [False, True])
def test_parts_are_written_into_one_buffer(opened, machine, on_gpu):
    session, _ = opened(batch="1:1:2")
    want = {"total": WANT["total"][REAL], "pooled": WANT["pooled"]}
    out = {name: machine.array(value * 0) if on_gpu else value * 0 for name, value in want.items()}
    session.run(packed(INPUTS, REAL), out=out)
    for name, buffer in out.items():
        assert_close(buffer.host if on_gpu else buffer, want[name])


def test_threads(opened):
    session, _ = opened()
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda length: assert_right(session, [length, 2]), range(1, 40)))


def test_verify_runs_the_engine(opened, tmp_path):
    opened(batch="1:2:4")
    assert trtfuse.verify(SOURCE, tmp_path / "e").ran == "engine"
    with pytest.raises(trtfuse.CheckFailed, match="'pooled'"):
        trtfuse.verify(encoder(mutation="sum out", head="mean", gain=2), tmp_path / "e")


@pytest.mark.parametrize("kernels", ["fallback", "specialized"])
def test_verify_runs_both_kinds_of_rtx_kernels_whatever_is_cached(opened, tmp_path, kernels):
    _, engine = opened(distribution=RTX, batch="1:2:4", seq="1:8:16")
    assert trtfuse.verify(SOURCE, tmp_path / "e").on.endswith("with its fallback and its specialized kernels")
    engine.fault = f"is wrong in {kernels} kernels"
    with pytest.raises(trtfuse.CheckFailed, match=f"with TensorRT-RTX's {kernels} kernels, output"):
        trtfuse.verify(SOURCE, tmp_path / "e")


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
        ({"format": 3}, "format 3, and this version reads 2"),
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


@pytest.mark.skipif(not toolchain_that_runs(), reason="needs TensorRT and a GPU")
@pytest.mark.parametrize("varlen", ["off", "inside", "packed"])
@pytest.mark.parametrize(("target", "jit"), [("native", False), ("plugin", False), ("plugin", True)])
def test_a_real_engine_matches_its_source(tmp_path, target, jit, varlen):
    if (target == "plugin" or varlen == "inside") and not importlib.util.find_spec(FULL):
        pytest.skip("needs full TensorRT")
    trtfuse.build(SOURCE, tmp_path / "e", "fp16", varlen, target, jit=jit, timing_cache=tmp_path / "timings")
    assert trtfuse.verify(SOURCE, tmp_path / "e").ran == "engine"
    with trtfuse.load(tmp_path / "e") as session:
        for _ in range(5):  # the last is a replay
            assert_close(session.run(INPUTS)["pooled"], WANT["pooled"], 2e-2)
