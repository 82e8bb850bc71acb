"""What all stored metadata shares: its format number, and the checks that msgspec does not make."""

import dataclasses
from collections.abc import Collection
from typing import Any

import msgspec

from ..errors import Error
from .interface import Positive

FORMAT = 2
DAMAGED = (ValueError, msgspec.ValidationError, RecursionError)  # what reading damaged metadata raises

Stored = dict[str, Any]  # a JSON object


class _Numbered(msgspec.Struct):
    format: Positive


def require_known_format(stored: object, where: object) -> None:
    number = msgspec.convert(stored, _Numbered).format
    if number > FORMAT:
        raise Error(f"{where} is in trtfuse's format {number}, and this version reads {FORMAT}; upgrade it")


def require_keys(stored: Any, read: object, path: str = "") -> None:
    """Refuse a key that `stored` lacks, at any depth. In `read`, which was made from it, a default has hidden that."""
    if isinstance(read, list):
        for index, item in enumerate(read):
            require_keys(stored[index], item, f"{path}[{index}]")
    elif isinstance(stored, dict):
        for key, part in _parts(read).items():
            inner = f"{path}.{key}" if path else key
            require(key in stored, f"`{inner}` is missing")
            require_keys(stored[key], part, inner)


def _parts(read: Any) -> dict[str, object]:
    if dataclasses.is_dataclass(read):
        return {field.name: getattr(read, field.name) for field in dataclasses.fields(read)}
    if isinstance(read, msgspec.Struct):
        return msgspec.structs.asdict(read)
    return read


def require_one_of(key: str, value: object, choices: Collection[object]) -> None:
    require(value in choices, f"`{key}` cannot be {value!r}")


def require(condition: bool, fault: str) -> None:
    if not condition:
        raise ValueError(fault)
