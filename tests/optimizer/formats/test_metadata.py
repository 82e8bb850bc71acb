"""Damaged metadata gives an error that names the fault, and never a traceback."""

import contextlib
import copy
import fnmatch
import json

import onnx
import pytest

import trtfuse
from tests.support.compare import assert_close
from tests.support.examples import INPUTS, REAL, SOURCE, WANT
from tests.support.repositories import TEXTS, repository
from trtfuse.formats.metadata import read_metadata

WRONG_VALUES = [None, "48", -1, 7, 1.5, True, [], [[]], {}]
MISSING = "missing"

# The changes that leave valid metadata, by the path to the key. All others must be refused.
HARMLESS = {
    "normalize": [True],
    "losses": [{}],
    # Calls are held to other limits than the file's own, so at worst one is refused.
    "longest": [None, 7],
    "assumes": [None],
    "assumes.nonempty": [True],
    "assumes.leading_token": [True],
    # The output is not returned, or its size is not known in advance.
    "outputs.1": [MISSING],
    "outputs.1.shape": [None, []],
    "outputs.1.shape.?": [None, 7, MISSING],
}
HARMLESS_IF = {
    "off": {
        "inputs.?.shape": [[]],
        "inputs.?.shape.?": [7, MISSING],
        "inputs.?.limit": [None, 7],
        "inputs.?.takes_any_id": [True],
        "outputs.0": [MISSING],
        "outputs.0.shape": [None, []],
        "outputs.0.shape.?": [None, 7, MISSING],
        # Only an engine's buckets add padding.
        "free_axes": [[]],
        "free_axes.?": [MISSING],
        "paddings": [[]],
        "paddings.0": [MISSING],
        "paddings.0.value": [-1, 7],
        "paddings.0.inverted": [True],
        "paddings.0.counted": [True],
    },
    "packed": {
        "outputs.0.shape.1": [None, 7],
        "padded_inputs.1.limit": [7],
        "padded_inputs.1.takes_any_id": [True],
        "assumes.binary_masks": [[]],
        "assumes.binary_masks.0": [MISSING],
        "pads_again": [True],
        "mixes_rows": [True],
        "left_padding": [True],
    },
}
HARMLESS_FOR_AN_ENGINE = {
    "trtfuse": ["48"],
    "activation_bytes": [None, 7],
    "plugins": [{}],  # only those that are "jit" must be registered
    "plugins.*": [MISSING],
    "profiles.0.*.[01].0": [7],  # a MIN or an OPT that keeps their order
}


def task(output):
    return {"output": output, "labels": [], "activation": None, "most_active": None, "pooling": None}


def paths(value, path=()):
    yield path
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield from paths(value[key], (*path, key))


def changed(stored, path, value):
    holder = {"root": copy.deepcopy(stored)}
    *parents, last = ("root", *path)
    parent = holder
    for key in parents:
        parent = parent[key]
    if value is MISSING:
        del parent[last]
    else:
        parent[last] = value
    return json.dumps(holder.get("root"))


def assert_only_these_open(harmless, stored, keys, opened):
    """Change each value under `keys` in each way, and run what `opened` makes of the text."""
    opens, listed = [], []
    for path in paths(stored):
        if path and path[0] not in keys:
            continue
        dotted = ".".join(map(str, path))
        allowed = [repr(value) for key, values in harmless.items() if fnmatch.fnmatch(dotted, key) for value in values]
        for value in (*WRONG_VALUES, MISSING):
            text = changed(stored, path, value)
            if text == json.dumps(stored):
                continue
            if repr(value) in allowed:
                listed.append((dotted, value))
            with contextlib.suppress(trtfuse.Error), opened(text) as session:
                opens.append((dotted, value))
                assert_right(session.run(INPUTS))
    assert opens == listed


def assert_right(outputs):
    for name, got in outputs.items():
        rows = REAL if name == "total" else slice(None)
        assert_close(got[rows], WANT[name][rows])


@pytest.fixture(scope="module")
def packed():
    return trtfuse.optimize(SOURCE, varlen="packed", verify=False).model


