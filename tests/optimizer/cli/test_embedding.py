import json
import os
import signal
from dataclasses import replace
from types import SimpleNamespace

import msgspec
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import trtfuse
from tests.support.compare import assert_close
from tests.support.repositories import TEXTS, WORDS, add_modules, mean_embeddings, repository, write_json
from trtfuse.corpus import blocks
from trtfuse.corpus.vectors import VectorFile
from trtfuse.formats.metadata import read_metadata

LINES = [text.strip("\n") for text in TEXTS]
WANT = mean_embeddings(LINES)
EARLIER = b"an earlier file"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = repository(tmp_path_factory.mktemp("embedder"))
    add_modules(made, ("Pooling", {"pooling_mode_mean_tokens": True}))
    write_json(made / "config_sentence_transformers.json", {"prompts": {"query": "w20 "}})
    return made


@pytest.fixture(scope="module")
def result(folder, tmp_path_factory):
    path = tmp_path_factory.mktemp("result") / "fused.onnx"
    trtfuse.optimize(folder, verify=False).save(path)
    return path


@pytest.fixture
def embed(cli, tmp_path, monkeypatch):
    """Embeds t.txt in blocks of four. A failure must leave the folder as it was."""
    monkeypatch.setattr(blocks, "_BLOCK_TEXTS", 4)
    (tmp_path / "t.txt").write_text("\n".join(LINES) + "\n", "utf-8")
    (tmp_path / "out.npy").write_bytes(EARLIER)

    def run(model, *flags, texts="t.txt", output="out.npy"):
        before = sorted(tmp_path.iterdir())
        outcome = cli("embed", model, texts, "-o", output, *flags)
        assert sorted(tmp_path.iterdir()) == before
        assert outcome.status == 0 or (tmp_path / "out.npy").read_bytes() == EARLIER
        return outcome

    return run


@pytest.fixture
def piped(monkeypatch):
    reading, writing = os.pipe()

    def fill(content):
        with open(writing, "wb") as pipe:
            pipe.write(content)

    with open(reading) as stdin:
        monkeypatch.setattr("sys.stdin", stdin)
        yield fill


@pytest.fixture
def no_slow_work(monkeypatch):
    monkeypatch.setattr("trtfuse.driver.loop.fuse", lambda *_, **__: pytest.fail("it was fused"))
    monkeypatch.setattr(VectorFile, "append", lambda *_: pytest.fail("it was run"))


def test_each_line_gets_its_row_with_progress_in_the_log(embed, result):
    status, out, err = embed(result)
    assert (status, np.load("out.npy").dtype) == (0, np.float32)
    assert_close(np.load("out.npy"), WANT)
    assert "out.npy (float32, shape [6, 32])" in out
    assert err.startswith("Embedding: 0 of 6 lines (0%)\n")
    assert err.splitlines()[-1].startswith("Embedding: 6 of 6 lines (100%)")


def test_json_from_a_pipe_with_every_option(embed, result, piped, monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    piped("".join(json.dumps({"body": line}) + "\n" for line in LINES * 2).encode("utf-16"))
    flags = "--field body --prompt-name query --dimensions 8 --normalize --threads 1 --device 0"
    assert embed(result, *flags.split(), texts="-").status == 0
    cut = mean_embeddings([f"w20 {line}" for line in LINES * 2])[:, :8]
    assert_close(np.load("out.npy"), cut / np.linalg.norm(cut, axis=1, keepdims=True))
    assert os.environ == {"RAYON_NUM_THREADS": "1"}


def test_an_empty_file_gives_no_rows(embed, result):
    assert embed(result, texts=os.devnull).status == 0
    assert np.load("out.npy").shape == (0, 32)


def test_a_source_is_optimized_and_verified_first(embed, folder):
    outcome = embed(folder, "--max-length", 6, "--prompt", "w21 ")
    assert "(fp32, varlen packed)" in outcome.out
    assert "trials against the source" in outcome.out
    assert_close(np.load("out.npy"), mean_embeddings([f"w21 {line}" for line in LINES], 6))


def test_with_a_gpu_a_source_runs_as_an_engine(embed, folder, machine):
    machine.has(89)
    assert "TensorRT" in embed(folder, "--precision", "fp32", "--no-verify").out.splitlines()[-1]
    assert_close(np.load("out.npy"), WANT)


def test_an_engine_is_a_result(embed, result, machine, tmp_path):
    machine.has(89)
    trtfuse.build(result, tmp_path / "e", "fp32", verify=False)
    assert embed("e", output="e.json").is_refusal("cannot write e.json")
    assert embed("e").status == 0
    assert_close(np.load("out.npy"), WANT)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--pooling mean", "--pooling applies to a source"),
        ("--no-verify", "--no-verify applies to a source"),
        ("--revision v1", "revision chooses among"),
        ("--prompt-name title", "no prompt 'title'"),
        ("--dimensions 33", "32"),
        ("--device 7", "no GPU 7"),
        ("--field text", "line 1 is not valid JSON"),
    ],
)
def test_options_that_a_result_cannot_take(embed, result, no_slow_work, flags, cause):
    assert embed(result, *flags.split()).is_refusal(cause)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--pooling tokens", "no dense vector"),
        ("--pooling none", "--pooling auto"),
        ("--prompt-name title", "no prompt"),
        ("--dimensions 33", "only 32"),
    ],
)
def test_options_that_a_source_cannot_take(embed, folder, no_slow_work, flags, cause):
    assert embed(folder, *flags.split()).is_refusal(cause)


