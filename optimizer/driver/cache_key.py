"""All that a result depends on, as the key of its entry in the cache.

A needless miss costs a minute, and a stale hit is a wrong model. So whatever is in doubt is in the key.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import importlib.util
import os
import platform
import sys
from dataclasses import dataclass, fields
from pathlib import Path

from trtfuse.plugins.launch.gpu import require_gpu

from ..engine.toolchain import Toolchain
from ..errors import Error
from ..files import PathLike
from ..onnx_model.cpu_runner import has_onnxruntime
from ..onnx_model.read import external_locations
from ..options import Settings
from ..runtime.cpu.integer_products import is_exact_for_any_weight, is_exact_for_bounded_pairs
from ..sources.configs import all_modules
from ..sources.exports import digest, file_states, lacking_packages
from ..sources.hub import HubRepository
from ..sources.layout import files_to_load
from ..sources.repository import Repository
from ..sources.resolve import Location
from .local import toolchain_on

_OWN_PACKAGES = ("trtfuse", "trtfuse.passes", "trtfuse.plugins")  # an editable install keeps them in three places
_FOR_GRAPHS = ("numpy", "onnx", "onnx-graphsurgeon", "onnxruntime", "onnxruntime-gpu", "sentencepiece", "tokenizers")
_FOR_ENGINES = (
    "triton",
    *(f"{name}{cuda}" for name in ("tensorrt", "tensorrt-rtx") for cuda in ("", "-cu12", "-cu13")),
)


@dataclass(frozen=True)
class Key:
    """Of the entries for one request, only those in the present state are of use."""

    request: str  # which source, with which settings, on which kind of machine
    state: str  # of the source's files, the samples, trtfuse and its libraries


def key_of(location: Location, settings: Settings, device: int) -> Key:
    """It reads no weights, and downloads nothing."""
    repository, toolchain = location.repository, toolchain_on(device)
    assert repository is not None
    if isinstance(repository, HubRepository):
        source, source_state = repository.id, repository.commit
    else:
        source, source_state = os.path.abspath(location.file or repository.folder), _state_of(repository, location.file)
    options = {field.name: getattr(settings, field.name) for field in fields(settings) if field.name != "progress"}
    samples = None if settings.samples is None else _content_of_samples(settings.samples)
    return Key(
        request=digest([source, options, _machine(toolchain, device)]),
        state=digest([source_state, samples, _own_code(), _libraries(toolchain)]),
    )


def _state_of(repository: Repository, file: Path | None) -> str:
    """Of the files that reading a folder may open, or else an ONNX file with that folder around it."""
    names = files_to_load(repository, with_weights=file is None)
    names += [module.file("model.safetensors") for module in all_modules(repository) if module.kind == "Dense"]
    paths = [repository.path(name) for name in names]
    with contextlib.suppress(Error):  # several graphs or a broken one: reading fails, unless it takes only the weights
        if file is None and (shipped := repository.onnx_file()):
            file = repository.path(shipped)
        if file is not None:
            paths.append(file)
            paths += [file.parent / name for name in external_locations(file)]
    targets = [os.path.realpath(path) for path in paths]  # a link may be pointed at another file of the same age
    return digest([file_states(repository, paths), targets])


def _content_of_samples(path: PathLike) -> str:
    if os.path.exists(path) and not os.path.isfile(path):  # a pipe would be empty by the time that it is used
        raise Error(f"cannot read {path}: it is not a regular file; save the samples in one")
    try:
        return _content_of(Path(path))
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None


def _content_of(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _machine(toolchain: Toolchain | None, device: int) -> list[object]:
    """Verifying a graph in 8 bits runs the products that are exact on this CPU. A source may be in 8 bits unasked."""
    products = has_onnxruntime() and [is_exact_for_any_weight(), is_exact_for_bounded_pairs()]
    gpu = toolchain and [toolchain.distribution, *require_gpu(device)]
    return [sys.platform, platform.machine(), products, gpu]


@functools.cache
def _own_code() -> str:
    """The version number would not do, since it stays the same while a clone changes."""
    contents = {}
    for package in _OWN_PACKAGES:
        spec = importlib.util.find_spec(package)
        assert spec is not None and spec.origin is not None
        root = Path(spec.origin).parent
        for folder, subfolders, names in os.walk(root, followlinks=True):
            subfolders[:] = [name for name in subfolders if f"{package}.{name}" not in _OWN_PACKAGES]
            for path in (Path(folder, name) for name in names):
                if path.suffix in (".py", ".json") and path.is_file():
                    contents[f"{package}/{path.relative_to(root).as_posix()}"] = _content_of(path)
    return digest(sorted(contents.items()))


@functools.cache
def _libraries(toolchain: Toolchain | None) -> str:
    """With the export extra, a checkpoint's own library reads it, and its answers are compared with the result's."""
    versions = {}
    for name in _FOR_GRAPHS + (_FOR_ENGINES if toolchain else ()):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return digest([versions, toolchain and toolchain.version, not lacking_packages()])
