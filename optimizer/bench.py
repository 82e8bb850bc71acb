"""`trtfuse bench`: the source against the result, on the best runtime present."""

import contextlib
import functools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from trtfuse.api import build, light_model, optimize
from trtfuse.builder import FULL, Progress, flavour_that_runs
from trtfuse.files import PathLike
from trtfuse.light_model import LightModel
from trtfuse.options import Options
from trtfuse.passes.signature import SEQ, Signature
from trtfuse.pipeline import Pipeline
from trtfuse.plugins.errors import Error
from trtfuse.plugins.gpu import gpu_arch
from trtfuse.profiles import DEFAULT_BATCH, Range, Ranges, Sizes, default_seq
from trtfuse.samples import Feed, read_samples
from trtfuse.session import Session, load
from trtfuse.timing import interleaved

FORMAT = 1
_BATCHES = 8  # different ones, taken in turn
_FUSIONS = ("attention", "fully-connected", "gated", "merge-qkv", "embed-norm", "skip-norm", "pick-early")


def compare_speed(
    source: LightModel,
    precision: str | None,
    varlen: str,
    batch: Ranges,
    seq: Ranges,
    samples: PathLike | None,
    runs: int,
    progress: Progress,
) -> dict[str, Any]:
    """The first contender is the baseline. Each gets what a tokenizer gives, so packing is part of the time."""
    sizes = Sizes(batch, seq, None, varlen)
    pipeline = Pipeline(source, Options(longest=sizes.longest))
    if pipeline.source_varlen != "off":
        raise Error("this model has had its padding removed already; give its source")
    pipeline.fuse()
    sizes.check(signature := pipeline.graph.signature)
    count = next(iter(sizes.ranges["batch"]), DEFAULT_BATCH).usual
    lengths = next(iter(sizes.ranges["seq"]), default_seq(signature.longest))
    feeds = (
        read_samples(samples, signature, count)[: 8 * _BATCHES]
        if samples
        else list(_batches(signature, count, lengths))
    )
    real, places = np.array([_tokens(signature, feed) for feed in feeds]).T
    notes = []
    if varlen == "off" and pipeline.varlen_applies:
        notes.append("This model masks its padding, so --varlen packed can skip that work.")

    with contextlib.ExitStack() as stack:
        folder, sessions = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="trtfuse-"))), {}
        for name, make in _contenders(source, folder, precision, varlen, batch, seq).items():
            progress(f"Preparing: {name}", 0, 0)
            try:
                session = stack.enter_context(make())
                session.run(feeds[0])
                sessions[name] = session
            except Error as error:
                if not sessions or not gpu_arch():
                    raise
                notes.append(f"Left out: {name}, since {error}")
        progress("Timing", 0, 0)
        calls = {name: functools.partial(_run, session, feeds) for name, session in sessions.items()}
        seconds = interleaved(calls, runs, warm_up=3 * len(feeds) if gpu_arch() else min(runs, len(feeds)))
    tokens, baseline = int(np.resize(real, runs).sum()), next(iter(seconds.values())).sum()
    results = [
        {
            "name": name,
            "on": sessions[name].runs_on,
            "p50_ms": 1e3 * float(np.percentile(times, 50)),
            "p99_ms": 1e3 * float(np.percentile(times, 99)),
            "tokens_per_second": tokens / float(times.sum()),
            "speedup": float(baseline / times.sum()),
        }
        for name, times in seconds.items()
    ]
    if not gpu_arch():
        notes.append("No GPU was found, so these are CPU times, and say nothing of TensorRT or the kernels.")
    return {
        "format": FORMAT,
        "runs": runs,
        "real_fraction": float(real.sum() / places.sum()),
        "results": results,
        "notes": notes,
    }


def table(found: dict[str, Any]) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = [("", "p50 ms", "p99 ms", "real tokens/s", "speed", "runtime")]
    for one in found["results"]:
        figures = (
            f"{one['p50_ms']:.2f}",
            f"{one['p99_ms']:.2f}",
            f"{one['tokens_per_second']:,.0f}",
            f"{one['speedup']:.2f}x",
        )
        rows.append((one["name"], *figures, one["on"]))
    return rows


def _contenders(
    source: LightModel, folder: Path, precision: str | None, varlen: str, batch: Ranges, seq: Ranges
) -> dict[str, Callable[[], Session]]:
    def engine(name: str, target: str, varlen: str, skip: tuple[str, ...] = ()) -> Session:
        build(source, folder / name, precision or "fp16", varlen, target, batch=batch, seq=seq, skip=skip)
        return load(folder / name)

    def graph(target: str, runtime: str) -> Session:
        chosen = precision or ("fp16" if gpu_arch() else None)
        return load(light_model(optimize(source, chosen, varlen, target, seq=seq)), runtime)

    if flavour := flavour_that_runs():
        engines = {"plain engine": lambda: engine("plain", "native", "off", _FUSIONS)}
        engines["native engine"] = lambda: engine("native", "native", varlen)
        return engines | ({"plugin engine": lambda: engine("plugin", "plugin", varlen)} if flavour == FULL else {})
    graphs = {
        "source": lambda: load(source),
        "result": lambda: graph("native" if gpu_arch() else "plugin", "onnxruntime"),
    }
    return graphs | ({"kernels": lambda: graph("plugin", "kernels")} if gpu_arch() else {})


def _run(session: Session, feeds: list[Feed], number: int) -> None:
    session.run(feeds[number % len(feeds)])


def _batches(signature: Signature, count: int, lengths: Range) -> Iterator[Feed]:
    """Lengths are drawn between MIN and MAX, most often near OPT, and each batch is padded to its longest."""
    rng = np.random.default_rng(0)
    for seed in range(_BATCHES):
        drawn = np.rint(rng.triangular(lengths.least - 0.49, lengths.usual, lengths.most + 0.49, count)).astype(int)
        yield signature.feed(
            signature.sizes(count, int(drawn.max())), "right", seed, drawn if SEQ in signature.axes else None
        )


def _tokens(signature: Signature, feed: Feed) -> tuple[int, int]:
    """The real ones, and all. A model without a sequence has one a sample."""
    if (real := signature.real(feed)) is not None:
        return int(real.sum()), real.size
    spec = signature.inputs[0]
    count = int(np.prod(feed[spec.name].shape[: 2 if len(spec.dims) <= 3 else 1]))
    return count, count
