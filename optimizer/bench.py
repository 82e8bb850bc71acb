"""`trtfuse bench`: time the source and the result on the best runtime that is installed."""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from trtfuse.plugins.launch.gpu import gpu_arch

from .building.candidates import Candidates
from .building.choosing import analyse, build_all, sessions_of
from .building.race import Traffic, race
from .building.write import toolchain_for
from .engine.toolchain import toolchain_that_runs
from .formats.profiles import DEFAULT_BATCH, ProfileSpec, default_seq
from .onnx_model.light_model import LightModel
from .optimizing.optimize import optimize_model
from .options import Settings
from .runtime.session import Session, load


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
        if toolchain := toolchain_that_runs():
            settings = replace(settings, precision=settings.precision or "fp16")
            toolchain = toolchain_for(model, settings, toolchain)
            candidates = Candidates(source=model, settings=settings, toolchain=toolchain, folder=Path(folder))
            engines, notes = build_all(candidates, signature)
            contenders = sessions_of(engines)
        else:
            contenders, notes = _graphs(fused.source.model, settings), []
        found = race(contenders, traffic, runs, settings.progress)
    found["notes"] += notes
    if settings.varlen == "off" and fused.varlen_applies:
        found["notes"].append("This model masks its padding, so --varlen packed can skip that work.")
    if not gpu_arch():
        found["notes"].append("No GPU was found, so these are CPU times, and say nothing of TensorRT or the kernels.")
    return found


def _graphs(model: LightModel, settings: Settings) -> dict[str, Callable[[], Session]]:
    """The contenders on a machine where no engine can run."""
    precision = settings.precision or ("fp16" if gpu_arch() else None)

    def optimized(target: str, runtime: str, quantize: str | None) -> Session:
        own = replace(settings, precision=precision, target=target, quantize=quantize)
        return load(optimize_model(model, own).result, runtime)

    graphs: dict[str, Callable[[], Session]] = {"source": lambda: load(model)}
    for quantize in dict.fromkeys((None, settings.quantize)):
        suffix = f" in {quantize}" if quantize else ""
        graphs[f"result{suffix}"] = partial(optimized, "native" if gpu_arch() else "plugin", "onnxruntime", quantize)
        if gpu_arch():
            graphs[f"kernels{suffix}"] = partial(optimized, "plugin", "kernels", quantize)
    return graphs
