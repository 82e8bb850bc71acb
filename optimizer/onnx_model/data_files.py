"""The files that hold a model's weights. Large ones are memory-mapped instead of read."""

import mmap
import os
import stat
from pathlib import Path
from typing import Any

import onnx

from ..errors import Error
from .wire import IN_THE_MODEL

_WORTH_MAPPING = 1 << 25  # a mapping holds its file open, and a model may have a file for each tensor


class DataFiles:
    def __init__(self, model: Path) -> None:
        self.model = model
        self._contents: dict[Path, Any] = {}
        self._mapped: dict[Path, os.stat_result] = {}

    @property
    def paths(self) -> list[Path]:
        return list(self._contents)

    def content(self, path: Path) -> Any:
        """The file's content, as bytes or a read-only mapping."""
        if path not in self._contents:
            status = path.stat()
            if not stat.S_ISREG(status.st_mode):
                raise OSError(0, "it is not a regular file")
            with open(path, "rb") as file:
                if status.st_size < _WORTH_MAPPING:
                    self._contents[path] = file.read()
                else:
                    self._contents[path] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                    self._mapped[path.absolute()] = status
        return self._contents[path]

    def data_of(self, tensor: onnx.TensorProto) -> memoryview:
        """A tensor's external data. ONNX's own loader refuses symlinks, which the Hugging Face cache uses."""
        entries = {entry.key: entry.value for entry in tensor.external_data}
        try:
            location = Path(entries.get("location", ""))
            if location.anchor or ".." in location.parts:
                raise Error(
                    f"{self.model} names external data outside its folder ({location}); save it beside the model"
                )
            path = self.model if entries.get("location") == IN_THE_MODEL else self.model.parent / location
            content = self.content(path)
            offset = int(entries.get("offset", 0))
            length = int(entries.get("length", len(content) - offset))
        except (OSError, ValueError, TypeError) as error:
            cause, name = error.strerror if isinstance(error, OSError) else error, entries.get("location")
            raise Error(
                f"cannot read {name!r}, the external data of {self.model}: {cause}; put it beside the model"
            ) from None
        if min(offset, length) < 0 or offset + length > len(content):
            raise Error(f"external data {path} is too short for tensor {tensor.name!r}; copy it again")
        return memoryview(content)[offset : offset + length]

    def require_unchanged(self) -> None:
        """Raise if a mapped file was overwritten in place. Deleting or replacing it does no harm."""
        for path, then in self._mapped.items():
            now = path.stat() if path.exists() else then
            if now.st_ino == then.st_ino and (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns):
                raise Error(f"{path} was overwritten while its weights were in use; optimize it again")
