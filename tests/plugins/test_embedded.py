"""Three uses of embedded plugins that NVIDIA's documents and samples do not cover.

Each runs where full TensorRT has a GPU. On stand-ins it shows only that its graph has the use in question.
"""

import onnx
import pytest

import trtfuse
from tests.support.compare import assert_close, run
from tests.support.encoders import encoder, feed
from trtfuse.engine.toolchain import toolchain_that_runs
from trtfuse.plugins.ops.base import PluginOp
from trtfuse.plugins.ops.catalog import OPS
from trtfuse.runtime.backends.trt_contexts import CALLS_TO_REPLAY

TOOLCHAIN = toolchain_that_runs()
needs_plugins = pytest.mark.skipif(not TOOLCHAIN or TOOLCHAIN.why_no_plugins(), reason="needs full TensorRT and a GPU")


@pytest.fixture(params=[pytest.param("TensorRT", marks=needs_plugins), "stand-ins"])
def embedded(request, tmp_path):
    """Builds an engine, compares it with its source at several shapes, and gives the graph's nodes."""
    if request.param == "stand-ins":
        request.getfixturevalue("machine").has(90, full="11.2.1")

    def check(source, varlen):
        result = trtfuse.build(source, tmp_path / "e", "fp16", varlen, "plugin", verify=False)
        with trtfuse.load(tmp_path / "e") as session:
            for lengths in [(5, 2, 9), (40,), (1, 1)] + [(17, 3, 30, 8)] * CALLS_TO_REPLAY:
                inputs, real = feed(source, lengths, max(lengths))
                assert_close(session.run(inputs)["states"][real], run(source, inputs)["states"][real], 2e-2)
        nodes = result.model.graph.node
        assert all(attribute(node, "aot") for node in nodes if isinstance(OPS.get(node.op_type), PluginOp))
        return nodes

    return check


def attribute(node, name):
    return onnx.helper.get_node_attr_value(node, name)


def test_one_tensor_as_three_inputs(embedded):
    (attention,) = (node for node in embedded(encoder(), "packed") if node.op_type == "FusedAttentionPacked")
    assert len(set(attention.input[:3])) == 1


def test_one_op_with_two_kernels(embedded):
    source = encoder()
    last = [node for node in source.graph.node if node.op_type == "LayerNormalization"][-1]
    last.attribute[0].f = 4.0  # its epsilon, which is compiled in. With the other kernel the result is twice as large.
    epsilons = [attribute(node, "epsilon") for node in embedded(source, "packed") if node.op_type == "SkipNorm"]
    assert epsilons == pytest.approx([1e-3, 4.0])


def test_behind_a_size_that_depends_on_values(embedded):
    behind, plugins = set(), set()
    for node in embedded(encoder(), "inside"):
        if node.op_type == "NonZero" or behind.intersection(node.input):
            behind.update(node.output)
            plugins.add(node.op_type)
    assert plugins >= {"SkipNorm", "FusedAttentionPacked"}
