"""A damaged graph gives a right result or a `trtfuse.Error`."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import trtfuse
from tests.support.compare import run
from tests.support.encoders import draw, encoder, feed

OPS = ["Add", "Sub", "Mul", "Div", "MatMul", "Relu", "Softmax", "Reshape", "Transpose", "Gather", "Shape", "Nonsense"]
# These seeds leave a graph that runs. Each must be optimized, and compared with its source.
STILL_RUN = {
    5, 7, 10, 14, 15, 16, 18, 25, 28, 30, 32, 34, 35, 38, 39, 42, 45, 48, 52, 54, 55, 57, 62, 65, 74, 75, 77, 78, 81,
    82, 84, 85, 92, 95, 100, 104, 105, 107, 112, 115, 116, 118, 125, 127, 128, 130, 132, 133, 135, 138, 142, 144, 145,
    155, 157, 162, 165, 173, 174, 175, 181, 182, 183, 185, 187, 188, 192, 194, 195, 197,
}  # fmt: skip


def damaged(seed):
    rng, model = np.random.default_rng(seed), encoder(draw(seed), layers=1)
    graph = model.graph

    def pick(items):
        return items[rng.integers(len(items))]

    node, tensor, kind = pick(graph.node), pick(graph.initializer), seed % 10
    value = numpy_helper.to_array(tensor)
    if kind == 0:
        node.op_type = pick(OPS)
    elif kind == 1:
        node.input[rng.integers(len(node.input))] = pick([pick(graph.node).output[0], tensor.name, ""])
    elif kind == 2:
        node.input.reverse()
    elif kind == 3:
        attribute = pick([attribute for node in graph.node for attribute in node.attribute])
        attribute.i, attribute.ints[:] = (0, rng.permutation(5)[:4]) if attribute.ints else (rng.integers(-6, 12), [])
    elif kind == 4:
        changes = [value * 0, -value, value + 1, value[None], value.T, value.ravel()[:0], value.astype(np.float64)]
        tensor.CopyFrom(numpy_helper.from_array(np.asarray(pick(changes)), tensor.name))
    elif kind == 5:
        graph.output.append(onnx.ValueInfoProto(name=node.output[0]))
    elif kind == 6:
        declared = pick([*graph.input, *graph.output]).type.tensor_type
        pick([declared.shape.dim.pop, declared.shape.dim.add, declared.Clear, lambda: declared.ClearField("shape")])()
    elif kind == 7:
        model.opset_import[0].version = rng.integers(0, 30)
    elif kind == 8:
        node.op_type = "Identity"
        del node.input[1:], node.attribute[:]
    data = bytearray(model.SerializeToString())
    if kind == 9:
        data[rng.integers(len(onnx.GraphProto(node=graph.node).SerializeToString()))] = rng.integers(256)
    return bytes(data)


@pytest.mark.parametrize("seed", [*range(200), 321, 1444, 2539])
def test_a_damaged_graph(seed, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(damaged(seed))
    try:
        result = trtfuse.optimize(path, verify=False).model
    except trtfuse.Error as error:
        assert seed not in STILL_RUN, error
        assert len(str(error).splitlines()) == 1
        return
    source = onnx.load(path)
    try:
        inputs, _ = feed(source, (6, 6), 6)
        want = run(source, inputs)
    except Exception:  # the result need run only where the source does
        assert seed not in STILL_RUN
        return
    got = run(result, inputs)
    for name, value in want.items():
        assert np.isfinite(value).all()
        np.testing.assert_allclose(got[name], value, rtol=0, atol=1e-3 * abs(value * 1.0).max(initial=0))
