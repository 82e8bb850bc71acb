"""What SkipNorm and EmbedNorm share: a sum in fp32, then LayerNorm or RMSNorm over the last axis."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from .base import Attributes, Launch, PluginOp, SymbolicInt, TensorTest, power_of_two, tiles

MAX_HIDDEN = 8192  # a row is held in registers


@dataclass(frozen=True)
class NormOp(PluginOp):
    rms: bool = False
    keeps_sum: bool = False

    token_wise: ClassVar[bool] = True
    attributes: ClassVar[dict[str, type]] = {"epsilon": float}

    @property
    def suffix(self) -> str:
        return ("Rms" if self.rms else "") + ("Sum" if self.keeps_sum else "")

    @property
    def weights(self) -> tuple[str, ...]:
        return ("gamma",) if self.rms else ("gamma", "beta")

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("out", "total") if self.keeps_sum else ("out",)

    def half_inputs(self, floats: Sequence[str], fits: TensorTest, is_half: TensorTest) -> list[str]:
        """The weights set the output's type and the terms set the sum's, so an fp32 residual can feed half layers."""
        weights = [name for name in floats if name in self.weights]
        terms = [name for name in floats if name not in self.weights]
        normed, *sums = self.outputs
        if not all(map(fits, (normed, *weights))):
            weights = []
        if not all(map(fits, (*sums, *terms))):
            terms = self.half_terms_of_fp32_sum(is_half)
        return terms + weights

    def half_terms_of_fp32_sum(self, is_half: TensorTest) -> list[str]:
        """The terms to read in half precision even though the sum has to stay in fp32."""
        return []

    def norm_body(self, total_like: str) -> str:
        """The end of the ONNX body, from the fp32 sum `wide` to the outputs."""
        lines = [f"{name}32 = Cast<to = 1>({name})" for name in self.weights]
        op = "RMSNormalization" if self.rms else "LayerNormalization"
        weights = ", ".join(f"{name}32" for name in self.weights)
        lines.append(f"normed = {op}<axis = -1, epsilon: float = @epsilon>(wide, {weights})")
        lines.append("out = CastLike(normed, gamma)")
        if self.keeps_sum:
            lines.append(f"total = CastLike(wide, {total_like})")
        return "\n".join(lines)

    def row_launch(self, kernel: str, rows: SymbolicInt, hidden: int, attrs: Attributes, **constants: Any) -> Launch:
        # About 16 elements a thread: two 16-byte loads of each half input are in flight at once.
        block = power_of_two(hidden)
        block_rows = max(1, 2048 // block)
        constants |= {"HIDDEN": hidden, "EPSILON": attrs["epsilon"], "ROWS": block_rows, "BLOCK": block}
        warps = block * block_rows // 512
        return Launch(kernel, (tiles(rows, block_rows), 1, 1), {"rows": rows}, constants, warps)
