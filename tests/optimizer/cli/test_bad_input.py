"""Each ends in one line that names the cause, and leaves an earlier output as it was."""

import pickle
import signal

import numpy as np
import onnx
import pytest
from onnx import helper

from tests.support.compare import graph
from tests.support.encoders import encoder
from trtfuse.onnx_model import validate

WHOLE = encoder().SerializeToString()
UNARY = "(float[b, 4] x) => (float[b, 4] y)"


@pytest.fixture
def refuses(cli, tmp_path):
    def run(model, *words, flags=(), command="optimize"):
        if model is not None:
            (tmp_path / "model.onnx").write_bytes(model if isinstance(model, bytes) else model.SerializeToString())
        (tmp_path / "out").write_text("earlier")
        before = set(tmp_path.rglob("*"))
        assert cli(command, "model.onnx", "-o", "out", *flags).is_refusal(*words)
        assert (tmp_path / "out").read_text() == "earlier"
        return set(tmp_path.rglob("*")) == before

    return run


FILES = {
    "no such file": None,
    "empty": b"",
    "cut short": WHOLE[: len(WHOLE) // 2],
    "another format": b"hello, world\n",
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
    "zip archive": b"PK\x03\x04" + bytes(99),
    "pickle": pickle.dumps({"weight": 1}, 2),
}


@pytest.mark.parametrize("cause", FILES)
def test_files_that_are_no_model(refuses, cause):
    assert refuses(FILES[cause], "model.onnx", cause)


def test_folders_without_one_model(cli, tmp_path):
    assert cli("optimize", ".", "-o", "out").is_refusal("has no ONNX file")
    for name in "ab":
        (tmp_path / f"{name}.onnx").write_bytes(WHOLE)
    assert cli("optimize", ".", "-o", "out").is_refusal("several", "a.onnx, b.onnx")


@pytest.mark.parametrize("cause", ["put it beside the model", "too short", "outside its folder"])
def test_external_data(refuses, tmp_path, cause):
    model, data = encoder(), tmp_path / "weights"
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location=data.name)
    if cause == "too short":
        data.write_bytes(data.read_bytes()[:-4])
    elif cause == "outside its folder":
        next(t for t in model.graph.initializer if t.external_data).external_data[
            0
        ].value = f"../{tmp_path.name}/weights"
    else:
        data.unlink()
    assert refuses(model, "weights", cause)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("[loop] a = Add(x, y) y = Relu(a)", "cycle"),
        ("y = Add(x, nowhere)", "'nowhere', which nothing writes"),
        ("y = Relu(x) y = Neg(x)", "written twice"),
        ("[half] y = Add(x)", "'half' is invalid"),
        ('[gap] y = Sum(x, "", x)', "'gap' leaves an input out"),
        ("[wrong] y = MatMul(x, w)", "wrong"),
    ],
)
def test_invalid_graphs(refuses, body, cause):
    assert refuses(graph(f"{UNARY} {{ {body} }}", w=(5, 4)), "the export is at fault", cause)


def test_types_that_clash(refuses):
    model = graph("(float[b, 4] x, float16[4] g) => (float[b, 4] y) { [clash] y = LayerNormalization(x, g) }")
    assert refuses(model, "the export is at fault", "clash", flags=["--no-verify"])


def test_axes_that_only_claim_to_be_dynamic(refuses):
    model = graph("(float[b, s, 4] x) => (float[b, s, 4] y) { [frozen] y = Reshape(x, shape) }", shape=[1, 16, 4])
    assert refuses(model, "the export is at fault", "frozen")


def test_absurd_sizes(refuses):
    model = encoder()
    next(tensor for tensor in model.graph.initializer if len(tensor.dims) == 2).dims[0] = 2**50
    assert refuses(model, str(2**50), "does not match")
    assert refuses(graph("(float[99999999, 99999] x) => (float[b, s] y) { y = Relu(x) }"), "the limit is")


