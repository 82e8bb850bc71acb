"""What a fused ONNX file says about itself, under the key `trtfuse` of its metadata."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import metadata as packages
from typing import Any

import onnx

from ..errors import Error
from .interface import Interface

KEY = "trtfuse"
FORMAT = 1


@dataclass(frozen=True)
class Metadata:
    precision: str
    varlen: str
    target: str
    interface: Interface

    def to_dict(self) -> dict[str, Any]:
        settings = {"precision": self.precision, "varlen": self.varlen, "target": self.target}
        return {"format": FORMAT, **settings, **self.interface.to_dict()}

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any], where: object) -> "Metadata":
        """Raises KeyError, TypeError or ValueError if they are damaged."""
        if fields["format"] > FORMAT:
            raise Error(
                f"{where} is in trtfuse's format {fields['format']}, and this version reads {FORMAT}; upgrade it"
            )
        return cls(fields["precision"], fields["varlen"], fields["target"], Interface.from_dict(fields))

    def write(self, model: onnx.ModelProto) -> None:
        model.metadata_props.add(key=KEY, value=json.dumps(self.to_dict()))


def read_metadata(model: onnx.ModelProto) -> Metadata | None:
    """None for a model that trtfuse did not write."""
    text = next((entry.value for entry in model.metadata_props if entry.key == KEY), None)
    try:
        return None if text is None else Metadata.from_dict(json.loads(text), "the model")
    except (ValueError, KeyError, TypeError):
        raise Error(f"the model's {KEY!r} metadata is damaged; optimize its source again") from None


def version() -> str:
    try:
        return packages.version("trtfuse")
    except packages.PackageNotFoundError:
        return "unknown"
