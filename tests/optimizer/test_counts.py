import json

import onnx
import pytest

import trtfuse
from tests.support.embedders import embedder
from tests.support.encoders import encoder
from tests.support.examples import COUNTS

pytestmark = pytest.mark.usefixtures("fused_once")


@pytest.fixture
def check(cli, source, tmp_path):
    def run(counts, *flags, model=None):
        if model:
            onnx.save(model, source)
        (tmp_path / "counts.json").write_bytes(counts if isinstance(counts, bytes) else json.dumps(counts).encode())
        return cli("check", source, "--expect", "counts.json", "--no-verify", *flags)

    return run


def test_a_drop_fails_and_names_the_node(check):
    status, out, _ = check(COUNTS, model=encoder(mutation="probabilities out"))
    (miss,) = [m for m in trtfuse.optimize("model.onnx").report.missed if m.family == "FusedAttention"]
    assert status == 1
    assert "FusedAttention fell from 1 to 0" in out
    assert miss.node in out
    assert miss.reason in out


def test_a_rise_passes_with_a_note(check):
    status, out, _ = check({"SkipNorm": 1})
    assert status == 0
    assert "SkipNorm rose from 1 to 2" in out


@pytest.mark.parametrize("before", [b"", b"{}", b'{"SkipNorm": 9}'])
def test_update_rewrites_the_file(check, tmp_path, before):
    assert check(before, "--update").status == 0
    assert json.loads((tmp_path / "counts.json").read_text()) == COUNTS


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_a_file_saved_on_windows(check, encoding):
    assert check(json.dumps(COUNTS, indent=1).replace("\n", "\r\n").encode(encoding)).status == 0


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (b'{"Attention": 1}', "unknown family 'Attention'"),
        *((b'{"SkipNorm": %s}' % bad, "whole number") for bad in (b"-1", b'"2"', b"true", b"1.5", b"null", b"NaN")),
        (b'{"SkipNorm": 9, "SkipNorm": 1}', "twice"),
        (b"{}", "from family to count"),
        (b"[]", "from family to count"),
        (b'{"SkipNorm": 2,}', "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b"\xe9\xe9\xe9", "UTF-8"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_a_bad_file_is_refused_and_kept(check, tmp_path, text, words):
    assert check(text).is_refusal("counts.json", words)
    assert (tmp_path / "counts.json").read_bytes() == text


def test_a_missing_file_points_to_update(cli, source):
    assert cli("check", source, "--expect", "counts.json").is_refusal("--update")


def test_from_python():
    assert trtfuse.check(encoder(), COUNTS).counts == COUNTS
    with pytest.raises(trtfuse.CheckFailed, match="SkipNorm fell from 3 to 2"):
        trtfuse.check(encoder(), {"SkipNorm": 3})


def test_github_actions_get_annotations_and_a_summary(check, tmp_path, monkeypatch):
    model = encoder(mutation="probabilities out")
    next(node for node in model.graph.node if node.op_type == "Softmax").name = "a|<b>\n::add-mask::c"
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary.md"))
    commands = [line for line in check(COUNTS, model=model).out.splitlines() if line.lstrip().startswith("::")]
    assert commands[0] == "::error file=counts.json,title=trtfuse::FusedAttention fell from 1 to 0"
    assert all(line.startswith(("::error ", "::warning ", "::notice ")) for line in commands)
    summary = (tmp_path / "summary.md").read_text()
    assert "| FusedAttention | 1 | 0 | **fell** |" in summary
    assert "a&#124;&#60;b&#62;" in summary


def test_lost_packing_fails_with_the_node(cli, tmp_path):
    for head, status in (("mean", 0), ("unmasked mean", 1)):
        onnx.save(encoder(head=head), tmp_path / "m.onnx")
        assert cli("check", "m.onnx", "--expect", "c.json", "--update").status == 0
        outcome = cli("check", "m.onnx", "--expect", "c.json", "--varlen", "packed")
        assert outcome.status == status
        assert ("through ReduceMean node" in outcome.out) == bool(status)
    with pytest.raises(trtfuse.CheckFailed, match="cannot remove padding"):
        trtfuse.check(tmp_path / "m.onnx", tmp_path / "c.json", varlen="packed")


BEFORE_ROTARY = {"FusedAttention": 2, "EmbedNorm": 1, "SkipNorm": 4, "FullyConnected": 12}


@pytest.mark.parametrize("changes", [{}, {"rotation": ""}], ids=["rotary", "grouped"])
def test_a_count_that_fell_because_more_was_fused_is_a_note(changes, check):
    status, out, _ = check(BEFORE_ROTARY, model=embedder(layers=2, **changes))
    assert status == 0
    assert "FullyConnected fell from 12 to 8, only because more was fused" in out


def test_counts_from_before_attention_fused_still_pass():
    source = embedder(layers=2, rotation="", kv_heads=4, softcap=3.0)
    assert trtfuse.check(source, BEFORE_ROTARY | {"FusedAttention": 0}, verify=False).counts["FullyConnected"] == 8


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (embedder(layers=2), BEFORE_ROTARY | {"FullyConnected": 13}),
        (embedder(layers=2), {"FullyConnected": 9, "Rotary": 2}),
        (embedder(layers=1), {"FullyConnected": 12}),
        (encoder(layers=2), BEFORE_ROTARY),
    ],
)
def test_merging_excuses_no_real_drop(source, expected):
    with pytest.raises(trtfuse.CheckFailed, match="FullyConnected fell"):
        trtfuse.check(source, expected, verify=False)
