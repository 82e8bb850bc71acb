"""The JSON file beside an engine, which says what can run it and what it takes."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import Error
from ..files import PathLike
from .distributions import DISTRIBUTIONS
from .metadata import Metadata, version
from .profiles import Profile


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


def read_engine_metadata(engine: PathLike) -> EngineMetadata:
    """Also holds the engine to it, since TensorRT may crash on a damaged one."""
    path = metadata_path(engine)
    try:
        fields = json.loads(path.read_bytes())
        found = EngineMetadata(
            model=Metadata.from_dict(fields, path),
            distribution=fields["tensorrt"]["flavour"],
            version=fields["tensorrt"]["version"],
            gpus=fields["gpus"],
            plugins=fields["plugins"],
            profiles=fields["profiles"],
            size=fields["bytes"],
            sha256=fields["sha256"],
            activation_bytes=fields.get("activation_bytes"),  # the first files of format 1 lack it
        )
        if found.distribution not in DISTRIBUTIONS:
            raise ValueError
    except OSError as error:
        raise Error(f"cannot read {path}, which `trtfuse build` writes beside the engine: {error.strerror}") from None
    except (ValueError, KeyError, TypeError):
        raise Error(f"{path} is not an engine's metadata; build the engine again") from None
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


def size_and_sha256(engine: Path) -> tuple[int, str]:
    with open(engine, "rb") as file:
        return engine.stat().st_size, hashlib.file_digest(file, "sha256").hexdigest()
