import re

import onnx
import pytest

import trtfuse
from tests.support import ROOT
from tests.support.compare import assert_same_on_noise, graph
from trtfuse.compiler.pass_list import PASS_NAMES

GUARDED = """(float[b, s, 16] x, float[b, s, 16] r) => (float[b, s, 16] y) {
    total = Add(x, r)
    bad = IsNaN(total)
    safe = Where(bad, zero, total)
    y = LayerNormalization(safe, gamma, beta)
}"""


@pytest.fixture
def model():
    return graph(GUARDED, zero=0.0, gamma=(16,), beta=(16,))


def test_the_worked_example_of_a_pass(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(model, "model.onnx")
    (code,) = re.findall(r"```python\n(def drop_nan_guards.*?)```", (ROOT / "docs/usage.md").read_text(), re.DOTALL)
    exec(code, scope := {"trtfuse": trtfuse})
    assert trtfuse.optimize(model).report.counts["SkipNorm"] == 0
    assert scope["result"].report.counts["SkipNorm"] == 1
    assert_same_on_noise(model, scope["result"].model)


def test_a_pass_that_fails_is_named(model):
    with pytest.raises(trtfuse.Error, match="pass <lambda> failed: IndexError"):
        trtfuse.optimize(model, after=[lambda graph: graph.nodes[99]])


def test_every_pass_and_every_key_of_a_report_is_described(model):
    assert all(f"`{name}`" in (ROOT / "docs/architecture.md").read_text() for name in PASS_NAMES)
    report = trtfuse.optimize(model).report.to_dict()
    assert all(f"`{key}`" in (ROOT / "docs/formats.md").read_text() for key in (*report, *report["verification"]))
