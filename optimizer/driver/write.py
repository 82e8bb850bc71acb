"""The stage Write: turn the chosen outcome into a `Result` and files. Nothing is written before it has passed."""

import shutil
import tempfile
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from trtfuse.plugins.launch.gpu import gpu_arch

from ..engine.toolchain import Toolchain, find_toolchain, parse_gpus
from ..errors import Error, Unsupported
from ..files import PathLike, replacing, require_writable, write_bytes
from ..formats.distributions import FULL
from ..formats.engine_metadata import metadata_path
from ..formats.interface import Interface
from ..formats.profiles import ProfileSpec
from ..options import Settings
from ..result import Result
from ..sources.bundle import Bundle
from .choose import fastest, first_that_works
from .engines import Builder, toolchain_for
from .loop import Compilation, Outcome
from .report import report_of


def result_of(outcome: Outcome) -> Result:
    return Result(outcome.lowered.model, report_of(outcome))


def graph_outcome(bundle: Bundle, settings: Settings) -> Outcome:
    compilation = Compilation(bundle, settings)
    return compilation.first_that_passes(compilation.first_attempt(settings.precision))


def optimize_graph(bundle: Bundle, settings: Settings) -> Result:
    """What `optimize` gives."""
    return result_of(graph_outcome(bundle, settings))


def write_engine(
    bundle: Bundle,
    output: PathLike,
    settings: Settings,
    precision: str | None,
    profiles: ProfileSpec | None = None,
    check_interface: Callable[[Interface], object] | None = None,
) -> Result:
    """What `build` gives. The last two arguments are as in `Compilation`."""
    for path in (output, metadata_path(output)):
        require_writable(path, *bundle.model.paths, settings.timing_cache, settings.samples)
    toolchain = toolchain_for(bundle, settings, find_toolchain(parse_gpus(settings.gpus)))
    require_buildable(toolchain, settings)
    timings = _read_timings(settings.timing_cache, bundle) if toolchain.distribution == FULL else None  # RTX has none

    with tempfile.TemporaryDirectory(prefix="trtfuse-") as folder:
        builder = Builder(toolchain, settings, Path(folder), timings)
        compilation = Compilation(bundle, settings, builder, profiles, check_interface)
        choose = fastest if settings.target == "fastest" else first_that_works
        choice = choose(compilation, builder, precision)
        assert choice.outcome.built is not None
        with replacing(metadata_path(output)) as sidecar, replacing(output) as engine:
            shutil.move(choice.outcome.built.path, engine)
            shutil.move(metadata_path(choice.outcome.built.path), sidecar)
    if settings.timing_cache is not None and builder.timings:
        write_bytes(settings.timing_cache, builder.timings)

    result = result_of(choice.outcome)
    result.engine_path, report = Path(output).absolute(), result.report
    report.race = asdict(choice.race) if choice.race else None
    if toolchain.note:
        report.notes.insert(0, toolchain.note)
    if gpu_arch() and (reason := toolchain.why_not_run()):
        report.notes.append(f"the engine did not run here: {reason}")
    if choice.note:
        report.notes.append(choice.note)
    return result


def require_buildable(toolchain: Toolchain, settings: Settings) -> None:
    """Raise if this machine cannot build the target that the user named."""
    target = settings.target or ("plugin" if settings.jit else None)
    if target == "plugin" and (reason := toolchain.why_no_plugins()):
        raise Unsupported(f"{reason}; use the native target")
    if target == "fastest" and (reason := toolchain.why_not_run()):
        raise Unsupported(f"target fastest runs each engine to time it, and cannot here: {reason}")


def _read_timings(path: PathLike | None, bundle: Bundle) -> bytes | None:
    if path is None:
        return None
    require_writable(path, *bundle.model.paths)
    try:
        return Path(path).read_bytes() if Path(path).exists() else b""
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