def test_a_model_that_cannot_embed_is_refused_before_any_export(embed, source, tmp_path, no_slow_work):
    assert embed(source).is_refusal("has no tokenizer")
    plain = repository(tmp_path / "m")
    assert embed(plain / "model.onnx").is_refusal("--pooling mean")
    (plain / "model.onnx").rename(plain / "model.safetensors")
    write_json(plain / "config.json", {"architectures": ["BertModel"]})
    assert embed(plain).is_refusal("--pooling mean")
    write_json(plain / "config.json", {"architectures": ["BertForSequenceClassification"]})
    assert embed(plain).is_refusal("scores or classifies")


def test_a_bad_last_line_is_found_before_any_work(embed, folder, result, tmp_path, no_slow_work):
    (tmp_path / "t.txt").write_bytes(b"w9\n" * 50 + b"\xff")
    assert embed(folder).is_refusal("t.txt, line 51")
    assert embed(result).is_refusal("t.txt, line 51")


def test_a_bad_line_in_a_pipe_leaves_nothing(embed, result, piped):
    piped(b"w9\n" * 9 + b"\xff\n")
    outcome = embed(result, texts="-")
    assert outcome.status == 2
    assert outcome.err.splitlines()[-1].startswith("error: standard input, line 10 is not UTF-8")


@pytest.mark.parametrize(
    ("bad", "cause"), [("w11", "output 'sentence_embedding' holds inf or NaN; "), ("w9 " * 20, "the text that starts")]
)
def test_a_text_that_fails_is_named_by_its_line(embed, result, tmp_path, bad, cause):
    model = onnx.load(result)
    table = next(tensor for tensor in model.graph.initializer if tensor.dims[:1] == [len(WORDS)])
    rows = numpy_helper.to_array(table).copy()
    rows[WORDS.index("w11")] = np.nan
    table.CopyFrom(numpy_helper.from_array(rows, table.name))
    metadata = read_metadata(model)
    msgspec.structs.replace(metadata, text=replace(metadata.text, refuses_longer=True)).write(model)
    onnx.save(model, "broken.onnx")
    (tmp_path / "t.txt").write_text("\n".join(["w9"] * 6 + [bad, bad, "w9"]))
    message = embed("broken.onnx").err.splitlines()[-1]
    assert message.startswith(f"error: t.txt, line 7: {cause}")
    with pytest.raises(trtfuse.Error) as alone:
        trtfuse.load("broken.onnx").embed([bad])
    assert message.endswith(str(alone.value).rpartition("; ")[2])  # its advice, and nothing after that


def test_outputs_that_cannot_be_written(embed, result, folder, monkeypatch, no_slow_work):
    for output in ("t.txt", result, ".", "t.txt/out.npy", "-"):
        assert embed(result, output=output).is_refusal("cannot write")
    assert embed(folder, output=folder / "model.onnx").is_refusal("cannot write")
    with open("t.txt") as stdin:
        monkeypatch.setattr("sys.stdin", stdin)
        assert embed(result, texts="-", output="t.txt").is_refusal("the texts are read from it")
    assert embed(result, texts="absent.txt").is_refusal("cannot read absent.txt")
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(total=10**9, free=100))
    assert embed(result).is_refusal("cannot write out.npy", "MB free")


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_the_earlier_file(embed, result, monkeypatch, ending):
    append = VectorFile.append
    monkeypatch.setattr(VectorFile, "append", lambda *given: (append(*given), signal.raise_signal(ending)))
    assert embed(result).status == 128 + ending
