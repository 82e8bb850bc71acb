"""What the probes find out about a model's inputs."""

import numpy as np
import pytest

import trtfuse
from tests.support.compare import assert_close, graph, run
from tests.support.custom_encoders import WIDTH, assert_right, custom, unseen_inputs
from trtfuse.formats.metadata import read_metadata
from trtfuse.formats.profiles import ProfileSpec
from trtfuse.options import Settings


@pytest.mark.parametrize("lookup", ["rows = Gather(table, at)", "nd = Unsqueeze(at, last) rows = GatherND(table, nd)"])
def test_the_longest_length_is_that_of_the_position_table(lookup):
    body = f"sizes = Shape(x) seq = Gather(sizes, one) at = Range(zero, seq, one) {lookup} y = Add(x, rows)"
    model = graph(f"(float[b, s, 8] x) => (float[b, s, 8] y) {{ {body} }}", table=(70, 8), zero=0, one=1, last=[-1])
    assert trtfuse.optimize(model).report.longest == 70


def test_two_axes_of_one_name_can_differ():
    source = custom()
    for info in (*source.graph.input, *source.graph.output):
        for dim in info.type.tensor_type.shape.dim[:2]:
            dim.dim_param = "dynamic"
    assert_right(source, trtfuse.optimize(source, varlen="packed"), *unseen_inputs(source))
    for info in trtfuse.optimize(source).model.graph.input:  # TensorRT would take them for equal
        assert len({dim.dim_param for dim in info.type.tensor_type.shape.dim}) == 2


SIDE_INPUTS = {
    "an id for each sequence": lambda m, x: m.op("Add", x, m.op("Gather", m.normal(4, WIDTH), "side")),
    "an adapter": lambda m, x: m.op("MatMul", x, m.op("Gather", m.normal(5, WIDTH, WIDTH), "task")),
    "a switch": lambda m, x: m.op("Where", "switch", x, m.op("Neg", x)),
}


@pytest.mark.parametrize("varlen", ["off", "packed"])
@pytest.mark.parametrize("name", SIDE_INPUTS)
def test_side_inputs(name, varlen):
    source = custom(head=SIDE_INPUTS[name])
    result = trtfuse.optimize(source, varlen=varlen)
    assert not result.report.missed
    for seed in (3, 4):
        assert_right(source, result, *unseen_inputs(source, seed))


def test_a_bare_squeeze_keeps_the_batch_axis():
    source = custom(head=lambda m, x: m.op("Squeeze", m.dense(m.op("Gather<axis = 1>", x, 0), WIDTH, 1)))
    result = trtfuse.optimize(source)
    assert "Squeeze with no axes" in result.report.notes[0]
    assert trtfuse.load(result).run(unseen_inputs(source, batch=1)[0])["out"].shape == (1,)


def test_each_axis_has_its_own_limit_and_profile():
    body = """n = Shape(ids)  s = Gather(n, one)  at = Range(zero, s, one)
        w = Gather(words, ids)  p = Gather(table, at)
        q = Add(w, p)  y = Attention<q_num_heads = 2, kv_num_heads = 2>(q, frames, frames)"""
    source = graph(
        f"(int64[b, s] ids, float[b, t, 8] frames) => (float[b, s, 8] y) {{{body}}}",
        opset=23,
        words=(30, 8),
        table=(70, 8),
        zero=0,
        one=1,
    )
    result = trtfuse.optimize(source)
    inputs = {
        "ids": np.ones((1, 70), np.int64),
        "frames": np.random.default_rng(0).normal(size=(1, 1500, 8)).astype("f"),
    }
    assert_close(trtfuse.load(result).run(inputs)["y"], run(source, inputs)["y"])
    (profile,) = ProfileSpec(Settings(seq="1:8:64")).profiles(read_metadata(result.model).interface)
    assert (profile["ids"][2], profile["frames"][2]) == ([32, 64], [32, 2048, 8])


def test_a_decoder_with_a_cache_is_unsupported():
    body = "k = Concat<axis = 2>(past, q)  y = Attention(q, k, k)"
    source = graph(f"(float[b, 2, s, 8] q, float[b, 2, p, 8] past) => (float[b, 2, s, 8] y) {{{body}}}", opset=23)
    with pytest.raises(trtfuse.Unsupported, match="'past' is a key-value cache"):
        trtfuse.optimize(source)


@pytest.mark.parametrize(
    ("inputs", "body", "words"),
    [
        ("int64 year", "i = Sub(year, first_year)  r = Gather(table, i)  y = Add(x, r)", "suit input 'year'"),
        ("float[b, t, 8] z, float[b, u, 8] both", "c = Concat<axis = 1>(x, z)  y = Add(c, both)", "cannot find sizes"),
    ],
)
def test_the_export_is_not_blamed_for_inputs_that_were_guessed(inputs, body, words):
    source = graph(f"(float[b, s, 8] x, {inputs}) => (float[b, ?, 8] y) {{{body}}}", table=(9, 8), first_year=2000)
    with pytest.raises(trtfuse.Unsupported, match=words) as raised:
        trtfuse.optimize(source)
    assert "at fault" not in str(raised.value)


LOOKUPS = {
    "i = Transpose(ids)  j = Transpose(i)  y = Gather(table, j)": False,
    "known = Less(ids, ten)  i = Where(known, ids, zero)  y = Gather(table, i)": True,
    "i = Slice(ids, first, second, second)  y = Gather(table, i)": True,
}


@pytest.mark.parametrize("body", LOOKUPS)
def test_a_table_bounds_an_input_only_if_all_of_it_gets_there_unchanged(body):
    constants = {"table": (10, 4), "ten": 10, "zero": 0, "first": [0], "second": [1]}
    source = graph(f"(int64[b, s] ids) => (float[b, t, 4] y) {{{body}}}", **constants)
    session, inputs = trtfuse.load(trtfuse.optimize(source)), {"ids": np.array([[3, 25]])}
    if LOOKUPS[body]:
        np.testing.assert_array_equal(session.run(inputs)["y"], run(source, inputs)["y"])
    else:
        with pytest.raises(trtfuse.Error, match="holds 25, and the allowed range is 0 to 9"):
            session.run(inputs)
