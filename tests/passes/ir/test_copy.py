"""`Graph.copy`, on which every retry relies."""

from dataclasses import replace

import numpy as np
import onnx_graphsurgeon as gs
import pytest

import trtfuse
from tests.support.encoders import draw, encoder
from trtfuse.driver.loop import Compilation, open_source
from trtfuse.options import Settings


def compilation_of(source):
    settings = Settings(verify=False)
    return Compilation(open_source(source, settings), settings)


def test_a_copy_shares_its_weights_and_nothing_else():
    graph = compilation_of(encoder()).fused(()).graph
    copy = graph.copy()
    for node, twin in zip(graph.nodes(), copy.nodes(), strict=True):
        assert (twin.name, twin.op, twin.attrs) == (node.name, node.op, node.attrs)
        assert twin is not node
        for tensor, other in zip([*node.inputs, *node.outputs], [*twin.inputs, *twin.outputs], strict=True):
            assert other is not tensor
            assert (other.name, copy.source_name(other)) == (tensor.name, graph.source_name(tensor))
            if isinstance(tensor, gs.Constant):
                assert np.shares_memory(other.values, tensor.values)


@pytest.mark.parametrize("seed", range(4))
def test_an_attempt_gives_the_same_model_after_any_others(seed):
    source = encoder(draw(seed))
    compilation = compilation_of(source)
    first = compilation.first_attempt(precision=None)
    for precision, varlen, target, quantize in [
        ("fp16", "packed", "native", "int8"),
        ("bf16", "inside", "plugin", None),
        ("fp16", "off", "native", None),
        ("fp32", "packed", "plugin", None),
    ]:
        attempt = replace(first, precision=precision, varlen=varlen, target=target, quantize=quantize)
        alone = trtfuse.optimize(source, precision, varlen, target, quantize=quantize, verify=False)
        assert compilation.first_that_passes(attempt).lowered.model.whole() == alone.model
