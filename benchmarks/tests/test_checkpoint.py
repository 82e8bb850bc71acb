"""The real checkpoint that `make gpu` runs."""

import pytest


@pytest.mark.hub
def test_minilm_packed_in_fp16_through_the_kernels(tmp_path):
    """The step of `make gpu`, from the file that `make gpu-wheels` writes for it."""
    pytest.importorskip("triton")
    from benchmarks.gpu import checkpoint

    checkpoint.store(*checkpoint.download(), tmp_path / "minilm.npz")
    assert (tmp_path / "minilm.npz").stat().st_size < 48 * 2**20
    row = checkpoint.checkpoint_row(tmp_path / "minilm.npz")
    assert not row["faults"]
    assert row["lowest_cosine"] >= 0.9999
    assert row["counts"] == {"FusedAttention": 6, "EmbedNorm": 1, "SkipNorm": 12, "FullyConnected": 24}
