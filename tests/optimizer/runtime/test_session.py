from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import trtfuse
from tests.support.compare import X, assert_close, graph, run
from tests.support.encoders import feed
from tests.support.examples import INPUTS, PACKED, RAGGED, REAL, SOURCE, WANT


@pytest.fixture(scope="module")
def model():
    return trtfuse.optimize(SOURCE, varlen="packed").model


@pytest.fixture(scope="module")
def session(model):
    with trtfuse.load(model) as opened:
        yield opened


def shared(array):
    """Another library's array, known only through DLPack."""
    return SimpleNamespace(__dlpack__=array.__dlpack__, __dlpack_device__=array.__dlpack_device__)


@pytest.mark.parametrize("runtime", ["onnxruntime", "kernels"])
def test_outputs_come_in_the_form_of_the_inputs(model, runtime):
    session = trtfuse.load(model, runtime)
    padded, ragged, own = (session.run(inputs) for inputs in (INPUTS, {"ids": RAGGED}, PACKED))
    assert_close(padded["total"], WANT["total"] * REAL[..., None])
    assert [len(rows) for rows in ragged["total"]] == [5, 2, 9]
    assert_close(np.concatenate(ragged["total"]), WANT["total"][REAL])
    assert_close(own["total"], WANT["total"][REAL])
    for outputs in (padded, ragged, own):
        assert_close(outputs["pooled"], WANT["pooled"])


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x.astype(np.int32),
        lambda x: x.astype(">i8"),
        lambda x: x.tolist(),
        lambda x: np.repeat(x, 2, 1)[:, ::2],
        np.asfortranarray,
        lambda x: shared(np.asfortranarray(x, np.uint8)),
    ],
)
@pytest.mark.parametrize("varlen", ["off", "packed"])
def test_types_and_strides_are_converted(session, convert, varlen):
    session = session if varlen == "packed" else trtfuse.load(SOURCE)
    assert_close(session.run({name: convert(value) for name, value in INPUTS.items()})["pooled"], WANT["pooled"])


def test_a_tokenizers_lists_without_padding(session):
    outputs = session.run({"ids": RAGGED, "mask": [[1] * len(row) for row in RAGGED]})
    assert_close(outputs["pooled"], WANT["pooled"])


def test_an_empty_sequence(session):
    outputs = session.run({"ids": [[], *RAGGED]})
    assert outputs["total"][0].shape == (0, 32)
    assert_close(outputs["pooled"][1:], WANT["pooled"])
    assert np.isfinite(outputs["pooled"]).all()


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        (feed(SOURCE, padding="left")[0], "row 0 of input 'mask' has a real token after padding"),
        (feed(SOURCE, padding="holes")[0], "real token after padding"),
        (INPUTS | {"mask": INPUTS["mask"] * 2}, "'mask' holds 2"),
        (INPUTS | {"mask": INPUTS["mask"][:2]}, r"'mask' has shape \[2, 9\]"),
        (INPUTS | {"ids": INPUTS["ids"] * 1.0}, "'ids' holds float64"),
        (INPUTS | {"more": 1}, "no input 'more'"),
        ({"ids": INPUTS["ids"]}, "'mask' is missing"),
        ({"ids": [[1, 40], [2]]}, "'ids' holds 40, and the allowed range is 0 to 39"),
        ({"ids": [[-1]]}, "'ids' holds -1"),
        ({"ids": [[1] * 49]}, "49 tokens, and the allowed range is 1 to 48"),
        ({"ids": [1, 2]}, "list of one or more sequences"),
        ({"ids": []}, "list of one or more sequences"),
        ({"ids": [[1, 2], [3]], "mask": [[1, 0], [1]]}, "hides a token"),
        *((PACKED | {"cu_seqlens": cu}, "'cu_seqlens' is") for cu in ([0], [1, 16], [0, 9, 5, 16], [0, 9, 17])),
        (PACKED | {"cu_seqlens": [0, 2**32 + 5]}, "'cu_seqlens' holds"),
        (PACKED | {"max_seqlen": [9]}, "its length must be at least 9"),
        (PACKED | {"max_seqlen": [[1, 2], [3]]}, "'max_seqlen' is not an array of one shape"),
        ({"ids": RAGGED, "mask": np.array(1)}, "'mask' must be a list of one or more sequences"),
        (INPUTS | {"ids": np.array(3, object)}, "'ids' holds object"),
        ([1, 2], "map names to arrays"),
    ],
)
def test_bad_inputs(session, inputs, words):
    with pytest.raises(trtfuse.InvalidInput, match=words):
        session.run(inputs)


