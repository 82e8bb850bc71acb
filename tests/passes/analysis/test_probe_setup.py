"""What the probes find out about a model's inputs."""

import pytest

import trtfuse
from tests.support.compare import graph


@pytest.mark.parametrize("lookup", ["rows = Gather(table, at)", "nd = Unsqueeze(at, last) rows = GatherND(table, nd)"])
def test_the_longest_length_is_that_of_the_position_table(lookup):
    body = f"sizes = Shape(x) seq = Gather(sizes, one) at = Range(zero, seq, one) {lookup} y = Add(x, rows)"
    model = graph(f"(float[b, s, 8] x) => (float[b, s, 8] y) {{ {body} }}", table=(70, 8), zero=0, one=1, last=[-1])
    assert trtfuse.optimize(model).report.longest == 70
