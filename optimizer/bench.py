"""`trtfuse bench`: time the source and the result on the best runtime that is installed."""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from trtfuse.plugins.launch.gpu import gpu_arch

from .compiler.stages import Attempt, Source
from .driver.candidates import without_8_bits
from .driver.choose import contenders, sessions_of
from .driver.engines import Builder, toolchain_for
from .driver.loop import Compilation, Outcome
from .driver.race import Race, Traffic, race
from .driver.report import why_padded
from .driver.write import result_of
from .engine.toolchain import toolchain_that_runs
from .files import PathLike
from .formats.profiles import DEFAULT_BATCH, default_seq
from .options import Settings
from .runtime.session import Session, load
from .sources.bundle import Bundle


def compare_speed(bundle: Bundle, settings: Settings, runs: int, samples: PathLike | None) -> Race:
    """`samples` are the batches to time. Without them, batches are drawn from the ranges in the settings."""
    bundle.require_padding()
    bundle = replace(bundle, is_for_text=False)  # so that it gets no profile beyond the lengths that are timed
    precision = settings.precision or ("auto" if gpu_arch() else None)
    with tempfile.TemporaryDirectory(prefix="trtfuse-") as folder:
        toolchain = toolchain_that_runs()
        builder = Builder(toolchain_for(bundle, settings, toolchain), settings, Path(folder)) if toolchain else None
        compilation = Compilation(bundle, settings, builder)
        first = compilation.first_attempt(precision)
        padded = compilation.unpadded(replace(first, varlen="off"))
        traffic = _traffic(padded.source, first, samples)

        if builder:  # the engines that `build` would choose among, and the plugin engine
            outcomes, notes = contenders(compilation, builder, precision, with_plugins=True)
            notes += _choices(outcomes[-1])
            sessions = sessions_of(outcomes)
        else:
            notes = []
            sessions = _graphs(compilation, first, padded.source, notes)
        times = race(sessions, traffic, runs, settings.progress)

    if first.varlen == "off" and padded.obstacle is None:
        notes.append("This model masks its padding, so --varlen packed can skip that work.")
    if not gpu_arch():
        notes.append("No GPU was found, so these are CPU times, and say nothing of TensorRT or the kernels.")
    return replace(times, notes=[*times.notes, *dict.fromkeys(notes)])


def _traffic(source: Source, attempt: Attempt, samples: PathLike | None) -> Traffic:
    ranges = attempt.profiles.ranges
    rows = (ranges["batch"] or [DEFAULT_BATCH])[0].usual
    if samples:
        return Traffic.from_samples(source, samples, rows)
    return Traffic.drawn(source.signature, rows, (ranges["seq"] or [default_seq(source.signature.longest)])[0])


def _graphs(
    compilation: Compilation, first: Attempt, source: Source, notes: list[str]
) -> dict[str, Callable[[], Session]]:
    """The contenders on a machine where no engine can run. Each adds to `notes` when it is made."""

    def optimized(attempt: Attempt, runtime: str) -> Session:
        outcome = compilation.first_that_passes(attempt)
        notes.extend(_choices(outcome))
        return load(result_of(outcome), runtime)

    attempts = {"": without_8_bits(first)}
    if first.quantize:
        attempts[f" in {first.quantize}"] = first
    graphs: dict[str, Callable[[], Session]] = {"source": partial(load, source.model)}
    for suffix, attempt in attempts.items():
        if gpu_arch():
            graphs[f"result{suffix}"] = partial(optimized, replace(attempt, target="native"), "onnxruntime")
            graphs[f"kernels{suffix}"] = partial(optimized, attempt, "kernels")
        else:
            graphs[f"result{suffix}"] = partial(optimized, attempt, "onnxruntime")
    return graphs


def _choices(outcome: Outcome) -> list[str]:
    """What was chosen for the user, in sentences."""
    attempt, lines = outcome.attempt, []
    if attempt.precision_reason:
        lines.append(f"The precision is {attempt.precision}, since {attempt.precision_reason}.")
    if attempt.varlen == "auto" and outcome.unpadded.varlen == "packed":
        lines.append("The result takes packed inputs.")
    if note := why_padded(outcome):
        lines.append(f"{note[0].upper()}{note[1:]}.")
    return lines
