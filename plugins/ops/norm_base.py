"""What SkipNorm and EmbedNorm share: a sum in fp32, then LayerNorm or RMSNorm over the last axis."""

from dataclasses import dataclass
from typing import Any, ClassVar

from .base import Attributes, Launch, PluginOp, SymbolicInt, power_of_two, tiles

MAX_HIDDEN = 8192  # a row is held in registers


@dataclass(frozen=True)
class NormOp(PluginOp):
    rms: bool = False
    keeps_sum: bool = False

    attributes: ClassVar[dict[str, type]] = {"epsilon": float}

    @property
    def suffix(self) -> str:
        return "Rms" * self.rms + "Sum" * self.keeps_sum

    @property
    def weights(self) -> tuple[str, ...]:
        return ("gamma",) if self.rms else ("gamma", "beta")

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("out", "total") if self.keeps_sum else ("out",)

    def norm_body(self, total_like: str) -> str:
        """From the fp32 sum `wide` to the outputs."""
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
