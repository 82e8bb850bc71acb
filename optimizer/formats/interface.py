"""What a result takes and gives. A fused file and an engine's metadata record it, as in `docs/formats.md`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np
import onnx
from onnx import helper

from trtfuse.passes.ir.packing import Packing
from trtfuse.passes.ir.signature import Padding

# A number, a product of axes such as "seq" or "2*batch*seq", "batch+1" for cu_seqlens, or None if it is not known.
DimExpr = int | str | None
TOKENS = "tokens"


@dataclass(frozen=True)
class TensorSpec:
    name: str
    dtype: str
    shape: list[DimExpr] | None
    limit: int | None = None  # for ids: the rows of their table

    def shape_at(self, sizes: Mapping[str, int]) -> tuple[int, ...] | None:
        if self.shape is None or None in self.shape:
            return None
        return tuple(size_at(size, sizes) for size in self.shape if size is not None)


def size_at(size: int | str, sizes: Mapping[str, int]) -> int:
    terms = (term.split("*") for term in str(size).split("+"))
    return sum(math.prod(int(factor) if factor.isdigit() else sizes[factor] for factor in term) for term in terms)


@dataclass(frozen=True)
class Interface:
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    longest: int | None = None  # the longest sequence that the fusions were probed at
    packing: Packing | None = None
    # For each packed output, the permutation from the source's layout to [batch, seq, ...].
    token_outputs: dict[str, list[int]] = field(default_factory=dict)
    free_axes: list[str] = field(default_factory=list)  # of "batch" and "seq", those that padding can be added to
    paddings: list[Padding] = field(default_factory=list)
    padded_inputs: list[TensorSpec] = field(default_factory=list)  # the source's, if `inputs` are packed
    pads_again: bool = True  # whether a packed model lays activations out as [batch, seq, ...] anywhere

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> "Interface":
        """Raises KeyError, TypeError or ValueError if they are damaged."""
        inputs, outputs, padded = (
            [TensorSpec(**t) for t in fields[kind]] for kind in ("inputs", "outputs", "padded_inputs")
        )
        for tensor in (*inputs, *outputs, *padded):
            np.dtype(tensor.dtype)
        packing = fields["packing"] and Packing(
            **fields["packing"] | {"padding": Padding(**fields["packing"]["padding"])}
        )
        paddings = [Padding(**padding) for padding in fields["paddings"]]
        return cls(
            inputs=inputs,
            outputs=outputs,
            longest=fields["longest"],
            packing=packing,
            token_outputs=fields["token_outputs"],
            free_axes=fields["free_axes"],
            paddings=paddings,
            padded_inputs=padded,
            pads_again=fields.get("pads_again", True),  # the first files of format 1 lack it
        )


def declared(infos: Sequence[onnx.ValueInfoProto]) -> list[TensorSpec]:
    """What a file says of its tensors. Names of axes are left out, since exporters give them at will."""
    tensors = []
    for info in infos:
        found = info.type.tensor_type
        dtype = helper.tensor_dtype_to_np_dtype(found.elem_type).name if found.elem_type else "object"
        shape: list[DimExpr] = [dim.dim_value if dim.dim_value > 0 else None for dim in found.shape.dim]
        tensors.append(TensorSpec(info.name, dtype, shape if found.HasField("shape") else None))
    return tensors
