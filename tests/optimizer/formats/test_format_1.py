"""A file as each format stored it. These are never written again."""

import numpy as np
import pytest

import trtfuse
from tests.support import DATA

FUSED = DATA / "format-1/fused.onnx"


@pytest.mark.parametrize("runtime", ["onnxruntime", "kernels"])
def test_a_fused_file_of_format_1_runs(runtime):
    pooled = trtfuse.load(FUSED, runtime).run({"ids": [[3, 1, 4], [1, 5]]})["pooled"]
    from_the_source = [[0.81511, -1.2455, 1.03765], [-0.65936, -1.21254, -0.58953]]
    np.testing.assert_allclose(pooled[:, :3], from_the_source, atol=1e-4)


def test_a_fused_file_of_format_1_can_be_taken_further():
    assert trtfuse.optimize(FUSED, "fp16", target="native").report.varlen == "packed"
