import tracemalloc

import pytest

import trtfuse
from tests.support.embedders import embedder
from trtfuse.cli.summary import verification_rows


@pytest.mark.parametrize(
    ("changes", "precision"), [({"band": "window"}, "fp16"), ({"relative": True}, "fp32")], ids=str
)
def test_a_long_context_is_compared_at_a_bounded_length(changes, precision):
    source = embedder(heads=2, kv_heads=1, **changes)
    tracemalloc.start()
    try:
        report = trtfuse.optimize(source, precision, "packed", seq="1:128:32768").report
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2**28  # one [seq, seq] tensor of booleans would be four times that
    assert (report.longest, report.verification.compared_up_to) == (32768, 2048)
    assert "compared up to 2048 tokens" in verification_rows(report.verification)[-1][1]


def test_a_short_context_is_compared_whole():
    verification = trtfuse.optimize(embedder()).report.verification
    assert verification.compared_up_to is None
    assert any(trial.startswith("2x512") for trial in verification.trials)
