"""Write files whole or not at all."""

import contextlib
import json
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import platformdirs

from .errors import Error

PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a temporary file beside `path`. It replaces `path` if the block raises nothing."""
    target = Path(os.path.realpath(path))
    temporary = target.parent / f".trtfuse-{secrets.token_hex(6)}.tmp"
    try:
        require_writable(path)
        target.parent.mkdir(parents=True, exist_ok=True)
        yield temporary
        os.replace(temporary, target)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def write_bytes(path: PathLike, data: bytes) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(data)


def json_bytes(value: Any) -> bytes:
    return (json.dumps(value, indent=2, allow_nan=False) + "\n").encode()


def cache_folder() -> Path:
    return Path(os.environ.get("TRTFUSE_CACHE") or platformdirs.user_cache_path("trtfuse"))


def require_writable(path: PathLike, *inputs: object) -> None:
    """Refuse an output that cannot be written or is one of `inputs`, before any work is done for it."""
    target = Path(os.path.realpath(path))
    if target.is_dir():
        raise Error(f"cannot write {path}: it is a folder; give a file name")
    if target.exists() and not target.is_file():
        raise Error(f"cannot write {path}: it is not a regular file")
    if any(isinstance(other, str | os.PathLike) and os.path.realpath(other) == str(target) for other in inputs):
        raise Error(f"cannot write {path}: this run also reads or writes it as another file; choose another name")
    folder = next(parent for parent in target.parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise Error(f"cannot write {path}: {folder} is not a writable folder")
