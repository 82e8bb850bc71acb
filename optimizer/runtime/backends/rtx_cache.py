"""Keep the kernels that TensorRT-RTX compiles for an engine on disk, so that its next load need not compile them."""

import contextlib
import hashlib
import os
import warnings
from typing import Any

from ...errors import Error
from ...files import cache_folder, write_bytes

MAX_FILES = 64


class RuntimeCache:
    """One file for each engine and model of GPU. It is not beside the engine, where a server may not write."""

    def __init__(self, config: Any, engine_sha256: str, gpu_name: str) -> None:
        folder = cache_folder()
        self._path = folder / f"{hashlib.sha256(f'{engine_sha256} {gpu_name}'.encode()).hexdigest()[:32]}.rtx-cache"
        self._stored = b""
        self.handle = config.create_runtime_cache()
        with contextlib.suppress(OSError):
            self._stored = self._path.read_bytes()
            self._path.touch()  # so that it counts as recently used
        if self._stored:
            self.handle.deserialize(self._stored)  # it refuses a damaged or outdated one, and stays empty

    def save(self) -> None:
        serialized = self.handle.serialize()
        if serialized is None or (content := bytes(memoryview(serialized))) == self._stored:
            return
        try:
            write_bytes(self._path, content)
        except (Error, OSError) as error:
            advice = "so each load compiles the engine again; set TRTFUSE_CACHE to a writable folder"
            warnings.warn(f"{error}, {advice}", stacklevel=2)
        self._stored = content
        with contextlib.suppress(OSError):  # another process may be doing the same
            files = sorted(self._path.parent.glob("*.rtx-cache"), key=os.path.getmtime, reverse=True)
            for file in files[MAX_FILES:]:
                file.unlink()
