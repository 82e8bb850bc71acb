"""Export a model of `transformers` with `torch.onnx.export`."""

from collections.abc import Sequence
from typing import Any

import torch


class _Positional(torch.nn.Module):
    def __init__(self, model: Any, names: Sequence[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.names, inputs)))[0]


def export(model: Any, inputs: Sequence[str]) -> Any:
    """A torch.onnx.ONNXProgram of the model's first output, with the batch size and the length dynamic."""
    example = tuple(torch.full((2, 9), 5 if name == "input_ids" else 1) for name in inputs)
    output = "logits" if hasattr(model, "classifier") else "last_hidden_state"
    return torch.onnx.export(
        _Positional(model, inputs).eval(),
        example,
        input_names=list(inputs),
        output_names=[output],
        dynamic_shapes=(tuple({0: "batch", 1: "seq"} for _ in inputs),),
        verbose=False,
    )
