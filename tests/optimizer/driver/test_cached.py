"""A source is optimized once. Most tests replace that step, since they are about the entries."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from types import SimpleNamespace

import onnx
import pytest

import trtfuse
from tests.support.compare import assert_close
from tests.support.repositories import TEXTS, add_modules, mean_embeddings, repository, tokenizer, write_json
from tests.support.seq2seq import STORED
from trtfuse.driver import cached
from trtfuse.errors import Error, Unsupported
from trtfuse.options import Settings

T5 = {"architectures": ["T5ForConditionalGeneration"], "is_encoder_decoder": True}


def start(model, flags=(), **settings):
    return cached.runnable(str(model), Settings(varlen="auto", **settings), 0, flags)


def end_the_process():
    """Its locks go. A lock belongs to an open file, so within one process they exclude each other as between two."""
    cached._until_exit.close()


def entries(cache_folder):
    return set(cache_folder.glob("optimized/*/*"))


def embedder(folder):
    add_modules(repository(folder), ("Pooling", {"pooling_mode": "mean"}))
    return folder


@pytest.fixture(autouse=True)
def _one_process_a_test():
    yield
    end_the_process()


@pytest.fixture
def folder(tmp_path):
    return embedder(tmp_path / "m")


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    return trtfuse.optimize(embedder(tmp_path_factory.mktemp("m")), verify=False)


@pytest.fixture
def optimizer(result, monkeypatch):
    """Gives `result` for any source, after it has called `meanwhile`."""
    stand_in = SimpleNamespace(meanwhile=lambda: None)

    def optimize(*_):
        stand_in.meanwhile()
        return result

    monkeypatch.setattr(cached, "optimize_to_run", optimize)
    monkeypatch.setattr(result.report, "notes", [])
    return stand_in


def test_a_second_start_does_not_read_the_source(folder, machine, monkeypatch):
    machine.has()
    files = sorted(folder.rglob("*"))
    first = start(folder, batch="1:2:4", target="fastest", precision="auto")
    monkeypatch.setattr(cached, "open_source", lambda *_: pytest.fail("it was read"))
    second = start(folder)
    assert (first.is_from_cache, second.is_from_cache) == (False, True)
    assert (second.path, second.report) == (first.path, first.report)
    assert (second.report.precision, second.report.varlen) == ("fp32", "packed")
    assert second.report.verification is not None
    assert_close(trtfuse.load(second.path).embed(TEXTS), mean_embeddings(TEXTS))
    assert sorted(folder.rglob("*")) == files
    with pytest.raises(Error, match="batch must be MIN:OPT:MAX"):
        start(folder, batch="4")


def test_a_gpu_gets_an_engine(folder, machine):
    machine.has(89)
    first, second = (start(folder, batch="1:2:4", verify=False) for _ in range(2))
    assert (second.is_from_cache, second.path, len(machine.plans)) == (True, first.path, 1)
    assert (second.report.precision, second.report.engine["sha256"]) == ("fp16", first.report.engine["sha256"])
    with trtfuse.load(second.path) as session:
        assert_close(session.embed(TEXTS), mean_embeddings(TEXTS), 2e-2)
    assert start(second.path) == cached.Runnable(second.path, None, False)
    with pytest.raises(Error, match="--seq applies to a source"):
        start(second.path, ["--seq"])


def test_a_result_is_taken_as_it_is(result, tmp_path, cache_folder):
    result.save(path := tmp_path / "fused.onnx")
    assert start(path) == start(tmp_path) == cached.Runnable(path, None, False)
    with pytest.raises(Error, match=r"--pooling applies to a source, and .* is optimized already"):
        start(path, ["--pooling"])
    path.write_bytes(b"")
    with pytest.raises(Error, match="it is empty"):
        start(path, ["--pooling"])
    assert not entries(cache_folder)


def test_an_outdated_entry_goes_once_no_process_uses_it(folder, optimizer, cache_folder):
    unverified, old = start(folder, verify=False), start(folder)
    end_the_process()
    assert (old.is_from_cache, start(folder).is_from_cache) == (False, True)
    write_json(folder / "m1/config.json", {"pooling_mode": "max"})
    new = start(folder)
    assert not new.is_from_cache
    assert old.path.exists()
    end_the_process()
    assert start(folder).is_from_cache
    assert entries(cache_folder) == {unverified.path.parent, new.path.parent}


@pytest.mark.parametrize("name", ["model.onnx", "report.json", "manifest.json"])
def test_a_damaged_entry_is_made_again(folder, optimizer, cache_folder, name):
    made = start(folder)
    for damage in (lambda path: path.unlink(), lambda path: path.write_bytes(path.read_bytes()[::-1])):
        end_the_process()
        damage(made.path.with_name(name))
        made = start(folder)
        assert not made.is_from_cache
        assert entries(cache_folder) == {made.path.parent}
    assert start(folder).is_from_cache


def test_a_source_that_changes_meanwhile_is_not_stored(folder, optimizer):
    optimizer.meanwhile = lambda: write_json(folder / "sentence_bert_config.json", {"max_seq_length": 6})
    made = start(folder)
    assert made.path.exists()
    assert "not cached" in made.report.notes[-1]
    optimizer.meanwhile = lambda: None
    assert not start(folder).is_from_cache
    (folder / "sentence_bert_config.json").unlink()
    assert not start(folder).is_from_cache


def test_two_starts_at_once(folder, optimizer, cache_folder):
    barrier = Barrier(2, timeout=30)
    optimizer.meanwhile = barrier.wait
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(start, [folder, folder])
    assert first.path.read_bytes() == second.path.read_bytes()
    end_the_process()
    third = start(folder)
    assert third.is_from_cache
    assert entries(cache_folder) == {third.path.parent}


def test_a_failure_leaves_no_entry(folder, optimizer, cache_folder):
    optimizer.meanwhile = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        start(folder)
    assert not entries(cache_folder)


def test_an_unwritable_cache_is_refused_at_once(folder, optimizer, monkeypatch):
    optimizer.meanwhile = lambda: pytest.fail("it was optimized")
    monkeypatch.setenv("TRTFUSE_CACHE", str(folder / "model.onnx"))
    with pytest.raises(Error, match="set TRTFUSE_CACHE"):
        start(folder)


def test_a_source_that_takes_no_text_is_refused_before_it_is_optimized(folder, optimizer):
    optimizer.meanwhile = lambda: pytest.fail("it was optimized")
    with pytest.raises(Unsupported, match="give --task generate"):
        start(STORED / "t5")
    sound = '<ir_version: 10, opset_import: ["": 21]> g (float[n, 80] x) => (float[n, 80] y) { y = Relu(x) }'
    onnx.save(onnx.parser.parse_model(sound), folder / "sound.onnx")
    with pytest.raises(Unsupported, match=r"no input of token ids.*trtfuse deploy"):
        start(folder / "sound.onnx")
    write_json(folder / "config.json", {"architectures": ["WhisperForConditionalGeneration"], "num_mel_bins": 80})
    with pytest.raises(Unsupported, match=r"reads sound or images.*trtfuse deploy"):
        start(folder)
    (folder / "tokenizer.json").write_text("{}")
    with pytest.raises(Unsupported, match="takes no text, since"):
        start(folder / "model.onnx")
    for path in folder.glob("tokenizer*"):
        path.unlink()
    with pytest.raises(Unsupported, match=r"has no tokenizer.*put its tokenizer\.json beside it"):
        start(folder / "model.onnx")


def test_a_tokenizer_of_another_model_is_refused(folder):
    tokenizer(["[PAD]", "[UNK]", *map(str, range(100))]).save(str(folder / "tokenizer.json"))
    with pytest.raises(Unsupported, match="the tokenizer has 102 tokens"):
        start(folder / "model.onnx", verify=False)


@pytest.mark.parametrize(
    ("config", "change", "task"),
    [
        (T5, None, "generate"),
        (T5 | {"architectures": ["MarianMTModel"]}, None, "generate"),
        (T5, "modules", None),
        (T5, "pooling", None),
        (T5, "file", None),
        (T5, "no weights", None),
        (T5 | {"architectures": ["T5EncoderModel"]}, None, None),
        (T5 | {"architectures": ["BartModel"]}, None, None),
        (T5 | {"architectures": ["BartForSequenceClassification"]}, None, None),
        ({"architectures": ["GPT2LMHeadModel"]}, None, None),
    ],
)
def test_only_a_whole_encoder_decoder_generates_by_default(folder, monkeypatch, config, change, task):
    def stop(_, settings):
        raise Error(f"task {settings.task}")

    monkeypatch.setattr(cached, "open_source", stop)
    write_json(folder / "config.json", config)
    if change != "no weights":
        shutil.copy(folder / "config.json", folder / "model.safetensors")
    if change != "modules":
        (folder / "modules.json").unlink()
    with pytest.raises(Error, match=f"task {task}"):
        start(folder / "model.onnx" if change == "file" else folder, pooling="mean" if change == "pooling" else None)
