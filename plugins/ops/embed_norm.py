"""EmbedNorm: `norm(table0[ids0] + table1[ids1] + ...)`, with all ids of one shape.

As in ONNX's Gather, a negative id counts from the end. An id outside its table is invalid: the kernel reads
nothing for it and takes a row of zeros.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from .base import Attributes, Kind, Launch, Operand, Role, product
from .norm_base import NormOp

MAX_TABLES = 16  # each count is a plugin of its own, since a plugin's inputs are fixed


@dataclass(frozen=True)
class EmbedNorm(NormOp):
    tables: int = 2

    family: ClassVar[str] = "EmbedNorm"
    kind: ClassVar[Kind] = Kind.EMBEDDING

    @property
    def op_type(self) -> str:
        return f"{self.family}{self.tables}{self.suffix}"

    @property
    def roles(self) -> dict[str, Role]:
        ids = {f"ids{i}": Role.IDS for i in range(self.tables)}
        tables = {f"table{i}": Role.TABLE for i in range(self.tables)}
        return ids | tables | dict.fromkeys(self.weights, Role.WEIGHT)

    def body(self) -> str:
        lookups = "\n".join(
            f"row{i} = Gather(table{i}, ids{i})  wide{i} = Cast<to = 1>(row{i})" for i in range(self.tables)
        )
        return f"""
            {lookups}
            wide = Sum({", ".join(f"wide{i}" for i in range(self.tables))})
            {self.norm_body(total_like="table0")}
        """

    def results(self, inputs: Sequence[Operand], attrs: Attributes) -> list[Operand]:
        table, gamma = inputs[self.tables], inputs[2 * self.tables]
        shape = (*inputs[0].shape, table.shape[1])
        return [Operand(shape, gamma.dtype), Operand(shape, table.dtype)][: len(self.outputs)]

    def launch(self, inputs: Sequence[Operand], attrs: Attributes, arch: int) -> Launch:
        tables = inputs[self.tables : 2 * self.tables]
        heights = tuple(table.shape[0] for table in tables)
        return self.row_launch("norms.embed_norm", product(inputs[0].shape), tables[0].shape[1], attrs, HEIGHTS=heights)


VARIANTS = [
    EmbedNorm(rms, keeps_sum, tables)
    for tables in range(1, MAX_TABLES + 1)
    for rms in (False, True)
    for keeps_sum in (False, True)
]
