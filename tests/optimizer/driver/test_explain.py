from html.parser import HTMLParser

import onnx

import trtfuse
from tests.support.encoders import encoder

NAME = "<script>alert(1)</script>[red]\x1b[2J\"'"


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def test_each_layer_is_shown(cli, tmp_path):
    onnx.save(encoder(layers=3), tmp_path / "model.onnx")
    status, out, _ = cli("explain", "model.onnx")
    assert status == 0
    assert [line[:8] for line in out.splitlines() if line.startswith("Layer")] == ["Layer 1:", "Layer 2:", "Layer 3:"]
    assert "3 FusedAttention" in out
    assert "0 missed" in out


def test_a_miss_has_its_node_its_reason_and_advice_and_names_stay_text(cli, tmp_path):
    model = encoder(layers=2, mutation="probabilities out")
    next(node for node in model.graph.node if node.op_type == "Softmax").name = NAME
    onnx.save(model, tmp_path / "model.onnx")
    out = cli("explain", "model.onnx", "--html", "page.html").out
    assert "FusedAttention missed at node '<script>alert(1)</script>[red]" in out
    assert "What to do: " in out
    assert "\x1b" not in out
    page = Page((tmp_path / "page.html").read_text())
    assert "<script>alert(1)</script>" in page.text
    assert "svg" in page.tags
    assert not {"script", "link", "img"} & page.tags
    assert "src" not in page.attributes


def test_it_says_whether_the_model_packs():
    assert "It packs" in str(trtfuse.explain(encoder(head="mean")))
    explanation = trtfuse.explain(encoder(head="unmasked mean"))
    assert "It does not pack: padded positions reach a result through ReduceMean node" in str(explanation)
    assert not explanation.report.varlen_applies
