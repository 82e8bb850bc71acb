"""Run one fused op twice: with its stored body, and with the body that `load` gives it on a CPU."""

import onnx
from onnx import helper, numpy_helper

from tests.support.compare import run
from trtfuse.plugins.ops.base import DOMAIN, OPSET, Role
from trtfuse.runtime.cpu.bodies import use_cpu_bodies


def model_of(op, arrays, **attrs):
    """Returns the model and its feed. Weights and tables of biases are stored in it."""
    stored = op.inputs_with(Role.WEIGHT) + (["relative"] if "relative" in arrays else [])
    feed = {name: value for name, value in arrays.items() if name not in stored}
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), [None] * x.ndim)
        for name, x in feed.items()
    ]
    node = helper.make_node(op.op_type, op.inputs, ["out"], domain=DOMAIN, **attrs)
    weights = [numpy_helper.from_array(arrays[name], name) for name in stored]
    graph = helper.make_graph([node], "op", inputs, [onnx.ValueInfoProto(name="out")], weights)
    opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid(DOMAIN, 1)]
    return helper.make_model(graph, opset_imports=opsets, functions=[op.function()], ir_version=11), feed


def stored_and_loaded(op, arrays, **attrs):
    """The two outputs. It fails if the op kept its stored body."""
    model, feed = model_of(op, arrays, **attrs)
    stored = run(model, feed)["out"]
    use_cpu_bodies(model, {})
    assert op.op_type not in [node.op_type for node in model.graph.node]
    return stored, run(model, feed)["out"]
