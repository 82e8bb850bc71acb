"""Tell a `config.pbtxt` that `deploy` wrote from one that its user has edited since, by a hash in its first line."""

import hashlib
import re
from pathlib import Path

from ..errors import Error
from ..text_files import read_text

_MARK = "# Written by trtfuse deploy"
_HASH = re.compile(r"Hash: ([0-9a-f]{16})")


def would_lose_edits(path: Path) -> Error:
    advice = "move it away with its folder, deploy again, and repeat the edits"
    return Error(f"{path} was edited, and this model needs another config; {advice}")


def marked(config: str) -> str:
    return f"{_MARK}, which keeps your edits or else refuses to run again. Hash: {_hash(config)}\n{config}"


def is_ours(path: Path) -> bool:
    return path.is_file() and read_text(path).startswith(_MARK)


def is_edited(path: Path) -> bool:
    recorded, config = _parts(read_text(path)) if is_ours(path) else (None, "")
    return recorded is not None and recorded != _hash(config)


def keeps_edits(path: Path, new: str) -> bool:
    """Whether the file was edited, and stays. That is right only if it started out as `new`."""
    if not is_edited(path):
        return False
    if _parts(read_text(path))[0] != _parts(new)[0]:
        raise would_lose_edits(path)
    return True


def may_be_edited(path: Path, new: str) -> bool:
    """Whether the file has no hash, as in a repository of version 0.1.0, and differs from `new`."""
    if not is_ours(path):
        return False
    recorded, config = _parts(read_text(path))
    return recorded is None and config != _parts(new)[1]


def _parts(text: str) -> tuple[str | None, str]:
    """The hash, and what follows its line. An editor or Git may have changed the line ends."""
    first, _, config = text.replace("\r\n", "\n").partition("\n")
    found = _HASH.search(first)
    return found[1] if found else None, config


def _hash(config: str) -> str:
    return hashlib.sha256(config.encode()).hexdigest()[:16]
