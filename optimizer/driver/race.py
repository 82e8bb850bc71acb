"""Time several sessions on the same batches. `bench` and `build` share this."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from trtfuse.passes.ir.signature import BATCH, SEQ, Signature
from trtfuse.plugins.launch.gpu import gpu_arch

from ..compiler.infer_interface import axis_name
from ..compiler.samples import Feed, read_samples
from ..compiler.stages import Source
from ..errors import Error
from ..files import PathLike
from ..formats.profiles import Range
from ..formats.stored_json import FORMAT
from ..options import Progress
from ..runtime.backends.trt_contexts import CALLS_TO_REPLAY
from ..runtime.session import Session
from ..timing import interleaved

_BATCHES = 8  # different ones, taken in turn
_MOST_SAMPLE_BATCHES = 32


@dataclass(frozen=True)
class Timing:
    name: str
    on: str
    p50_ms: float
    p99_ms: float
    tokens_per_second: float
    speedup: float  # over the first contender that runs


@dataclass(frozen=True, kw_only=True)
class Race:
    """The report of `bench`, as in `docs/formats.md`."""

    format: int = FORMAT
    runs: int
    real_fraction: float
    results: list[Timing]
    notes: list[str]


@dataclass(frozen=True)
class Traffic:
    """The batches to time. They are padded, as a tokenizer returns them, so that packing counts toward the time."""

    signature: Signature
    feeds: list[Feed]

    @classmethod
    def from_samples(cls, source: Source, path: PathLike, batch: int) -> "Traffic":
        feeds = read_samples(path, source.signature, source.text, source.takes_pairs, batch)
        return cls(source.signature, feeds[:_MOST_SAMPLE_BATCHES])

    @classmethod
    def drawn(cls, signature: Signature, batch: int, seq: Range) -> "Traffic":
        """Lengths lie between MIN and MAX, most often near OPT, and each batch is padded to its longest."""
        feeds = []
        for seed, own in enumerate(_draw_lengths(batch, seq)):
            sizes, lengths = signature.sizes(batch, int(own.max())), own if SEQ in signature.axes else None
            feeds.append(signature.feed(sizes, signature.usual_pattern, seed, lengths))
        return cls(signature, feeds)

    @classmethod
    def at_usual_shapes(cls, signature: Signature, profiles: Sequence[Mapping[str, Range]]) -> "Traffic":
        """Each batch has a profile's OPT sizes. One sequence fills it, and the others end between MIN and OPT."""
        feeds = []
        for axes in profiles:
            sizes = {axis: axes[axis_name(axis)].usual for axis in signature.axes}
            least, usual, _ = axes.get("seq", Range(1, 1, 1))
            for seed, own in enumerate(_draw_lengths(sizes.get(BATCH, 1), Range(least, usual, usual))):
                own[0] = usual
                feeds.append(signature.feed(sizes, signature.usual_pattern, seed, own if SEQ in sizes else None))
        return cls(signature, feeds)

    def tokens(self) -> np.ndarray:
        """[batches, 2]: the real tokens and all positions. A model with no sequence axis has one a sample."""
        counts: list[tuple[int, int]] = []
        spec = self.signature.inputs[0]
        for feed in self.feeds:
            if (real := self.signature.real(feed)) is not None:
                counts.append((int(real.sum()), real.size))
            else:
                count = math.prod(feed[spec.name].shape[: 2 if len(spec.dims) <= 3 else 1])
                counts.append((count, count))
        return np.array(counts)


def _draw_lengths(batch: int, seq: Range) -> Iterator[np.ndarray]:
    rng = np.random.default_rng(0)
    for _ in range(_BATCHES):
        yield np.rint(rng.triangular(seq.least - 0.49, seq.usual, seq.most + 0.49, batch)).astype(int)


def race(contenders: Mapping[str, Callable[[], Session]], traffic: Traffic, runs: int, progress: Progress) -> Race:
    """On a GPU, a contender that cannot run is left out with a note."""
    feeds, sessions, failures = traffic.feeds, {}, {}
    with contextlib.ExitStack() as stack:
        for name, open_session in contenders.items():
            progress(f"Preparing: {name}", 0, 0)
            try:
                session = stack.enter_context(open_session())
                for feed in feeds if gpu_arch() else feeds[:1]:
                    session.run(feed)
                sessions[name] = session
            except Error as error:
                if not gpu_arch():
                    raise
                failures[name] = error
        if not sessions:
            raise next(iter(failures.values()))
        progress("Timing", 0, 0)
        calls = {name: functools.partial(_run, session, feeds) for name, session in sessions.items()}
        seconds = interleaved(calls, runs, CALLS_TO_REPLAY * len(feeds) if gpu_arch() else min(runs, len(feeds)))
    real, places = traffic.tokens().T
    timed = min(runs, len(feeds))
    # Each batch counts with its median time, so that one stall decides nothing.
    totals = {name: sum(np.median(own[i :: len(feeds)]) for i in range(timed)) for name, own in seconds.items()}
    baseline = next(iter(totals.values()))
    results = [
        Timing(
            name=name,
            on=sessions[name].runs_on,
            p50_ms=1e3 * float(np.percentile(seconds[name], 50)),
            p99_ms=1e3 * float(np.percentile(seconds[name], 99)),
            tokens_per_second=float(real[:timed].sum() / total),
            speedup=float(baseline / total),
        )
        for name, total in totals.items()
    ]
    notes = [left_out(name, error) for name, error in failures.items()]
    return Race(runs=runs, real_fraction=float(real.sum() / places.sum()), results=results, notes=notes)


def left_out(name: str, reason: object) -> str:
    return f"Left out: {name}, since {reason}"


def _run(session: Session, feeds: list[Feed], number: int) -> None:
    session.run(feeds[number % len(feeds)])
