"""From a source to an engine on disk. Nothing is written before the engine is chosen and verified."""

import shutil
import tempfile
from pathlib import Path

from ..engine.toolchain import Toolchain, find_toolchain, parse_gpus
from ..errors import Error, Unsupported
from ..files import PathLike, replacing, require_writable, write_bytes
from ..formats.distributions import FULL
from ..formats.engine_metadata import metadata_path
from ..formats.profiles import for_whole_texts
from ..onnx_model.light_model import LightModel
from ..onnx_model.quantizers import Quantizers, integer_op, uses_fp8
from ..optimizing.precision_fallback import in_fastest_precision
from ..optimizing.varlen_fallback import packed_if_possible
from ..options import Settings
from ..result import Result
from ..verification.eight_bits import START_FROM_FLOAT
from .candidates import Candidates
from .choosing import fastest, first_that_works


def require_buildable(toolchain: Toolchain, target: str | None) -> None:
    """Raise if this machine cannot build the target that the user named."""
    if target == "plugin" and (reason := toolchain.why_no_plugins()):
        raise Unsupported(f"{reason}; use the native target")
    if target == "fastest" and (reason := toolchain.why_not_run()):
        raise Unsupported(f"target fastest runs each engine to time it, and cannot here: {reason}")


def toolchain_for(source: LightModel, settings: Settings, toolchain: Toolchain) -> Toolchain:
    """Refuses 8 bits that TensorRT or the GPU cannot have. FP8 narrows the default list of GPUs."""
    if node := integer_op(source):
        raise Unsupported(f"TensorRT cannot take {node.op_type} node {node.name!r}; {START_FROM_FLOAT}")
    if node := Quantizers(source).with_zero_point():
        cause = f"TensorRT takes only symmetric quantization, and node {node.name!r} has a zero point or unsigned codes"
        raise Unsupported(f"{cause}; {START_FROM_FLOAT}")
    if settings.quantize == "fp8" or uses_fp8(source):
        return toolchain.for_fp8(is_named=bool(settings.gpus))
    return toolchain


def write_engine(source: LightModel, output: PathLike, settings: Settings) -> Result:
    """Write the engine and its metadata, in the precision and with the padding that "auto" settles on."""
    for path in (output, metadata_path(output)):
        require_writable(path, *source.paths, settings.timing_cache, settings.samples)
    return packed_if_possible(source, settings, lambda own: write_in_fastest_precision(source, output, own))


def write_in_fastest_precision(source: LightModel, output: PathLike, settings: Settings) -> Result:
    """The same, for a caller that falls back to padding itself."""
    return in_fastest_precision(source, settings, lambda own: _write(source, output, own))


def _write(source: LightModel, output: PathLike, settings: Settings) -> Result:
    settings = for_whole_texts(settings, source.default_length)
    toolchain = toolchain_for(source, settings, find_toolchain(parse_gpus(settings.gpus)))
    timing_cache = settings.timing_cache
    target = settings.target or ("plugin" if settings.jit else None)
    require_buildable(toolchain, target)
    timings = _read_timings(timing_cache, source) if toolchain.distribution == FULL else None  # RTX times nothing
    with tempfile.TemporaryDirectory(prefix="trtfuse-") as folder:
        candidates = Candidates(
            source=source, settings=settings, toolchain=toolchain, folder=Path(folder), timings=timings
        )
        built = fastest(candidates) if target == "fastest" else first_that_works(candidates, target)
        with replacing(metadata_path(output)) as sidecar, replacing(output) as engine:
            shutil.move(built.path, engine)
            shutil.move(metadata_path(built.path), sidecar)
    if timing_cache is not None and candidates.timings:
        write_bytes(timing_cache, candidates.timings)
    if toolchain.note:
        built.result.report.notes.insert(0, toolchain.note)
    built.result.engine_path = Path(output).absolute()
    return built.result


def _read_timings(path: PathLike | None, source: LightModel) -> bytes | None:
    if path is None:
        return None
    require_writable(path, *source.paths)
    try:
        return Path(path).read_bytes() if Path(path).exists() else b""
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
