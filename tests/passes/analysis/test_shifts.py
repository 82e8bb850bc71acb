"""Left padding under varlen packed."""

import numpy as np
import pytest

import trtfuse
from tests.support.compare import assert_close, assert_same_in_a_session, run
from tests.support.embedders import embedder
from tests.support.encoders import encoder, feed


def packed(source, **options):
    return trtfuse.optimize(source, varlen="packed", **{"verify": False} | options)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"angles": "table", "band": "window", "head": "mean"},
        {"angles": "counted", "head": "flagged"},
        {"angles": "input", "mutation": "uneven angles", "head": "flipped"},
        {"rotation": "", "relative": True},
    ],
    ids=str,
)
def test_padding_on_either_side(changes):
    source = embedder(**changes)
    result = packed(source, verify=True)
    assert any("left padding" in trial for trial in result.report.verification.trials)
    for padding in ("left", "right"):
        assert_same_in_a_session(source, result, padding)
    with pytest.raises(trtfuse.Error, match="padding between real tokens"):
        trtfuse.load(result).run(feed(source, padding="holes")[0])


@pytest.mark.parametrize(
    "source",
    [
        encoder(),
        *(embedder(mutation=name) for name in ("absolute positions", "uneven angles", "no sign", "two bases")),
        *(embedder(head=name) for name in ("counted", "first")),
    ],
)
def test_left_padding_is_refused_where_it_changes_the_source(source):
    (right, real), (left, _) = feed(source), feed(source, padding="left")
    left["ids"][real[:, ::-1]] = right["ids"][real]
    (a,), (b,) = run(source, right).values(), run(source, left).values()
    assert abs(a[real] - b[real[:, ::-1]] if a.ndim == 3 else a - b).max() > 1e-3
    with pytest.raises(trtfuse.Error, match="needs right padding"):
        trtfuse.load(packed(source)).run(left)


@pytest.mark.parametrize("target", ["plugin", "native"])
def test_the_last_column_is_the_last_token(target):
    source = embedder(head="last column", band="causal", layers=2)
    session = trtfuse.load(packed(source, target=target, verify=True))
    inputs, real = feed(source, padding="left")
    want = run(source, inputs)["pooled"]
    assert_close(session.run(inputs)["pooled"], want)
    assert_close(session.run({"ids": [row[own] for row, own in zip(inputs["ids"], real)]})["pooled"], want)
    with pytest.raises(trtfuse.Error, match="pools at column -1, which is padding in row 0"):
        session.run(feed(source)[0])


def test_the_last_column_with_absolute_positions_does_not_pack():
    with pytest.raises(trtfuse.Unsupported, match="pools at the last column"):
        packed(embedder(head="last column", mutation="absolute positions"))


def test_samples_for_a_last_column_pooler_are_padded_on_the_left(tmp_path):
    (tmp_path / "samples.jsonl").write_text("[4, 5, 6]\n[7]\n")
    result = packed(embedder(head="last column"), verify=True, samples=tmp_path / "samples.jsonl")
    assert "sample batch 1" in result.report.verification.trials


def test_outputs_go_back_to_where_the_tokens_were():
    source = embedder()
    real = np.array([[0, 0, 1, 1, 0], [1, 0, 0, 0, 0], [0, 0, 0, 0, 0], [0, 1, 1, 1, 1]], bool)
    inputs = {"ids": np.arange(1, 21).reshape(4, 5) * real, "mask": real.astype(np.int64)}
    got = trtfuse.load(packed(source)).run(inputs)["states"]
    assert_close(got[real], run(source, inputs)["states"][real])
    assert not got[~real].any()


def test_left_padded_lists_without_their_mask_are_refused():
    with pytest.raises(trtfuse.Error, match="looks padded with 0"):
        trtfuse.load(packed(embedder())).run({"ids": [[0, 5, 6], [4, 5, 6]]})