def with_metadata(model, text):
    model = copy.deepcopy(model)
    onnx.helper.set_model_props(model, {"trtfuse": text})
    return model


@pytest.mark.parametrize(
    ("path", "value", "words"),
    [
        (("longest",), "48", r"Expected `int \| null`, got `str` - at `\$.longest`"),
        (("precision",), "fp8", "'fp8'"),
        (("format",), "1", r"\$.format"),
        (("packing",), MISSING, "`packing` is missing"),
        (("inputs", 0, "marks"), MISSING, r"`inputs\[0\].marks` is missing"),
        (("assumes", "nonempty"), MISSING, "`assumes.nonempty` is missing"),
        (("tasks",), {"score": task("total")}, "`tasks.score` names no output"),
        (("tasks",), {"entities": task("total") | {"labels": ["O"]}}, "`tasks.entities` names no output"),
        (("varlen",), "off", "does not go with varlen off"),
        (("inputs", 0, "dtype"), "text", "unknown type 'text'"),
        (("outputs", 1, "shape", 0), "rows", "size 'rows'"),
        (("packing", "orders", "ids"), [1, 0], "does not fit input 'ids'"),
    ],
)
@pytest.mark.parametrize("function", [trtfuse.load, trtfuse.optimize])
def test_the_fault_is_named(packed, function, path, value, words):
    text = changed(json.loads(packed.metadata_props[0].value), path, value)
    with pytest.raises(trtfuse.Error, match=f"metadata is damaged .*{words}"):
        function(with_metadata(packed, text))


@pytest.mark.parametrize("varlen", ["off", "packed"])
def test_no_change_to_a_fused_files_metadata_gives_a_traceback(varlen):
    model = trtfuse.optimize(SOURCE, varlen=varlen, verify=False).model
    stored = json.loads(model.metadata_props[0].value)
    harmless = HARMLESS | HARMLESS_IF[varlen]
    assert_only_these_open(harmless, stored, stored, lambda text: trtfuse.load(with_metadata(model, text)))


def test_no_change_to_an_engines_metadata_gives_a_traceback(machine, tmp_path):
    machine.has(89, full="11.2.1")
    graph = trtfuse.build(SOURCE, tmp_path / "e", "fp32", "packed", "plugin", verify=False).model
    stored = json.loads((tmp_path / "e.json").read_text())
    own_keys = set(stored) - set(read_metadata(graph).to_dict())

    def opened(text):
        (tmp_path / "e.json").write_text(text)
        return trtfuse.load(tmp_path / "e")

    assert_only_these_open(HARMLESS_FOR_AN_ENGINE, stored, own_keys, opened)


def test_every_key_of_a_model_for_text_is_required(tmp_path):
    model = trtfuse.optimize(repository(tmp_path), pooling="mean", verify=False).model
    stored = json.loads(model.metadata_props[0].value)
    stored["origin"] = {"repository": "a/b", "commit": None, "route": None, "stock_classes": False}
    stored["text"]["chat"] = {"template": "", "variables": {}, "is_structured": False, "keeps_suffix": True}
    assert read_metadata(with_metadata(model, json.dumps(stored))).to_dict() == stored
    inner = [("text",), ("text", "chat"), ("origin",), ("tasks", "embed")]
    for path in [path for path in paths(stored) if path[:-1] in inner]:
        with pytest.raises(trtfuse.Error, match=f"damaged .*{path[-1]}`"):
            read_metadata(with_metadata(model, changed(stored, path, MISSING)))


def test_a_session_does_the_tasks_that_are_stored(tmp_path):
    model = trtfuse.optimize(repository(tmp_path, head="first"), verify=False).model
    stored = json.loads(model.metadata_props[0].value)
    assert stored["tasks"] == {"score": task("logits")}
    session = trtfuse.load(with_metadata(model, changed(stored, ("tasks",), {"embed": task("logits")})))
    assert session.embed(TEXTS).shape == (len(TEXTS), 32)
    with pytest.raises(trtfuse.Unsupported, match="score needs"):
        session.score([("w9", "w8")])
