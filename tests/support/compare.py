"""Compare a result with its source in stock ONNX Runtime, independently of the product's own verification."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

import trtfuse
from tests.support.encoders import feed


def runner(model):
    """A function from inputs to named outputs. Loading a model takes longer than running it."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(None, inputs)))


def run(model, inputs):
    return runner(model)(inputs)


def ops(model):
    return Counter(node.op_type for node in model.graph.node)


def graph(text, opset=20, **weights):
    """A weight is an array, or the shape of a random one."""
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1, "custom": 1]> g {text}'
    )
    rng = np.random.default_rng(0)
    for name, value in weights.items():
        array = rng.normal(size=value) if isinstance(value, tuple) else np.asarray(value)
        model.graph.initializer.append(
            numpy_helper.from_array(array.astype("f") if array.dtype.kind == "f" else array, name)
        )
    return model


def assert_close(got, want, tolerance=1e-4):
    assert got.shape == want.shape
    assert got.dtype == want.dtype
    assert abs(got.astype(float) - want).max() <= tolerance * abs(want).max()


def packed(inputs, real):
    lengths = real.sum(1)
    rows = {name: value[real] for name, value in inputs.items() if name == "ids"}
    return rows | {
        "cu_seqlens": np.cumsum([0, *lengths]).astype(np.int32),
        "max_seqlen": np.zeros(lengths.max(), np.int32),
    }


def assert_same_encoder(source, result, varlen="off", tolerance=1e-4):
    run_source, run_result = runner(source), runner(result)
    for padding in ("right",) if varlen == "packed" else ("right", "left", "holes"):
        inputs, real = feed(source, (5, 2, 14), 15, padding)
        want, got = run_source(inputs), run_result(packed(inputs, real) if varlen == "packed" else inputs)
        assert list(got) == list(want)
        for name, value in want.items():
            assert np.isfinite(got[name]).all()
            if value.ndim == 3:
                assert_close(got[name] if varlen == "packed" else got[name][real], value[real], tolerance)
            elif real[:, 0].all():
                assert_close(got[name], value, tolerance)


def assert_same_in_a_session(source, result, padding, tolerance=1e-4, runtime=None, lengths=(5, 2, 14), seq=15):
    """`load` gives the source's outputs on a batch that is padded in this way."""
    inputs, real = feed(source, lengths, seq, padding)
    got = trtfuse.load(result, runtime).run(inputs)
    for name, value in run(source, inputs).items():
        assert_close(*((x[real] if value.ndim == 3 else x) for x in (got[name], value)), tolerance)


def assert_same_on_noise(source, result):
    rng, sizes = np.random.default_rng(1), {"b": 2, "s": 6, "t": 9}
    shapes = {
        info.name: [d.dim_value or sizes[d.dim_param] for d in info.type.tensor_type.shape.dim]
        for info in source.graph.input
    }
    inputs = {name: rng.normal(size=shape).astype("f") for name, shape in shapes.items()}
    got = run(result, inputs)
    for name, value in run(source, inputs).items():
        assert_close(got[name], value)


X = "(float[b, s, 8] x)"
Y = "(float[b, s, 8] y)"


def fused(source, **options):
    """Optimize a small graph with float inputs, and check the result on noise."""
    result = trtfuse.optimize(source, verify=False, **options)
    assert_same_on_noise(source, result.model)
    return result
