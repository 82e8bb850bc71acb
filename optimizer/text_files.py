"""Read text that people type or save, in whichever encoding their editor or shell chose."""

import json
from pathlib import Path
from typing import Any

from .errors import Error
from .files import PathLike


def read_text(path: PathLike) -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    try:
        data = Path(path).read_bytes()
        return data.decode(json.detect_encoding(data)).removesuffix("\x1a")  # DOS's end of file
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise Error(f"{path} is not UTF-8 or UTF-16 text; save it as UTF-8") from None


def parse_json(text: str, where: str) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(pairs)) < len(pairs):
            keys = [key for key, _ in pairs]
            raise Error(f"{where} has {next(key for key in keys if keys.count(key) > 1)!r} twice; keep one")
        return found

    try:
        return json.loads(text, object_pairs_hook=unique)
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " if "\n" in text else ""
        raise Error(f"{where} is not valid JSON: {error.msg} at {line}column {error.colno}") from None
    except (RecursionError, ValueError):
        raise Error(f"{where} is not valid JSON: it nests too deeply or holds a number that is too long") from None
