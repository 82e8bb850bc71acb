import numpy as np
import onnx
import pytest

import trtfuse
from tests.support.compare import assert_close, assert_same_encoder, ops, packed, run
from tests.support.encoders import encoder, feed
from trtfuse.passes.ir.evaluate import Operation


def shapes_of(model, family, inputs):
    names = [node.output[0] for node in model.graph.node if node.op_type.startswith(family)]
    model = onnx.ModelProto.FromString(model.SerializeToString())
    model.graph.output.extend(
        onnx.ValueInfoProto(name=name) for name in set(names) - {o.name for o in model.graph.output}
    )
    values = run(model, inputs)
    return [values[name].shape for name in names]


@pytest.mark.parametrize("varlen", ["inside", "packed"])
def test_projections_run_on_real_tokens_only(varlen):
    source = encoder(layers=2)
    inputs, real = feed(source)
    model = trtfuse.optimize(source, varlen=varlen).model
    shapes = shapes_of(model, "FullyConnected", packed(inputs, real) if varlen == "packed" else inputs)
    assert [shape[:-1] for shape in shapes] == [(real.sum(),)] * 8


def test_the_last_layer_runs_on_first_tokens_when_only_those_are_read():
    source = encoder(layers=2, head="first")
    inputs, real = feed(source)
    model = trtfuse.optimize(source, varlen="packed").model
    assert [shape[0] for shape in shapes_of(model, "FullyConnected", packed(inputs, real))] == [16] * 5 + [3] * 4
    assert_same_encoder(source, model, "packed")


@pytest.mark.parametrize("head", ["first", "mean"])
def test_a_pooler_reads_packed_rows(head):
    source = encoder(head=head)
    model = trtfuse.optimize(source, varlen="packed").model
    assert (3, 9, 32) not in shapes_of(model, "", packed(*feed(source)))


@pytest.mark.parametrize("target", ["plugin", "native"])
@pytest.mark.parametrize("head", ["tokens", "first", "mean"])
def test_spare_rows_empty_sequences_and_a_loose_bound_change_nothing(head, target):
    source = encoder(head=head)
    model, exact = trtfuse.optimize(source, varlen="packed", target=target).model, packed(*feed(source))
    loose = {
        "ids": np.append(exact["ids"], [3] * 20),
        "cu_seqlens": np.int32([0, 5, 7, 16, 16]),
        "max_seqlen": np.full(12, -7, np.int32),
    }
    for want, got in zip(run(model, exact).values(), run(model, loose).values()):
        assert np.isfinite(got).all()
        assert_close(got[: len(want)], want)


@pytest.mark.parametrize("changes", [{"band": "window"}, {"relative": True}])
def test_inside_keeps_distances_across_holes(changes):
    source = encoder(**changes)
    assert_same_encoder(source, trtfuse.optimize(source, varlen="inside", verify=False).model, "inside")


def test_inside_takes_a_batch_of_nothing_but_padding():
    source = encoder()
    assert np.isfinite(run(trtfuse.optimize(source, varlen="inside").model, feed(source, (0, 0))[0])["states"]).all()


@pytest.mark.parametrize("varlen", ["inside", "packed"])
def test_padding_that_reaches_a_result_is_refused_by_the_nodes_name(varlen):
    source = encoder(head="unmasked mean")
    mean = next(node.name for node in reversed(source.graph.node) if node.op_type == "ReduceMean")
    with pytest.raises(trtfuse.Unsupported, match=f"ReduceMean node '{mean}'"):
        trtfuse.optimize(source, varlen=varlen)


def test_a_mask_that_hides_nothing_is_refused():
    with pytest.raises(trtfuse.Unsupported, match="no attention block hides padding"):
        trtfuse.optimize(encoder(mutation="weak mask"), varlen="packed")


def test_the_packed_inputs():
    model = trtfuse.optimize(encoder(), varlen="packed", target="native").model
    assert [(i.name, i.type.tensor_type.elem_type) for i in model.graph.input] == [
        ("ids", 7),
        ("cu_seqlens", 6),
        ("max_seqlen", 6),
    ]
    assert "NonZero" not in ops(model)


@pytest.mark.parametrize("varlen", ["inside", "packed"])
def test_a_fused_file_can_be_taken_further(varlen):
    source = encoder(layers=2)
    first = trtfuse.optimize(source, varlen=varlen).model
    second = trtfuse.optimize(first, "fp16", target="native")
    assert second.report.varlen == varlen
    assert ops(second.model)["Attention"] == 2
    assert trtfuse.verify(source, second.model).error < 2e-2
    assert_same_encoder(source, trtfuse.optimize(trtfuse.optimize(source).model, varlen=varlen).model, varlen)


def with_half_output(source):
    (output,) = source.graph.output
    source.graph.node.append(onnx.helper.make_node("Cast", [output.name], ["half"], to=onnx.TensorProto.FLOAT16))
    output.name, output.type.tensor_type.elem_type = "half", onnx.TensorProto.FLOAT16
    return source


def test_a_half_output_packs_where_products_round_by_their_shape(monkeypatch):
    """BLAS picks a kernel by the shape, so that on some CPUs the same row has other last bits in a narrower batch."""
    exact = Operation.run

    def rounds_by_shape(operation, arrays):
        results = exact(operation, arrays)
        if not operation.proto.op_type.startswith("FullyConnected"):
            return results
        return [x * np.random.default_rng(x.size).normal(1, 1e-5, x.shape).astype(x.dtype) for x in results]

    monkeypatch.setattr(Operation, "run", rounds_by_shape)
    model = trtfuse.optimize(with_half_output(encoder(heads=4)), varlen="packed").model
    assert "cu_seqlens" in [tensor.name for tensor in model.graph.input]


def test_padding_that_reaches_a_half_output_is_refused():
    with pytest.raises(trtfuse.Unsupported, match="ReduceMean node"):
        trtfuse.optimize(with_half_output(encoder(head="unmasked mean")), varlen="packed")


@pytest.mark.parametrize("varlen", ["inside", "packed"])
def test_a_fill_that_overflows_a_half_output_does_not_hide_padding(varlen):
    source = encoder(head="unmasked mean")
    (output,) = source.graph.output
    source.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([-1e9] + [0] * 31), "first_class_banned"))
    source.graph.node.append(onnx.helper.make_node("Add", [output.name, "first_class_banned"], ["filled"]))
    output.name = "filled"
    with pytest.raises(trtfuse.Unsupported, match="ReduceMean node"):
        trtfuse.optimize(with_half_output(source), varlen=varlen, verify=False)
