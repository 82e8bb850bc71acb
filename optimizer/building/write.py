"""From a source to an engine on disk. Nothing is written before the engine is chosen and verified."""

import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from ..engine.toolchain import Toolchain
from ..errors import Error, Unsupported
from ..files import PathLike, replacing, require_writable, write_bytes
from ..formats.distributions import FULL
from ..formats.engine_metadata import metadata_path
from ..formats.profiles import ProfileSpec
from ..onnx_model.light_model import LightModel
from ..options import BuildTarget, Options, Progress, require_choice
from ..result import Result
from .candidates import Candidates
from .choosing import fastest, first_that_works


@dataclass(frozen=True, kw_only=True)
class BuildSettings:
    toolchain: Toolchain
    target: str | None  # None takes the best that works
    verify: bool = True
    workspace: int | None = None
    timing_cache: PathLike | None = None
    races_plugins: bool = True  # whether the plugin engine may be the fastest

    def __post_init__(self) -> None:
        if self.target is not None:
            require_choice("target", self.target, BuildTarget)
        if self.target == "plugin" and (reason := self.toolchain.why_no_plugins()):
            raise Unsupported(f"{reason}; use the native target")
        if self.target == "fastest" and (reason := self.toolchain.why_not_run()):
            raise Unsupported(f"target fastest runs each engine to time it, and cannot here: {reason}")


def write_engine(
    source: LightModel,
    output: PathLike,
    options: Options,
    sizes: ProfileSpec,
    settings: BuildSettings,
    progress: Progress,
) -> Result:
    toolchain, timing_cache = settings.toolchain, settings.timing_cache
    for path in (output, metadata_path(output)):
        require_writable(path, *source.paths, timing_cache, options.samples)
    timings = (
        _read_timings(timing_cache, source) if toolchain.distribution == FULL else None
    )  # TensorRT-RTX times nothing
    with tempfile.TemporaryDirectory(prefix="trtfuse-") as folder:
        candidates = Candidates(
            source, options, sizes, toolchain, Path(folder), progress, settings.verify, settings.workspace, timings
        )
        if settings.target == "fastest":
            built = fastest(candidates, settings.races_plugins)
        else:
            built = first_that_works(candidates, settings.target)
        with replacing(metadata_path(output)) as sidecar, replacing(output) as engine:
            shutil.move(built.path, engine)
            shutil.move(metadata_path(built.path), sidecar)
    if timing_cache is not None and candidates.timings:
        write_bytes(timing_cache, candidates.timings)
    if toolchain.note:
        built.result.report.notes.insert(0, toolchain.note)
    return built.result


def _read_timings(path: PathLike | None, source: LightModel) -> bytes | None:
    if path is None:
        return None
    require_writable(path, *source.paths)
    try:
        return Path(path).read_bytes() if Path(path).exists() else b""
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
