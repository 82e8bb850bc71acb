"""Tell a result from a source, and optimize a source to run on this machine."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from trtfuse.plugins.launch.gpu import gpu_arch

from ..engine.toolchain import Toolchain, toolchain_that_runs
from ..errors import Error, Unsupported
from ..formats.engine_metadata import metadata_path
from ..formats.metadata import read_metadata
from ..onnx_model.read import read_model
from ..options import Settings
from ..result import Result
from ..sources.bundle import Bundle
from ..sources.configs import transformer_of
from ..sources.layout import weight_files
from ..sources.resolve import Location
from .engines import toolchain_for
from .write import optimize_graph, write_engine


def files_of_result(location: Location) -> list[Path]:
    """The file to load and those that belong to it, or none for a source. A folder with weights is a source."""
    repository, file = location.repository, location.file
    if file is None:
        assert repository is not None
        if weight_files(repository, transformer_of(repository)) or (shipped := repository.onnx_file()) is None:
            return []
        file = repository.onnx_path(shipped)
    try:
        model = read_model(file)
    except Error:  # `load` opens it as an engine, or says what is wrong with it
        return [file, metadata_path(file)]
    return [file, *model.paths] if read_metadata(model.proto) else []


def require_no_source_flags(model: str, source_flags: Sequence[str]) -> None:
    """For a model that is a result. `source_flags` are those given that only a source can take."""
    if source_flags:
        advice = "leave it out, or give the source"
        raise Error(f"{source_flags[0]} applies to a source, and {model} is optimized already; {advice}")


def optimize_to_run(bundle: Bundle, settings: Settings, device: int, folder: Path) -> Result:
    """What `build` gives, with its engine in `folder`, if that GPU can run one. Otherwise what `optimize` gives."""
    if not _has_engine(bundle, settings, device):
        return optimize_graph(bundle, settings)
    settings = replace(settings, precision=settings.precision or "auto")
    return write_engine(bundle, folder / "model.engine", settings, settings.precision)


def toolchain_on(device: int) -> Toolchain | None:
    """The TensorRT whose engines that GPU runs, if there is one."""
    toolchain = toolchain_that_runs()
    if toolchain is None or toolchain.why_not_run() or gpu_arch(device) not in toolchain.gpus:
        return None
    return toolchain


def _has_engine(bundle: Bundle, settings: Settings, device: int) -> bool:
    if (toolchain := toolchain_on(device)) is None:
        return False
    try:
        return gpu_arch(device) in toolchain_for(bundle, settings, toolchain).gpus
    except Unsupported:  # such as a quantized source that only ONNX Runtime takes
        return False
