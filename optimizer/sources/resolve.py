"""The stage Resolve: find out what a user's `model` argument refers to."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from ..errors import Error
from ..onnx_model.read import Model
from ..result import Result, light_model
from .hub import open_on_hub
from .repository import Repository, repository_around

_HUB_ID = re.compile(r"[A-Za-z0-9][\w.-]*/\w[\w.-]*")


@dataclass(frozen=True)
class Location:
    """An object in memory, an ONNX file with the folder around it, or a repository alone."""

    in_memory: Model | None = None
    file: Path | None = None
    repository: Repository | None = None


def resolve(model: Model, revision: str | None = None) -> Location:
    if not isinstance(model, str | os.PathLike):
        if revision is not None:
            raise Error("revision chooses among those of a checkpoint, and this model is an object in memory")
        return Location(in_memory=_model_of(model) if isinstance(model, Result) else model)

    path = Path(model)
    if os.path.exists(path):
        if revision is not None:
            raise Error(f"revision chooses among those of a Hugging Face id, and {path} is on this machine")
        if os.path.isdir(path):
            return Location(repository=Repository(path))
        return Location(file=path, repository=repository_around(path))

    looks_like_id = isinstance(model, str) and _HUB_ID.fullmatch(model) and path.suffix.lower() != ".onnx"
    if looks_like_id and not os.path.isdir(path.parent):
        return Location(repository=open_on_hub(str(model), revision))
    advice = "give an ONNX file, a model's folder, or a Hugging Face id as OWNER/NAME"
    raise Error(f"{path}: no such file or folder; {advice}")


def _model_of(result: Result) -> Model:
    """A proto that the user may have edited has to be validated again."""
    return result.model if "model" in vars(result) else light_model(result)
