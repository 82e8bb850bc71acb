"""Sources as ONNX Runtime's quantizer writes them, and what a result holds in 8 bits."""

from types import SimpleNamespace

import numpy as np
import onnx
import onnx.inliner
from onnx import numpy_helper
from onnxruntime import quantization

from tests.support.encoders import feed

SYMMETRIC = {"ActivationSymmetric": True, "OpTypesToExcludeOutputQuantization": ["MatMul", "Gemm"]}


def statically(source, path, ops=("MatMul", "Gemm"), options=SYMMETRIC, **arguments):
    feeds = iter([feed(source, (20, 9, 14, 20), 20)[0], feed(source, (40, 33), 40)[0]])
    reader = SimpleNamespace(get_next=lambda: next(feeds, None))
    quantization.quantize_static(source, path, reader, op_types_to_quantize=ops, extra_options=options, **arguments)
    return path


def dynamically(source, path):
    quantization.quantize_dynamic(source, path)
    return path


def products(model):
    """For each product with a weight in 8 bits: that weight's type, the stored scale of x or None, and its scales."""
    graph = onnx.inliner.inline_local_functions(model).graph
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    writers, found = {name: node for node in graph.node for name in node.output}, []
    for node in graph.node:
        x, weight = (writers.get(name) for name in (*node.input, "", "")[:2])
        if node.op_type == "MatMul" and weight and weight.op_type == "DequantizeLinear":
            x_scale = stored[x.input[1]] if x.op_type == "DequantizeLinear" else None
            found.append((stored[weight.input[0]].dtype.name, x_scale, stored[weight.input[1]]))
    return found


def with_scaled(model, name, factor):
    """A copy in which that stored tensor is multiplied."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    (tensor,) = (tensor for tensor in model.graph.initializer if tensor.name == name)
    values = numpy_helper.to_array(tensor)
    tensor.CopyFrom(numpy_helper.from_array(np.asarray(values * factor, values.dtype), name))
    return model


def loss(got, want):
    return float(np.linalg.norm(got.astype(float) - want) / np.linalg.norm(want.astype(float)))
