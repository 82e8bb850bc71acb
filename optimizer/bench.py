"""`trtfuse bench`: the source against the result, on the best runtime present."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trtfuse.plugins.launch.gpu import gpu_arch

from .api import optimize
from .building.candidates import Candidates
from .building.choosing import analyse, build_all, sessions_of
from .building.race import Traffic, race
from .engine.toolchain import toolchain_that_runs
from .files import PathLike
from .formats.profiles import DEFAULT_BATCH, ProfileSpec, Ranges, default_seq
from .onnx_model.light_model import LightModel
from .options import Options, Progress
from .result import light_model
from .runtime.session import Session, load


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
    sizes = ProfileSpec(batch, seq, None, varlen)
    pipeline = analyse(source, Options(longest=sizes.longest))
    sizes.check(signature := pipeline.graph.signature)
    count = next(iter(sizes.ranges["batch"]), DEFAULT_BATCH).usual
    lengths = next(iter(sizes.ranges["seq"]), default_seq(signature.longest))
    traffic = Traffic.from_samples(signature, samples, count) if samples else Traffic.drawn(signature, count, lengths)

    with tempfile.TemporaryDirectory(prefix="trtfuse-") as folder:
        if toolchain := toolchain_that_runs():
            options = Options(precision or "fp16", varlen, longest=sizes.longest)
            engines, notes = build_all(Candidates(source, options, sizes, toolchain, Path(folder), progress), signature)
            contenders = sessions_of(engines)
        else:
            contenders, notes = _graphs(source, precision, varlen, seq), []
        found = race(contenders, traffic, runs, progress)
    found["notes"] += notes
    if varlen == "off" and pipeline.varlen_applies:
        found["notes"].append("This model masks its padding, so --varlen packed can skip that work.")
    if not gpu_arch():
        found["notes"].append("No GPU was found, so these are CPU times, and say nothing of TensorRT or the kernels.")
    return found


def _graphs(source: LightModel, precision: str | None, varlen: str, seq: Ranges) -> dict[str, Callable[[], Session]]:
    """The contenders where no engine runs."""

    def graph(target: str, runtime: str) -> Session:
        chosen = precision or ("fp16" if gpu_arch() else None)
        return load(light_model(optimize(source, chosen, varlen, target, seq=seq)), runtime)

    graphs = {
        "source": lambda: load(source),
        "result": lambda: graph("native" if gpu_arch() else "plugin", "onnxruntime"),
    }
    return graphs | ({"kernels": lambda: graph("plugin", "kernels")} if gpu_arch() else {})
