"""Random models against their sources. `python -m tests.support.differential 0 1999` runs more seeds."""

import pytest

from tests.support.differential.judge import judge
from trtfuse.runtime.session import Session


@pytest.mark.parametrize("seed", range(12))
def test_a_random_model_is_right_or_refused(seed):
    outcome = judge(seed)
    assert not outcome.is_failure, outcome


def test_a_fault_past_the_rows_of_any_trial_is_found(monkeypatch):
    run = Session.run

    def faulty(session, feed):
        outputs = run(session, feed)
        outputs["out"][64:] *= 1.001
        return outputs

    monkeypatch.setattr(Session, "run", faulty)
    outcome = judge(0)
    assert outcome.kind == "wrong"
    assert "70x4" in outcome.detail
