"""What the attempts of one compilation share, whatever is retried."""

import numpy as np
import pytest

import trtfuse
from tests.support.compare import graph
from tests.support.encoders import encoder
from trtfuse.driver import loop
from trtfuse.driver.candidates import NATIVE, PACKED_ATTENTION, PLAIN, PLUGIN
from trtfuse.passes.analysis.row_indices import Rows

SMALL = {"batch": "1:2:4", "seq": "1:8:16"}
CHAIN = "(float[b, 64] x) => (float[b, 64] y) { h = MatMul(x, w)  r = Relu(h)  y = MatMul(r, v) }"


@pytest.fixture
def verified(monkeypatch):
    """The attempts whose graph was compared with the source."""
    attempts, verify = [], loop.verify_lowered
    monkeypatch.setattr(loop, "verify_lowered", lambda *given: attempts.append(given[1]) or verify(*given))
    return attempts


@pytest.fixture
def build(machine, tmp_path):
    """Builds, and checks how often the passes ran."""
    machine.has(90, full="11.2.1")

    def run(source, fused=1, **options):
        before, after = [], []
        report = trtfuse.build(source, tmp_path / "e", before=before.append, after=after.append, **options).report
        assert (len(before), len(after)) == (fused, fused)
        return report

    return run


def test_8_bits_are_fused_once_and_verified_in_floats_first(build, verified):
    report = build(encoder(), quantize="int8", **SMALL)
    assert report.verification.eight_bits
    steps = [(attempt.quantize, attempt.awaits_8_bits) for attempt in verified]
    assert steps == [("int8", True), ("int8", False), (None, False)]  # the last is timed beside it


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_race_fuses_again_only_for_the_plain_engine(build, quantize):
    report = build(encoder(), fused=2, target="fastest", varlen="packed", quantize=quantize, **SMALL)
    fused = [NATIVE, PACKED_ATTENTION]
    names = [PLAIN, PACKED_ATTENTION, *(f"{name} in int8" for name in fused)] if quantize else [PLAIN, *fused]
    assert [row["name"] for row in report.race["results"]] == names


def test_the_forms_of_attention_share_one_verification(build, machine, verified):
    machine.faults = {PACKED_ATTENTION: "is wrong", NATIVE: ["does not build", None]}
    report = build(encoder(), varlen="packed", **SMALL)
    assert (report.built, len(verified)) == (NATIVE, 1)
    assert [note.partition(",")[0] for note in report.notes] == [
        f"fell back from the {PACKED_ATTENTION}",
        "attention has a [batch",
    ]


def test_another_target_in_8_bits_is_verified_in_floats_too(build, machine, verified, monkeypatch):
    monkeypatch.setattr("trtfuse.runtime.backends.trt.register_plugins", lambda op_types: None)
    machine.faults = {PLUGIN: "does not build"}
    report = build(encoder(), fused=2, target="fastest", jit=True, quantize="int8", **SMALL)
    assert report.race["notes"][0].startswith(f"Left out: {PLUGIN}")
    assert not report.notes
    steps = [(attempt.target, attempt.awaits_8_bits) for attempt in verified if attempt.quantize]
    assert steps == [("plugin", True), ("plugin", False), ("native", True), ("native", False)]


def test_the_plain_engine_stands_in_for_a_padded_one_alone(build, machine):
    machine.faults = {PACKED_ATTENTION: "does not build", NATIVE: "does not build"}
    assert build(encoder(), fused=2, target="fastest", **SMALL).built == PLAIN
    for options in ({"varlen": "packed"}, {"quantize": "int8"}):
        with pytest.raises(trtfuse.BuildFailed, match=f"no tactic for the {NATIVE}"):
            build(encoder(), target="fastest", **options, **SMALL)


def test_a_plain_stand_in_that_fails_does_not_hide_a_wrong_precision(build, machine):
    machine.faults = {NATIVE: ["is wrong", "is wrong", None], PLAIN: "does not build"}
    report = build(encoder(), fused=2, target="fastest", **SMALL)
    assert (report.built, report.precision) == (NATIVE, "bf16")


def test_a_plain_stand_in_that_fails_does_not_change_the_varlen(build, machine):
    machine.faults = {NATIVE: ["is wrong", "is wrong", None], PLAIN: "is wrong"}
    assert build(encoder(), fused=2, target="fastest", varlen="inside", **SMALL).varlen == "inside"


def test_nodes_in_fp32(build):
    body = "[lossy] a = MatMul(x, w)  b = Add(a, large)  c = Sub(b, large)  d = MatMul(c, w)  y = MatMul(d, w)"
    source = graph(f"(float[n, 16] x) => (float[n, 16] y) {{{body}}}", w=np.eye(16), large=3000.0)
    assert "--keep-fp32 lossy" in build(source, precision="fp16").notes[0]


def test_more_projections_left_out(build, tmp_path, verified):
    rng = np.random.default_rng(0)
    source = graph(CHAIN, w=np.r_[np.zeros((1, 64)), rng.normal(size=(63, 64))], v=np.eye(64))
    rows = rng.normal(size=(16, 64)).astype("f")
    rows[8:, 0] = 200  # a channel that the model ignores, and that calibration does not see
    np.savez(tmp_path / "s.npz", x=rows)
    assert build(source, precision="fp32", quantize="int8", samples=tmp_path / "s.npz").quantization.share == 0.5
    assert verified[2].loss_limit is not None


def test_another_precision(build, verified):
    assert build(encoder(), tolerance=1e-5, **SMALL).precision == "fp32"
    assert [attempt.precision for attempt in verified] == ["fp16", "bf16", "fp32"]


def test_the_padding_kept(build, monkeypatch):
    monkeypatch.setattr(Rows, "column", property(lambda rows: rows._add("Mul", rows._token, 0)))
    report = build(encoder(), precision="fp32", varlen="auto", **SMALL)
    assert (report.varlen, report.varlen_applies) == ("off", False)
    assert report.notes == [f"the model keeps its padding: {report.varlen_obstacle}"]


def test_check_fuses_once_to_report_lost_packing():
    calls = []
    with pytest.raises(trtfuse.CheckFailed, match="ReduceMean"):
        trtfuse.check(encoder(head="unmasked mean"), {"FusedAttention": 1}, varlen="packed", after=calls.append)
    assert len(calls) == 1
