"""A new fused op is one module, one pass and one line. This adds one to a copy of the source, and uses it."""

import os
import shutil
import subprocess
import sys

from tests.support import ROOT

OP = """
from dataclasses import dataclass

from .base import FusedOp, Role


@dataclass(frozen=True)
class ScaledSine(FusedOp):
    family = op_type = "ScaledSine"
    token_wise = True
    attributes = {"factor": float}
    roles = {"x": Role.ROWS}

    def body(self):
        return "f = Constant<value_float: float = @factor>()  g = CastLike(f, x)  s = Sin(x)  out = Mul(s, g)"

    def results(self, inputs, attrs):
        return [inputs[0]]


VARIANTS = [ScaledSine()]
"""

PASS = """
from trtfuse.plugins.ops.scaled_sine import ScaledSine

from ..ir.traversal import producer


def fuse_scaled_sine(graph):
    graph.rewrite([node for node in graph.nodes("Mul") if producer(node.inputs[0], "Sin")], _fuse, "ScaledSine")


def _fuse(graph, node):
    (y,) = graph.add_fused(ScaledSine(), producer(node.inputs[0]).inputs, factor=graph.scalar(node.inputs[1]))
    graph.replace(node.outputs[0], y)
"""

LINE = """
from trtfuse.passes.fuse.scaled_sine import fuse_scaled_sine

FUSION.append(Pass("scaled-sine", fuse_scaled_sine))
"""

USE = """
import json, sys
import numpy as np, onnx, pytest, trtfuse
from tests.support.compare import ops
from tests.support.encoders import encoder
from tests.support.examples import COUNTS
from trtfuse.cli import main

source = encoder()
source.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(3), "three"))
source.graph.node.append(onnx.helper.make_node("Sin", ["states"], ["sine"]))
source.graph.node.append(onnx.helper.make_node("Mul", ["sine", "three"], ["waves"]))
source.graph.output[0].name = "waves"

result = trtfuse.optimize(source, "fp16", "packed")
assert result.report.counts == COUNTS | {"ScaledSine": 1}
last = [node.op_type for node in result.model.graph.node[-3:]]
assert last == ["SkipNorm", "ScaledSine", "Cast"], last  # on packed rows, and in half precision
assert "ScaledSine" not in ops(trtfuse.optimize(source, "fp16", "packed", "native").model)
assert trtfuse.verify(source, result, "kernels").ran == "kernels"

assert trtfuse.optimize(encoder()).report.counts == COUNTS
with pytest.raises(trtfuse.CheckFailed, match="ScaledSine fell from 1 to 0"):
    trtfuse.check(encoder(), {"ScaledSine": 1})
onnx.save(source, "model.onnx")
main(["explain", "model.onnx", "--html", "page.html"])
"""


def test_a_new_op_needs_no_other_change(tmp_path):
    package = tmp_path / "trtfuse"
    shutil.copytree(ROOT / "optimizer", package)
    for folder in ("passes", "plugins"):
        shutil.copytree(ROOT / folder, package / folder)
    (package / "plugins/ops/scaled_sine.py").write_text(OP)
    (package / "passes/fuse/scaled_sine.py").write_text(PASS)
    with open(package / "compiler/pass_list.py", "a") as file:
        file.write(LINE)
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])}
    done = subprocess.run([sys.executable, "-c", USE], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "1 ScaledSine" in done.stdout
    assert "1 ScaledSine" in (tmp_path / "page.html").read_text()
