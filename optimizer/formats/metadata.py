"""The metadata of a fused ONNX file, stored under the key `trtfuse`."""

import json
from dataclasses import asdict, dataclass
from importlib import metadata as packages
from typing import Annotated, Any

import msgspec
import onnx

from ..errors import Error, one_line
from ..options import Origin, Pooling, Precision, Quantize, Target, Varlen
from ..text.spec import TextSpec
from .interface import Interface, Positive
from .stored_interface import read_interface

KEY = "trtfuse"
FORMAT = 1
DAMAGED = (ValueError, msgspec.ValidationError, RecursionError)  # what reading damaged metadata raises


class _Format(msgspec.Struct):
    format: Positive


class _Settings(msgspec.Struct):
    precision: Precision
    varlen: Varlen
    target: Target
    pooling: Pooling | None = None
    text: TextSpec | None = None
    quantize: Quantize | None = None
    losses: dict[str, Annotated[float, msgspec.Meta(ge=0)]] | None = None
    normalize: bool = False
    origin: Origin | None = None


@dataclass(frozen=True)
class Metadata:
    precision: str
    varlen: str
    target: str
    interface: Interface
    pooling: str | None = None  # as it was asked for
    text: TextSpec | None = None
    quantize: str | None = None  # the format that its projections round their inputs to
    losses: dict[str, float] | None = None  # of `--quantize`, by kind of input. Later checks are held to them.
    normalize: bool = False  # whether it was asked for
    origin: Origin | None = None

    def to_dict(self) -> dict[str, Any]:
        settings = {"precision": self.precision, "varlen": self.varlen, "target": self.target}
        optional: dict[str, Any] = {"pooling": self.pooling, "text": self.text and asdict(self.text)}
        optional |= {"quantize": self.quantize, "losses": self.losses, "normalize": self.normalize}
        optional["origin"] = self.origin and asdict(self.origin)
        return {"format": FORMAT, **settings, **asdict(self.interface), **{k: v for k, v in optional.items() if v}}

    @classmethod
    def from_dict(cls, stored: Any, where: object) -> "Metadata":
        """Raises ValueError, which names the fault, if `stored` is damaged."""
        if (number := msgspec.convert(stored, _Format).format) > FORMAT:
            raise Error(f"{where} is in trtfuse's format {number}, and this version reads {FORMAT}; upgrade it")
        settings, interface = msgspec.convert(stored, _Settings), read_interface(stored)
        if (settings.varlen == "packed") != (interface.packing is not None):
            raise ValueError(f"`packing` does not go with varlen {settings.varlen}")
        names = {spec.name for spec in interface.padded_inputs or interface.inputs}
        if settings.text and set(settings.text.inputs) != names:
            raise ValueError("`text` does not match the inputs")
        return cls(interface=interface, **msgspec.structs.asdict(settings))

    def write(self, model: onnx.ModelProto) -> None:
        entry = next((entry for entry in model.metadata_props if entry.key == KEY), None)
        (entry or model.metadata_props.add(key=KEY)).value = json.dumps(self.to_dict())


def read_metadata(model: onnx.ModelProto) -> Metadata | None:
    """The model's metadata, or None if trtfuse did not write the model."""
    text = next((entry.value for entry in model.metadata_props if entry.key == KEY), None)
    try:
        return None if text is None else Metadata.from_dict(json.loads(text), "the model")
    except DAMAGED as error:
        fault = one_line(error, 200)
        raise Error(f"the model's {KEY!r} metadata is damaged ({fault}); optimize its source again") from None


def version() -> str:
    try:
        return packages.version("trtfuse")
    except packages.PackageNotFoundError:
        return "unknown"
