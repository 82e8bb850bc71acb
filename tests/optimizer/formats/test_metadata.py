"""Damaged metadata gives an error that names the fault, and never a traceback."""

import contextlib
import copy
import json

import onnx
import pytest

import trtfuse
from tests.support.examples import INPUTS, SOURCE

WRONG_VALUES = [None, "48", -1, 7, 1.5, True, [], [[]], {}]
MISSING = object()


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


def every_change(stored):
    return [changed(stored, path, value) for path in paths(stored) for value in (*WRONG_VALUES, MISSING)]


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
    texts, refused = every_change(json.loads(model.metadata_props[0].value)), 0
    for text in texts:
        try:
            session = trtfuse.load(with_metadata(model, text))
        except trtfuse.Error:
            refused += 1
            continue
        with contextlib.suppress(trtfuse.Error):
            session.run(INPUTS)
    assert refused > 0.75 * len(texts)


def test_no_change_to_an_engines_metadata_gives_a_traceback(machine, tmp_path):
    machine.has(89)
    trtfuse.build(SOURCE, tmp_path / "e", "fp32", "packed", verify=False)
    stored = json.loads((tmp_path / "e.json").read_text())
    own_keys = [path for path in paths(stored) if path[:1] and path[0] in ("tensorrt", "gpus", "plugins", "profiles")]
    texts, refused = [changed(stored, path, value) for path in own_keys for value in (*WRONG_VALUES, MISSING)], 0
    for text in texts:
        (tmp_path / "e.json").write_text(text)
        try:
            trtfuse.load(tmp_path / "e").close()
        except trtfuse.Error:
            refused += 1
    assert refused > 0.75 * len(texts)
