"""TensorRT takes no uint8 between nodes."""

import numpy as np
import onnx
import pytest

import trtfuse
from tests.support.compare import graph, run
from tests.support.custom_encoders import assert_right, custom, unseen_inputs


def inner_bytes(model):
    inferred = onnx.shape_inference.infer_shapes(model).graph.value_info
    return [info.name for info in inferred if info.type.tensor_type.elem_type == onnx.TensorProto.UINT8]


@pytest.mark.parametrize("varlen", ["off", "packed"])
def test_a_mask_of_bytes(varlen):
    source = custom(head=lambda m, x: m.op("Mul", x, m.floats(m.op("Unsqueeze", "mask", [2]))))
    source.graph.input[1].type.tensor_type.elem_type = onnx.TensorProto.UINT8
    result = trtfuse.optimize(source, varlen=varlen, target="native")
    assert not inner_bytes(result.model)
    inputs, real = unseen_inputs(source)
    assert_right(source, result, inputs | {"mask": real.astype(np.uint8)}, real)


def test_bytes_still_wrap_around():
    body = "c = Cast<to = 2>(x)  d = Sub(c, three)  e = Mul(d, d)  y = Cast<to = 7>(e)"
    source = graph(f"(int64[b, s] x) => (int64[b, s] y) {{{body}}}", three=np.uint8(3))
    model, x = trtfuse.optimize(source).model, {"x": np.arange(-700, 700).reshape(2, -1)}
    assert not inner_bytes(model)
    np.testing.assert_array_equal(run(model, x)["y"], run(source, x)["y"])
