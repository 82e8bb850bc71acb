import pytest

import trtfuse
from tests.support.embedders import embedder
from trtfuse.cli.summary import say_report


@pytest.mark.parametrize(
    ("changes", "options", "words"),
    [
        ({"band": "window"}, {"varlen": "inside"}, "depends on distances"),
        ({}, {"varlen": "packed", "skip": ["rotary", "share-kv"]}, "its Expand is not known to treat each token alone"),
        ({}, {"varlen": "packed", "target": "native"}, "ONNX's Attention takes padded rows"),
    ],
)
def test_the_summary_says_why(changes, options, words, capsys):
    say_report(trtfuse.optimize(embedder(**changes), verify=False, **options).report, "out")
    assert words in " ".join(capsys.readouterr().out.split())


def test_explain_says_it_beforehand():
    skip = ["rotary", "share-kv"]
    explanation = trtfuse.explain(embedder(layers=2), skip=skip)
    assert "packed rows are padded again at node" in str(explanation)
    packed = trtfuse.optimize(embedder(layers=2), varlen="packed", skip=skip, verify=False)
    assert explanation.report.padded_again == packed.report.padded_again
    assert "padded again" not in str(trtfuse.explain(embedder(layers=2, head="flagged")))
