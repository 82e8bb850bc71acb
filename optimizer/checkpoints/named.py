"""Read the model that a path or a Hugging Face id names, with its tokenizer."""

import os
from dataclasses import replace
from pathlib import Path

from ..errors import Error
from ..formats.metadata import KEY
from ..onnx_model.light_model import LightModel
from ..onnx_model.read import read_model
from ..options import Progress, silent
from .configs import ModelConfig, is_embedder, transformer_of
from .exports import exported
from .repository import Repository, open_repository, repository_around
from .tokenizer_files import read_text_spec

Name = str | os.PathLike[str]


def repository_of(name: Name) -> Repository:
    return repository_around(Path(name)) if is_file(name) else open_repository(name)


def locate(name: Name, encoder_only: bool = False) -> Path:
    """The ONNX file that `name` refers to. It is downloaded or exported if necessary."""
    return _find(name, repository_of(name), encoder_only, silent)[0]


def read_named(name: Name, repository: Repository, pools: bool = False, progress: Progress = silent) -> LightModel:
    """With `pools`, a checkpoint is exported without its head, and a tokenizer that cannot be read is an error."""
    file, export = _find(name, repository, pools, progress)
    model = replace(read_model(file), is_for_text=pools or export is not None)
    if any(entry.key == KEY for entry in model.proto.metadata_props):  # a result has its own tokenizer, or none
        return model
    if export and repository.read(transformer_of(repository).file("config.json"), ModelConfig).auto_map:
        model.notes.append("the repository has code of its own, which was not run; the model is that of transformers")
    try:
        model.text = read_text_spec(repository, export)
    except Error as error:
        if pools:
            raise
        model.notes.append(f"the result takes no text, since {error}")
    return model


def is_file(name: Name) -> bool:
    return os.path.exists(name) and not os.path.isdir(name)


def _find(name: Name, repository: Repository, encoder_only: bool, progress: Progress) -> tuple[Path, Repository | None]:
    """The ONNX file, and the export's folder if it is one."""
    if file := Path(name) if is_file(name) else repository.onnx_file():
        return file, None
    export = exported(repository, encoder_only or is_embedder(repository), progress)
    return export.path("model.onnx"), export
