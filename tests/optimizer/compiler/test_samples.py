import numpy as np
import pytest

import trtfuse
from tests.support.repositories import ids_of, repository
from trtfuse.compiler.fuse import fuse
from trtfuse.options import Settings
from trtfuse.sources.read import read_to_run

LINES = ["w9 é w8", "雨 🙂", "w30"]


@pytest.mark.parametrize(
    ("encoding", "newline", "end"),
    [("utf-8", "\n", ""), ("utf-8-sig", "\r\n", "\r\n \r\n"), ("utf-16", "\r\n", "\r\n"), ("utf-8", "\r", "\r")],
)
def test_a_text_file_as_editors_save_it(tmp_path, encoding, newline, end):
    (tmp_path / "s.txt").write_bytes((newline.join(LINES) + end).encode(encoding))
    (batch,) = fuse(read_to_run(repository(tmp_path)), Settings(samples=tmp_path / "s.txt")).source.samples
    rows = [ids[mask == 1].tolist() for ids, mask in zip(batch["input_ids"], batch["attention_mask"])]
    assert rows == [ids_of(line) for line in LINES]


def test_a_tab_separates_a_rerankers_pair(tmp_path):
    (tmp_path / "s.tsv").write_text("w9\tw8 w7\n")
    (batch,) = fuse(
        read_to_run(repository(tmp_path, head="first")), Settings(samples=tmp_path / "s.tsv")
    ).source.samples
    assert np.array_equal(batch["input_ids"], [[2, 9, 3, 8, 7, 3]])


def test_text_needs_a_tokenizer(cli, source, tmp_path):
    (tmp_path / "s.txt").write_text("How do I reset my router?\n")
    assert cli("optimize", source, "-o", "out.onnx", "--samples", "s.txt").is_refusal("line 1", "needs a tokenizer")


def test_built_in_sentences_join_the_trials_and_the_ranges(tmp_path):
    with_text = trtfuse.optimize(repository(tmp_path), "fp16").report
    (tmp_path / "tokenizer.json").unlink()
    without = trtfuse.optimize(tmp_path, "fp16").report
    assert with_text.verification.trials == [*without.verification.trials, "built-in sentences"]
    assert with_text.ranges_from == "generated inputs and built-in sentences"
