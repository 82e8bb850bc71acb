"""How many runs and shapes an engine gets from some traffic: python -m benchmarks.gpu.shapes

It needs no GPU. The tests' stand-ins take TensorRT's place, so it counts and does not time.
"""

import collections
import tempfile
from pathlib import Path

import numpy as np
import pytest

import trtfuse
from tests.support.encoders import encoder
from tests.support.repositories import repository, write_json
from tests.support.stand_ins import Machine
from trtfuse.runtime.backends.trt_contexts import MAX_GRAPHS

CALLS, TEXTS = 10_000, 8192


def _lengths(rng: np.random.Generator, median: int, count: int) -> np.ndarray:
    return rng.lognormal(np.log(median), 0.7, count).round().clip(2, 512).astype(int)


def mixed_calls(machine: Machine, folder: Path) -> str:
    """Calls of 1 to 32 sequences, where attention pads again."""
    trtfuse.build(encoder(positions=512), folder / "e", "fp16", "packed", "native", verify=False)
    rng, real_tokens, real_positions = np.random.default_rng(0), 0, 0
    with trtfuse.load(folder / "e") as session:
        for _ in range(CALLS):
            lengths = _lengths(rng, 60, rng.integers(1, 33))
            session.run({"ids": np.ones(lengths.sum(), np.int64), "cu_seqlens": np.cumsum([0, *lengths])})
            real_tokens, real_positions = real_tokens + lengths.sum(), real_positions + len(lengths) * lengths.max()
    runs = machine.plan.runs
    shapes = collections.Counter(runs)
    common = sum(count for _, count in shapes.most_common(MAX_GRAPHS))
    tokens = sum(tokens for _, (tokens,), _, _ in runs)
    positions = sum((bounds - 1) * longest for _, _, (bounds,), (longest,) in runs)
    return (
        f"{CALLS} mixed calls: {len(shapes)} shapes, of which {MAX_GRAPHS} cover {common / CALLS:.0%}; "
        f"{machine.driver.calls['cuGraphLaunch'] / CALLS:.0%} replay a graph; rounding adds "
        f"{tokens / real_tokens - 1:.0%} tokens and {positions / real_positions - 1:.0%} positions in attention"
    )


def short_texts(machine: Machine, folder: Path) -> str:
    """One call of `embed`."""
    write_json(repository(folder / "model", positions=512) / "tokenizer_config.json", {"model_max_length": 512})
    trtfuse.build(folder / "model", folder / "e", "fp16", "packed", "native", pooling="mean", verify=False)
    lengths = _lengths(np.random.default_rng(0), 14, TEXTS)
    with trtfuse.load(folder / "e") as session:
        session.embed(["w9 " * (length - 2) for length in lengths])
    tokens = [tokens for _, (tokens,), _, _ in machine.plan.runs]
    return f"{TEXTS} short texts: {len(tokens)} runs, with a median of {np.median(tokens):.0f} tokens"


if __name__ == "__main__":
    for traffic in (mixed_calls, short_texts):
        with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
            machine = Machine(patch).has(90, full="11.2.1")
            machine.computes = False
            print(traffic(machine, Path(folder)))
            machine.close()
