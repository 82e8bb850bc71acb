"""SkipNorm: `norm(x + residual)`, in gamma's type. A kept sum has the residual's, which may be wider."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from .base import Attributes, Launch, Operand, product
from .norm_base import NormOp


@dataclass(frozen=True)
class SkipNorm(NormOp):
    family: ClassVar[str] = "SkipNorm"

    @property
    def op_type(self) -> str:
        return self.family + self.suffix

    @property
    def inputs(self) -> tuple[str, ...]:
        return ("x", "residual", *self.weights)

    def body(self) -> str:
        return f"""
            x32 = Cast<to = 1>(x)
            residual32 = Cast<to = 1>(residual)
            wide = Add(x32, residual32)
            {self.norm_body(total_like="residual")}
        """

    def results(self, inputs: Sequence[Operand], attrs: Attributes) -> list[Operand]:
        x, residual, gamma, *_ = inputs
        return [Operand(x.shape, gamma.dtype), residual][: len(self.outputs)]

    def launch(self, inputs: Sequence[Operand], attrs: Attributes, arch: int) -> Launch:
        x, _, gamma, *_ = inputs
        return self.row_launch("skip_norm", product(x.shape[:-1]), gamma.shape[0], attrs)


VARIANTS = [SkipNorm(rms, keeps_sum) for rms in (False, True) for keeps_sum in (False, True)]
