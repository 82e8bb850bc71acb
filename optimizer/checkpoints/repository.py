"""The files of a model, in a folder or at one revision on the Hugging Face hub."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

import msgspec

from ..errors import Error, one_line
from ..text_files import parse_json, read_text

_HUB_ID = re.compile(r"[A-Za-z0-9][\w.-]*/\w[\w.-]*")
_USUAL_ONNX = ("model.onnx", "onnx/model.onnx")
_Shape = TypeVar("_Shape")


@dataclass(frozen=True)
class Repository:
    """A folder. The names of its files are relative, and have forward slashes."""

    folder: Path

    def __str__(self) -> str:
        return f"folder {self.folder}"

    def has(self, name: str) -> bool:
        return _stays_inside(name) and os.path.isfile(self.folder / name)

    def names_in(self, subfolder: str = "") -> list[str]:
        try:
            paths = (self.folder / subfolder).glob("*") if _stays_inside(subfolder) else iter(())
            return sorted(path.relative_to(self.folder).as_posix() for path in paths if not path.is_dir())
        except OSError as error:
            raise Error(f"cannot read {self.folder / subfolder}: {error.strerror}") from None

    def path(self, name: str) -> Path:
        return self.folder / name

    def read(self, name: str, shape: type[_Shape]) -> _Shape:
        """A JSON file, as a `shape`. One that is absent gives that type's defaults."""
        where = f"{name} in {self}"
        value: Any = parse_json(read_text(self.path(name)), where) if self.has(name) else {}
        try:
            return msgspec.convert(value, shape)
        except msgspec.ValidationError as error:
            raise Error(f"{where} is {'not valid' if self.has(name) else 'missing'}: {one_line(error, 200)}") from None

    def onnx_file(self) -> Path | None:
        """Its ONNX file, with any external data beside it."""
        names = [*self.names_in(), *self.names_in("onnx")]
        found = [name for name in names if name.lower().endswith(".onnx")]
        usual = [name for name in _USUAL_ONNX if name in found]
        if not usual and len(found) > 1:
            raise Error(f"{self} has several ONNX files ({', '.join(found[:6])}); give the path of one")
        if not found:
            return None
        chosen = (usual or found)[0]
        for name in names:
            if name.startswith((f"{chosen}_data", f"{chosen}.data")):
                self.path(name)
        return self.path(chosen)


@dataclass(frozen=True)
class HubRepository(Repository):
    """`folder` is the snapshot in Hugging Face's cache, and is named after the revision. Files arrive on first use."""

    id: str
    files: tuple[str, ...]

    def __str__(self) -> str:
        return f"Hugging Face repository {self.id}"

    def has(self, name: str) -> bool:
        return name in self.files

    def names_in(self, subfolder: str = "") -> list[str]:
        return sorted(name for name in self.files if PurePosixPath(name).parent == PurePosixPath(subfolder))

    def path(self, name: str) -> Path:
        return _download(self.id, name, revision=self.folder.name)


def open_repository(name: str | os.PathLike[str]) -> Repository:
    """The folder or the hub's repository that `name` refers to."""
    path = Path(name)
    if os.path.isdir(path):
        return Repository(path)
    is_id = isinstance(name, str) and _HUB_ID.fullmatch(name) and path.suffix.lower() != ".onnx"
    if is_id and not os.path.isdir(path.parent):
        return _open_on_hub(str(name))
    raise Error(f"{path}: no such file or folder; give an ONNX file, a model's folder, or a Hugging Face id")


def repository_around(file: Path) -> Repository:
    """The folder in which an ONNX file's tokenizer and modules would be."""
    beside = Repository(file.parent)
    is_subfolder = file.absolute().parent.name == "onnx" and not beside.has("modules.json")
    above = Repository(file.absolute().parent.parent)
    return above if is_subfolder and (above.has("modules.json") or not beside.has("tokenizer.json")) else beside


def _stays_inside(name: str) -> bool:
    return not Path(name).anchor and ".." not in Path(name).parts


def _open_on_hub(repository: str) -> HubRepository:
    from huggingface_hub import list_repo_files

    try:
        files = list_repo_files(repository)
    except Exception as error:  # offline, perhaps
        if (folder := next(_cached_snapshots(repository), None)) is None:
            raise _not_downloaded(repository, error) from None
        cached = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
        return HubRepository(folder, repository, tuple(cached))
    first = "config.json" if "config.json" in files else next((f for f in files if f.lower().endswith(".onnx")), None)
    if first is None:
        raise Error(f"Hugging Face repository {repository} has no ONNX file, and no config.json of a checkpoint")
    found = HubRepository(_snapshot_of(_download(repository, first), first), repository, tuple(files))
    # All settings are fetched now, so that an offline run later cannot take one of them for absent.
    for name in files:
        if name.endswith(("config.json", "modules.json", "config_sentence_transformers.json")):
            found.path(name)
    return found


def _cached_snapshots(repository: str) -> Iterator[Path]:
    from huggingface_hub import try_to_load_from_cache

    for name in ("config.json", *_USUAL_ONNX):
        if isinstance(path := try_to_load_from_cache(repository, name), str):
            yield _snapshot_of(Path(path), name)


def _snapshot_of(path: Path, name: str) -> Path:
    return path.parents[name.count("/")]


def _download(repository: str, name: str, revision: str | None = None) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, name, revision=revision))
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        raise _not_downloaded(repository, error) from None


def _not_downloaded(repository: str, error: Exception) -> Error:
    return Error(f"{repository} is not a file, and could not be downloaded from Hugging Face: {one_line(error, 200)}")