@pytest.mark.parametrize("names", [("total",), ("pooled",), ("total", "pooled")])
@pytest.mark.parametrize("inputs", [INPUTS, PACKED, {"ids": RAGGED}], ids=["padded", "packed", "ragged"])
@pytest.mark.parametrize("wrap", [np.asarray, shared])
def test_out_is_written_and_given_back(session, inputs, names, wrap):
    want = session.run(INPUTS if inputs is INPUTS else PACKED)
    memory = {name: np.full_like(want[name], np.nan) for name in names}
    out = {name: wrap(array) for name, array in memory.items()}
    got = session.run(inputs, out=out)
    assert list(got) == ["total", "pooled"]
    for name in names:
        assert got[name] is out[name]
        assert_close(memory[name], want[name])


def test_out_costs_no_copy(session, monkeypatch):
    monkeypatch.delattr("trtfuse.runtime.buffers.Buffer.fill")
    out = {"total": np.zeros((16, 32), "f")}
    assert_close(session.run(PACKED, out=out)["total"], WANT["total"][REAL])


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (lambda _: np.zeros((4, 32), "f"), r"shape \[4, 32\]"),
        (lambda _: np.zeros((3, 32)), "float64"),
        (lambda _: np.zeros((3, 64), "f")[:, ::2], "C-contiguous"),
        (lambda _: read_only(np.zeros((3, 32), "f")), "read-only"),
        (lambda _: shared(read_only(np.zeros((3, 32), "f"))), "read-only|readonly"),
        (lambda total: total[-3:], "overlaps"),
        (lambda _: [0.0], "DLPack"),
    ],
)
def test_a_bad_buffer_is_refused_before_any_is_written(session, bad, words):
    total = np.zeros((16, 32), "f")
    with pytest.raises(trtfuse.InvalidInput, match=words):
        session.run(PACKED, out={"total": total, "pooled": bad(total)})
    assert not total.any()


def test_a_buffer_on_a_gpu_that_cannot_be_reached_is_the_machines_fault(session):
    total = np.zeros((16, 32), "f")
    on_gpu_7 = SimpleNamespace(__dlpack__=total.copy().__dlpack__, __dlpack_device__=lambda: (2, 7))
    with pytest.raises(trtfuse.Unsupported, match="GPU 7"):
        session.run(PACKED, out={"total": total, "pooled": on_gpu_7})
    assert not total.any()


def test_out_must_name_its_buffers(session):
    with pytest.raises(trtfuse.InvalidInput, match="map names to arrays"):
        session.run(PACKED, out=np.zeros((16, 32), "f"))


def test_a_buffer_may_not_overlap_an_input(session):
    pooled = np.zeros((3, 32), "f")
    with pytest.raises(trtfuse.InvalidInput, match="overlaps input 'ids'"):
        session.run(PACKED | {"ids": pooled.view(np.int64)[0]}, out={"pooled": pooled})


def test_threads_share_a_session(session):
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda index: session.run({"ids": [RAGGED[index % 3]]})["pooled"][0], range(48)))
    assert_close(np.array(answers), np.tile(WANT["pooled"], (16, 1)))


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("target", ["plugin", "native"])
def test_half_precision_files_run_on_the_cpu(precision, target):
    session = trtfuse.load(trtfuse.optimize(SOURCE, precision, "packed", target).model)
    assert_close(session.run(INPUTS)["pooled"], WANT["pooled"], 2e-2)


def test_a_closed_session_says_so(model):
    with trtfuse.load(model) as session:
        assert (session.inputs, session.outputs) == (["ids", "cu_seqlens", "max_seqlen"], ["total", "pooled"])
    with pytest.raises(trtfuse.Error, match="closed"):
        session.run(INPUTS)


def test_padded_lists_without_their_mask_are_refused(session):
    for rows in ([[5, 6, 7], [5, 6, 0]], [[5, 0, 0]]):
        with pytest.raises(trtfuse.InvalidInput, match="looks padded with 0, and 'mask' is missing"):
            session.run({"ids": rows})
    for inputs in ({"ids": [[5, 6, 7], [5, 0, 7]]}, {"ids": [[5, 6, 7], [5, 6, 0]], "mask": [[1, 1, 1]] * 2}):
        assert len(session.run(inputs)["total"][1]) == 3


def test_a_result_with_a_transposed_weight_runs_as_its_file_does():
    source = graph(
        X + " => (float[b, 300] y) { row = Gather<axis = 1>(x, first)  y = Gemm<transB = 1>(row, w, c) }",
        first=np.int64(0),
        w=(300, 8),
        c=(300,),
    )
    inputs = {"x": np.random.default_rng(0).normal(size=(2, 3, 8)).astype("f")}
    assert_close(trtfuse.load(trtfuse.optimize(source)).run(inputs)["y"], run(source, inputs)["y"])
