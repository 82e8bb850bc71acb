"""The files of a model in a folder."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from ..errors import Error, one_line
from ..text_files import parse_json, read_text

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

    def onnx_file(self) -> str | None:
        names = [*self.names_in(), *self.names_in("onnx")]
        found = [name for name in names if name.lower().endswith(".onnx")]
        usual = [name for name in _USUAL_ONNX if name in found]
        if not usual and len(found) > 1:
            raise Error(f"{self} has several ONNX files ({', '.join(found[:6])}); give the path of one")
        if not found:
            return None
        return (usual or found)[0]

    def onnx_path(self, name: str) -> Path:
        """The path of an ONNX file, with any external data beside it."""
        return self.path(name)


def repository_around(file: Path) -> Repository:
    """The folder in which an ONNX file's tokenizer and modules would be."""
    beside = Repository(file.parent)
    is_subfolder = file.absolute().parent.name == "onnx" and not beside.has("modules.json")
    above = Repository(file.absolute().parent.parent)
    return above if is_subfolder and (above.has("modules.json") or not beside.has("tokenizer.json")) else beside


def _stays_inside(name: str) -> bool:
    return not Path(name).anchor and ".." not in Path(name).parts