def test_limits_on_nodes_and_nesting(refuses):
    model = graph(f"{UNARY} {{ y = custom.f12(x) }}")
    for level in range(13):  # each calls the one below three times
        calls = [helper.make_node(f"f{level - 1}", [a], [b], domain="custom") for a, b in ("xa", "ab", "by")]
        body = calls if level else [helper.make_node("Relu", ["x"], ["y"])]
        model.functions.append(helper.make_function("custom", f"f{level}", ["x"], ["y"], body, model.opset_import))
    assert refuses(model, f"{3**12} nodes", str(validate.MAX_NODES))
    body = "y = Relu(x)"
    for _ in range(validate.MAX_NESTING + 1):
        body = (
            f"y = If<then_branch = t () => (float y) {{ {body} }}, else_branch = e () => (float y) {{ y = Neg(x) }}>(c)"
        )
    assert refuses(graph(f"{UNARY} {{ {body} }}", c=True), f"more than {validate.MAX_NESTING} deep")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--batch 8:4:2", "MIN <= OPT <= MAX"),
        ("--seq 1:8", "MIN:OPT:MAX"),
        ("--seq 1:8:49", "at most 48 positions"),
        ("--tokens 1:8:16", "only with varlen packed"),
        ("--batch 1:1:1 --batch 2:2:2 --seq 1:1:1 --seq 2:2:2 --seq 3:3:3", "3 times"),
        ("--optShapes nope:1x8", "'nope'"),
        ("--optShapes ids:8", "need 2 sizes"),
        ("--optShapes ids:1x8,mask:1x9", "two ranges"),
        ("--minShapes ids:1x8", "all of minShapes"),
        ("--workspace lots", "512M"),
        ("--gpu sm_90", "sm_89"),
        ("--keep-fp32 nope", "matches no node"),
        ("--report model.onnx", "also reads"),
        ("--report out", "also reads"),
        ("--report .", "a folder"),
    ],
)
def test_bad_options(refuses, flags, cause):
    pytest.importorskip("tensorrt_rtx")
    assert refuses(WHOLE, cause, flags=flags.split(), command="build")


def test_the_output_is_never_the_input(cli, source, tmp_path):
    (tmp_path / "link.onnx").symlink_to(source)
    for output in ("./model.onnx", "link.onnx"):
        assert cli("optimize", source, "-o", output).is_refusal("also reads")
    assert source.read_bytes() == WHOLE


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no samples"),
        ("[1]\n[2,", "line 2"),
        ("[1, 40]", "0 to 39"),
        ("[1.5]", "float"),
        ('"words"', "a list of ids"),
        ('{"ids": [1, 2], "mask": [1]}', "2 numbers"),
        (str([1] * 49), "at most 48"),
    ],
)
def test_bad_samples(refuses, tmp_path, text, cause):
    (tmp_path / "ids.jsonl").write_text(text)
    assert refuses(WHOLE, "ids.jsonl", cause, flags=["--samples", "ids.jsonl"])


def test_bad_archives(refuses, tmp_path):
    for arrays, cause in (({"ids": [[1]]}, "'mask' is missing"), ({"ids": np.array([{}])}, "plain arrays")):
        np.savez(tmp_path / "ids.npz", **arrays)
        assert refuses(WHOLE, "ids.npz", cause, flags=["--samples", "ids.npz"])


def test_a_write_that_runs_out_of_room(refuses, source):
    resource = pytest.importorskip("resource")
    before, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, before[1]))
    try:
        assert refuses(None, "cannot write out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_line_separator_in_a_string_does_not_end_the_line(cli, source, tmp_path):
    (tmp_path / "s.jsonl").write_text('{"ids": [5, 6], "text": "a\u2028b\x85c"}\r\n[7]\r[8]\n', encoding="utf-8")
    assert cli("optimize", source, "-o", "f.onnx", "--samples", "s.jsonl").status == 0


@pytest.mark.parametrize("tolerance", ["0", "-1", "nan", "5"])
def test_a_bad_tolerance(cli, source, tolerance):
    assert cli("optimize", source, "-o", "f.onnx", "--tolerance", tolerance).is_refusal("tolerance is a fraction")
