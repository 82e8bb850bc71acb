"""`trtfuse bench`: time the source and the result on the best runtime that is installed."""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from trtfuse.passes.ir.signature import Signature
from trtfuse.plugins.launch.gpu import gpu_arch

from .building.candidates import Built, Candidates
from .building.choosing import analyse, build_all, sessions_of
from .building.race import Traffic, race
from .building.write import toolchain_for
from .compiler.caveats import KEEPS_PADDING
from .engine.toolchain import Toolchain, toolchain_that_runs
from .formats.profiles import DEFAULT_BATCH, ProfileSpec, default_seq
from .onnx_model.light_model import LightModel
from .optimizing.optimize import optimize_model
from .optimizing.precision_fallback import in_fastest_precision
from .optimizing.varlen_fallback import packed_if_possible
from .options import Settings
from .result import Result
from .runtime.session import Session, load

_Contenders = dict[str, Callable[[], Session]]


def compare_speed(model: LightModel, settings: Settings, runs: int) -> dict[str, Any]:
    """The report of `bench`, as `docs/formats.md` describes it."""
    fused = analyse(model, replace(settings, samples=None))
    signature, ranges = fused.source.signature, ProfileSpec(settings).ranges
    count = next(iter(ranges["batch"]), DEFAULT_BATCH).usual
    if settings.samples:
        traffic = Traffic.from_samples(fused.source, settings.samples, count)
    else:
        traffic = Traffic.drawn(signature, count, next(iter(ranges["seq"]), default_seq(signature.longest)))
    model = replace(model, is_for_text=False)  # so that it gets no profile beyond the lengths that are timed
    if not settings.quantize:  # they choose the batches to time, and serve for nothing else but calibration
        settings = replace(settings, samples=None)

    with tempfile.TemporaryDirectory(prefix="trtfuse-") as folder:
        notes: list[str] = []
        if toolchain := toolchain_that_runs():
            contenders = _engines(model, settings, toolchain, signature, Path(folder), notes)
        else:
            contenders = _graphs(fused.source.model, settings, notes)
        found = race(contenders, traffic, runs, settings.progress)
    found["notes"] += dict.fromkeys(notes)
    if settings.varlen == "off" and fused.varlen_applies:
        found["notes"].append("This model masks its padding, so --varlen packed can skip that work.")
    if not gpu_arch():
        found["notes"].append("No GPU was found, so these are CPU times, and say nothing of TensorRT or the kernels.")
    return found


def _engines(
    model: LightModel, settings: Settings, toolchain: Toolchain, signature: Signature, folder: Path, notes: list[str]
) -> _Contenders:
    """The engines that `build` would choose among, and the plugin engine. It adds to `notes`."""
    toolchain, engines = toolchain_for(model, settings, toolchain), list[Built]()

    def build(own: Settings) -> Result:
        scratch = Path(tempfile.mkdtemp(dir=folder))
        candidates = Candidates(source=model, settings=own, toolchain=toolchain, folder=scratch)
        engines[:], notes[:] = build_all(candidates, signature)
        return engines[-1].result

    notes += _choices(_settled(model, replace(settings, precision=settings.precision or "auto"), build), settings)
    return sessions_of(engines)


def _graphs(model: LightModel, settings: Settings, notes: list[str]) -> _Contenders:
    """The contenders on a machine where no engine can run. Each adds to `notes` when it is made."""
    precision = settings.precision or ("auto" if gpu_arch() else None)

    def optimized(target: str, runtime: str, quantize: str | None) -> Session:
        own = replace(settings, precision=precision, target=target, quantize=quantize)
        result = _settled(model, own, lambda settled: optimize_model(model, settled).result)
        notes.extend(_choices(result, settings))
        return load(result, runtime)

    graphs: _Contenders = {"source": lambda: load(model)}
    for quantize in dict.fromkeys((None, settings.quantize)):
        suffix = f" in {quantize}" if quantize else ""
        graphs[f"result{suffix}"] = partial(optimized, "native" if gpu_arch() else "plugin", "onnxruntime", quantize)
        if gpu_arch():
            graphs[f"kernels{suffix}"] = partial(optimized, "plugin", "kernels", quantize)
    return graphs


def _settled(model: LightModel, settings: Settings, make: Callable[[Settings], Result]) -> Result:
    return packed_if_possible(model, settings, lambda own: in_fastest_precision(model, own, make))


def _choices(result: Result, settings: Settings) -> list[str]:
    """What was chosen for the user, in sentences."""
    report = result.report
    lines = [f"The precision is {report.precision}, since {report.precision_reason}"] if report.precision_reason else []
    if settings.varlen == "auto" and report.varlen == "packed":
        lines.append("The result takes packed inputs")
    lines += [note[0].upper() + note[1:] for note in report.notes if note.startswith(KEEPS_PADDING)]
    return [f"{line}." for line in lines]
