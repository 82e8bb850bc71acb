"""SkipNorm: `norm(x + residual)`.

The output has gamma's type. A variant that also outputs the sum gives it the residual's type, which may be wider.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from .base import Attributes, Kind, Launch, Operand, Role, TensorTest, product
from .norm_base import NormOp


@dataclass(frozen=True)
class SkipNorm(NormOp):
    family: ClassVar[str] = "SkipNorm"
    kind: ClassVar[Kind] = Kind.NORM

    @property
    def op_type(self) -> str:
        return self.family + self.suffix

    @property
    def roles(self) -> dict[str, Role]:
        return {"x": Role.ROWS, "residual": Role.ROWS} | dict.fromkeys(self.weights, Role.WEIGHT)

    def half_terms_of_fp32_sum(self, is_half: TensorTest) -> list[str]:
        return ["x"] if is_half("x") else []  # the kernel widens it, which saves a Cast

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
        return self.row_launch("norms.skip_norm", product(x.shape[:-1]), gamma.shape[0], attrs)


VARIANTS = [SkipNorm(rms, keeps_sum) for rms in (False, True) for keeps_sum in (False, True)]
