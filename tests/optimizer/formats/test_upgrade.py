import copy
import json

import onnx
import pytest

import trtfuse
from tests.support import DATA
from tests.support.custom_encoders import custom
from trtfuse.formats.engine_metadata import EngineMetadata
from trtfuse.formats.interface import Interface, TensorSpec
from trtfuse.formats.metadata import Metadata
from trtfuse.formats.tasks import tasks_of
from trtfuse.formats.upgrade import upgrade_engine, upgrade_fused

STORED = DATA / "format-1"


def stored_in(path):
    return json.loads(onnx.load(path).metadata_props[0].value if path.suffix == ".onnx" else path.read_text())


def assert_has_all_of(new, old):
    if isinstance(old, dict):
        for key, value in old.items():
            assert_has_all_of(new[key], value)
    elif isinstance(old, list):
        for pair in zip(new, old, strict=True):
            assert_has_all_of(*pair)
    else:
        assert new == old


@pytest.mark.parametrize(
    ("pattern", "upgrade", "kind"),
    [("[2b]*/*.onnx", upgrade_fused, Metadata), ("*/*.plan.json", upgrade_engine, EngineMetadata)],
)
def test_an_upgrade_only_adds_the_keys_of_format_2(pattern, upgrade, kind):
    paths = list(STORED.glob(pattern))
    assert {path.parent.name for path in paths} == {"2ba0a4c", "bea1d31"}
    for stored in map(stored_in, paths):
        before = copy.deepcopy(stored)
        upgraded = upgrade(stored)
        assert stored == before
        assert_has_all_of(upgraded, stored)
        assert upgrade(upgraded) == upgraded
        assert kind.from_dict(stored, "it").to_dict() == upgraded | {"format": 2}
        assert upgrade(stored | {"format": 2}) == stored | {"format": 2}


def test_what_an_absent_key_meant():
    engine = upgrade_engine(stored_in(STORED / "2ba0a4c/native.plan.json"))
    assert engine["pads_again"] is True
    assert [engine[key] for key in ("mixes_rows", "left_padding", "normalize")] == [False] * 3
    assert [engine[key] for key in ("limits", "fills", "empty_caches", "tasks")] == [{}, {}, [], {}]
    nulls = "pooling", "text", "quantize", "losses", "assumes", "origin", "activation_bytes", "plans"
    assert {engine[key] for key in nulls} == {None}
    assert (engine["inputs"][0]["marks"], engine["inputs"][0]["takes_any_id"]) == ([], False)

    reranker = upgrade_fused(stored_in(STORED / "bea1d31/reranker.onnx"))
    assert reranker["tasks"] == {
        "score": {"output": "logits", "labels": [], "activation": None, "most_active": None, "pooling": None}
    }
    assert reranker["assumes"]["hidden_ids"] == {}
    text = reranker["text"]
    assert (text["gives_type_ids"], text["refuses_longer"], text["splits_special_tokens"]) == (True, False, False)
    assert (text["special_ids"], text["longest_asked"], text["chat"], text["activation"]) == ([], None, None, None)


def test_a_later_key_that_a_file_of_format_1_has_is_kept():
    stored = stored_in(STORED / "bea1d31/embedder.onnx") | {"normalize": True}
    stored["text"]["gives_type_ids"] = False
    stored["inputs"][0]["takes_any_id"] = stored["padded_inputs"][0]["takes_any_id"] = True
    stored["assumes"]["hidden_ids"] = {"input_ids": 0}
    assert_has_all_of(Metadata.from_dict(stored, "it").to_dict() | {"format": 1}, stored)


@pytest.mark.parametrize("damage", [{"inputs": None}, {"inputs": []}, {"outputs": [7]}, {"assumes": 7}, {"text": []}])
def test_damage_in_format_1_is_named(damage):
    model = onnx.load(STORED / "bea1d31/embedder.onnx")
    model.metadata_props[0].value = json.dumps(json.loads(model.metadata_props[0].value) | damage)
    with pytest.raises(trtfuse.Error, match=f"damaged .*{next(iter(damage))}"):
        trtfuse.load(model)


def test_verify_derives_assumptions_only_if_none_are_recorded():
    source = custom(bias=lambda m: m.keys(m.op("Mul", m.op("Sub", 1.0, m.floats("mask")), -1e4)))
    result = trtfuse.optimize(source, verify=False).model
    (entry,) = result.metadata_props
    stored = json.loads(entry.value)
    assert stored["assumes"]["binary_masks"] == ["mask"]
    entry.value = json.dumps(stored | {"assumes": None})
    trtfuse.verify(source, result)
    entry.value = json.dumps(stored | {"assumes": stored["assumes"] | {"binary_masks": []}})
    with pytest.raises(trtfuse.CheckFailed):
        trtfuse.verify(source, result)


@pytest.mark.parametrize(
    ("pooled", "by_token", "tasks"),
    [
        (["sentence_embedding"], [], {"embed": "sentence_embedding"}),
        (["sentence_embedding", "logits"], ["states"], {"embed": "sentence_embedding", "score": "logits"}),
        (["relevance"], [], {"score": "relevance"}),
        (["pooler_output"], ["states"], {}),
        (["start", "end"], [], {}),
        ([], ["logits"], {}),
        (["sparse_embedding"], [], {"embed_sparse": "sparse_embedding"}),
        (["pooler_output"], ["last_hidden_state"], {"embed_tokens": "last_hidden_state"}),
        (["last_hidden_state"], ["start_logits", "end_logits"], {}),
        ([], ["sentence_embedding"], {}),
    ],
)
def test_the_tasks_of_some_outputs(pooled, by_token, tasks):
    outputs = [TensorSpec(name, "float32", ["batch", 4]) for name in pooled]
    outputs += [TensorSpec(name, "float32", ["batch", "seq", 4]) for name in by_token]
    found = tasks_of(Interface([TensorSpec("ids", "int64", ["batch", "seq"])], outputs))
    assert {name: task.output for name, task in found.items()} == tasks
