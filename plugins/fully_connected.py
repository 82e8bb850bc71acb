"""FullyConnected: `activation(x @ weight + bias)` for x of any rank. TensorRT runs the body as its own GEMM."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from trtfuse.plugins.op import Attributes, FusedOp, Operand

# From `z` to `out`. The pass recognizes an activation by evaluating these same lines.
ACTIVATIONS = {
    "": "out = Identity(z)",
    "Gelu": "out = Gelu(z)",
    "GeluTanh": 'out = Gelu<approximate = "tanh">(z)',
    "Relu": "out = Relu(z)",
    "Silu": "gate = Sigmoid(z)  out = Mul(z, gate)",
    "Tanh": "out = Tanh(z)",
}


@dataclass(frozen=True)
class FullyConnected(FusedOp):
    activation: str = ""

    family: ClassVar[str] = "FullyConnected"

    @property
    def op_type(self) -> str:
        return self.family + self.activation

    @property
    def inputs(self) -> tuple[str, ...]:
        return ("x", "weight", "bias")

    def body(self) -> str:
        return f"product = MatMul(x, weight)  z = Add(product, bias)  {ACTIVATIONS[self.activation]}"

    def results(self, inputs: Sequence[Operand], attrs: Attributes) -> list[Operand]:
        x, weight, _ = inputs
        return [Operand((*x.shape[:-1], weight.shape[1]), x.dtype)]


VARIANTS = [FullyConnected(activation) for activation in ACTIVATIONS]
