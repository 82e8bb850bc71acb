"""Models as users really have them."""

import os
import subprocess
import sys

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import pytest
from onnx import helper

import trtfuse
from tests.support.compare import assert_same_encoder
from tests.support.encoders import encoder
from tests.support.examples import COUNTS
from trtfuse.onnx_model import data_files, light_model


def unsorted(graph):
    nodes = [onnx.NodeProto.FromString(node.SerializeToString()) for node in reversed(graph.node)]
    del graph.node[:]
    graph.node.extend(nodes)


def unnamed_nodes(graph):
    for node in graph.node:
        node.name = ""


def nodes_of_one_name(graph):
    for node in graph.node:
        node.name = "node"


def initializers_as_inputs(graph):
    graph.input.extend(helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in graph.initializer)


def weights_in_nodes(graph):
    graph.node.extend(helper.make_node("Constant", [], [t.name], value=t) for t in graph.initializer)
    del graph.initializer[:]


def unnamed_axes(graph):
    for info in (*graph.input, *graph.output):
        for dim in info.type.tensor_type.shape.dim[:2]:
            dim.Clear()


def reordered_inputs(graph):
    graph.input.append(graph.input.pop(0))


EDITS = [unsorted, unnamed_nodes, nodes_of_one_name, initializers_as_inputs, weights_in_nodes, unnamed_axes]


@pytest.mark.parametrize("edit", [*EDITS, reordered_inputs])
@pytest.mark.parametrize("varlen", ["off", "packed"])
def test_ordinary_graphs(edit, varlen):
    edit((model := encoder()).graph)
    result = trtfuse.optimize(model, varlen=varlen)
    assert result.report.counts == COUNTS
    assert_same_encoder(encoder(), result.model, varlen)


def test_inputs_are_known_by_use_and_not_by_name():
    model, names = encoder(), {"ids": "attention_mask", "mask": "input_ids"}
    for info in model.graph.input:
        info.name = names[info.name]
    for node in model.graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
    inputs = trtfuse.optimize(model, varlen="packed").model.graph.input
    assert [info.name for info in inputs] == ["attention_mask", "cu_seqlens", "max_seqlen"]


@pytest.mark.parametrize("one_file", [True, False])
def test_external_data_behind_links_in_an_odd_path(cli, tmp_path, one_file):
    blobs, folder = tmp_path / "blobs", tmp_path / "模型 ü [1]"
    blobs.mkdir()
    folder.mkdir()
    external = {"save_as_external_data": True, "all_tensors_to_one_file": one_file, "size_threshold": 0}
    onnx.save(encoder(), blobs / "My Model.ONNX", "protobuf", **external)
    for blob in blobs.iterdir():
        (folder / blob.name).symlink_to(blob)
    assert cli("optimize", folder, "-o", "a b/é.onnx").status == 0
    assert_same_encoder(encoder(), onnx.load(tmp_path / "a b/é.onnx"))


def test_weights_too_large_for_one_file_go_beside_it(cli, source, tmp_path, monkeypatch):
    monkeypatch.setattr(light_model, "MAX_FILE_BYTES", 1000)
    assert cli("optimize", source, "-o", "out/fused.onnx").status == 0
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["fused.onnx", "fused.onnx.data"]
    assert_same_encoder(encoder(), onnx.load(tmp_path / "out/fused.onnx"))


def test_a_mapped_file_that_is_overwritten_is_noticed(source, tmp_path, monkeypatch):
    monkeypatch.setattr(data_files, "_WORTH_MAPPING", 1)
    result = trtfuse.optimize(source)
    onnx.save(encoder(layers=2), source)
    with pytest.raises(trtfuse.Error, match="overwritten"):
        result.save(tmp_path / "fused.onnx")


def test_the_source_is_unchanged_and_its_metadata_survives():
    model = encoder()
    model.doc_string, model.model_version = "about", 7
    helper.set_model_props(model, {"licence": "mine"})
    before, fused = model.SerializeToString(), trtfuse.optimize(model, "fp16").model
    assert model.SerializeToString() == before
    assert (fused.doc_string, fused.model_version) == ("about", 7)
    assert {entry.key: entry.value for entry in fused.metadata_props}["licence"] == "mine"
    assert (fused.graph.input, fused.graph.output) == (model.graph.input, model.graph.output)


def test_a_graphsurgeon_graph_is_taken_and_unchanged():
    graph = gs.import_onnx(encoder())
    before = gs.export_onnx(graph).SerializeToString()
    assert trtfuse.optimize(graph).report.counts == COUNTS
    assert gs.export_onnx(graph).SerializeToString() == before


@pytest.mark.parametrize("target", ["plugin", "native"])
@pytest.mark.parametrize(("precision", "varlen"), [(None, "off"), ("fp16", "packed"), ("bf16", "inside")])
def test_our_own_output_is_left_as_it_is(precision, varlen, target):
    once = trtfuse.optimize(encoder(head="mean"), precision, varlen, target).model
    assert trtfuse.optimize(once, precision, varlen, target).model == once


def test_the_same_input_gives_the_same_bytes(tmp_path):
    onnx.save(encoder(layers=2, relative=True, activation="gated", head="mean"), tmp_path / "model.onnx")
    for seed in "12":
        flags = "optimize", "model.onnx", "-o", seed, "--varlen", "packed", "--precision", "fp16"
        env = os.environ | {"PYTHONHASHSEED": seed}
        subprocess.run([sys.executable, "-m", "trtfuse", *flags], cwd=tmp_path, env=env, check=True)
    assert (tmp_path / "1").read_bytes() == (tmp_path / "2").read_bytes()


def test_a_deep_graph_meets_no_recursion_limit():
    nodes = [helper.make_node("Sin" if i % 2 else "Cos", [f"t{i}"], [f"t{i + 1}"]) for i in range(3000)]
    x, y = (helper.make_tensor_value_info(name, 1, ["b", 4]) for name in ("t0", "t3000"))
    model = helper.make_model_gen_version(
        helper.make_graph(nodes, "g", [x], [y]), opset_imports=[helper.make_opsetid("", 20)]
    )
    assert len(trtfuse.optimize(model).model.graph.node) == 3000


def test_samples_reach_verification_and_the_ranges(tmp_path):
    (tmp_path / "ids.jsonl").write_bytes('[1, 2, 3]\r\n\r\n{"ids": [4, 5], "text": "é"}\r\n'.encode("utf-8-sig"))
    np.savez(tmp_path / "ids.npz", ids=np.ones((9, 5), np.int32), mask=np.ones((9, 5), bool))
    for name, batches in (("ids.jsonl", 1), ("ids.npz", 2)):
        report = trtfuse.optimize(encoder(), "fp16", "packed", samples=tmp_path / name).report
        assert sum(trial.startswith("sample") for trial in report.verification.trials) == batches
        assert "the samples" in report.ranges_from
