"""The JSON file beside an engine. It records the engine's inputs and outputs, and what is needed to run it."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from ..errors import Error, one_line
from ..files import PathLike
from .interface import Positive
from .metadata import DAMAGED, Metadata, version
from .profiles import Profile

_MinOptMax = Annotated[list[list[Positive]], msgspec.Meta(min_length=3, max_length=3)]


class _StoredTensorRT(msgspec.Struct):
    flavour: Literal["tensorrt", "tensorrt_rtx"]
    version: str


class _Stored(msgspec.Struct):
    """The keys that an engine's metadata has besides those of a fused file."""

    tensorrt: _StoredTensorRT
    gpus: list[str]
    plugins: dict[str, Literal["aot", "jit"]]
    profiles: Annotated[list[dict[str, _MinOptMax]], msgspec.Meta(min_length=1)]
    bytes: int
    sha256: str
    activation_bytes: int | None = None  # the first files of format 1 lack it


@dataclass(frozen=True)
class EngineMetadata:
    model: Metadata
    distribution: str  # the module that built it
    version: str
    gpus: list[str]
    plugins: dict[str, str]  # "aot" or "jit", by op type
    profiles: list[Profile]
    size: int
    sha256: str
    activation_bytes: int | None  # the scratch memory of its largest profile, if the builder logged it

    def to_dict(self) -> dict[str, Any]:
        return self.model.to_dict() | {
            "trtfuse": version(),
            "tensorrt": {"flavour": self.distribution, "version": self.version},
            "gpus": self.gpus,
            "plugins": self.plugins,
            "profiles": self.profiles,
            "bytes": self.size,
            "sha256": self.sha256,
            "activation_bytes": self.activation_bytes,
        }


def metadata_path(engine: PathLike) -> Path:
    return Path(f"{engine}.json")


def read_metadata_file(engine: PathLike) -> EngineMetadata:
    """Read the JSON file beside an engine, without reading the engine."""
    path = metadata_path(engine)
    try:
        return _from_dict(json.loads(path.read_bytes()), path)
    except OSError as error:
        raise Error(f"cannot read {path}, which `trtfuse build` writes beside the engine: {error.strerror}") from None
    except DAMAGED as error:
        raise Error(f"{path} is not an engine's metadata ({one_line(error, 200)}); build the engine again") from None


def read_engine_metadata(engine: PathLike) -> EngineMetadata:
    """Read the metadata, and check the engine's size and hash, since TensorRT may crash on a damaged one."""
    found, path = read_metadata_file(engine), metadata_path(engine)
    size, digest = size_and_sha256(Path(engine))
    if size != found.size:
        fault = "is truncated" if size < found.size else "is not the engine that was built"
        raise Error(
            f"{engine} {fault}: it has {size} bytes, and {path.name} records {found.size}; copy or build it again"
        )
    if digest != found.sha256:
        raise Error(
            f"{engine} has SHA-256 {digest[:12]}, and {path.name} records {found.sha256[:12]}; copy or build it again"
        )
    return found


def _from_dict(fields: Any, path: Path) -> EngineMetadata:
    model, stored = Metadata.from_dict(fields, path), msgspec.convert(fields, _Stored)
    ranks = {tensor.name: [len(tensor.shape or ())] * 3 for tensor in model.interface.inputs}
    for profile in stored.profiles:
        if {name: [len(shape) for shape in shapes] for name, shapes in profile.items()} != ranks:
            raise ValueError("`profiles` do not match the inputs")
    return EngineMetadata(
        model=model,
        distribution=stored.tensorrt.flavour,
        version=stored.tensorrt.version,
        gpus=stored.gpus,
        plugins=dict(stored.plugins),
        profiles=stored.profiles,
        size=stored.bytes,
        sha256=stored.sha256,
        activation_bytes=stored.activation_bytes,
    )


def size_and_sha256(engine: Path) -> tuple[int, str]:
    try:
        with open(engine, "rb") as file:
            return engine.stat().st_size, hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise Error(f"cannot read {engine}: {error.strerror}") from None
