"""Projections and whole models in 8 bits, beside our own fp16. Both run without TensorRT, as CUDA graphs.

These rows have no target. Rounding is a kernel of its own here, and so is INT8's scaling, which takes back most of what
the products save. So the rows show that 8 bits are right on a GPU, and what they cost without TensorRT.
"""

import functools
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from benchmarks.encoder import encoder
from benchmarks.gpu.models import MODELS, TOY, our_kernels
from benchmarks.gpu.race import Call, race, speedup
from benchmarks.gpu.tables import OURS
from trtfuse.passes.lower.quantize import Recipe
from trtfuse.plugins.ops.fully_connected import FullyConnected
from trtfuse.plugins.ops.quantized import QuantizedFullyConnected
from trtfuse.runtime.backends.kernels_torch import TorchKernels
from trtfuse.runtime.backends.torch_ops import from_numpy, fully_connected
from trtfuse.runtime.backends.torch_quantized import quantized_projection
from trtfuse.verification.loss import LIMIT

HALF = "fp16"
BATCH, SEQ = 32, 384
PROJECTIONS = ((768, 2304, ""), (768, 768, ""), (768, 3072, "Gelu"), (3072, 768, ""))  # of BERT-base


def eight_bit_rows(device: str, toy: bool) -> Iterator[dict[str, Any]]:
    torch._dynamo.config.recompile_limit = 64
    batch, seq = (2, 8) if toy else (BATCH, SEQ)
    for format in ("int8", "fp8"):
        for height, width, activation in ((32, 48, "Gelu"),) if toy else PROJECTIONS:
            calls = _projections(format, batch * seq, height, width, activation, device)
            case = f"{format} projection, {batch * seq}x{height}x{width} {activation}".strip()
            yield {"case": case, **_row(calls, device, repeats=10), "target": None}
    for name, config in {"toy": TOY}.items() if toy else MODELS.items():
        source, ids = encoder(config), np.random.default_rng(0).integers(1, config.vocab, (batch, seq))
        feed = {"input_ids": ids, "attention_mask": 1 + 0 * ids, "token_type_ids": 0 * ids}
        half = _model(our_kernels(source, "off", device), feed)
        for format in ("int8", "fp8"):
            calls = {OURS: _model(_quantized_kernels(source, format, feed, device), feed), HALF: half}
            yield {"case": f"{format} {name}, {batch}x{seq}", **_row(calls, device, repeats=2), "target": None}


def _row(calls: dict[str, Call], device: str, repeats: int) -> dict[str, Any]:
    row, loss = race({name: functools.partial(calls.get, name) for name in calls}, device, repeats), None
    if not row["failed"]:
        ours, half = (calls[name]().float() for name in (OURS, HALF))
        if not (loss := float((ours - half).norm() / half.norm())) <= 2 * LIMIT:
            row["failed"][OURS], loss = f"its loss is {loss:.2g}", None
    return row | {"loss": loss, "ratio": None if row["failed"] else speedup(row)}


def _projections(format: str, rows: int, height: int, width: int, activation: str, device: str) -> dict[str, Call]:
    def on_device(array: np.ndarray) -> torch.Tensor:
        tensor = from_numpy(array.astype(np.float16) if array.dtype.itemsize > 1 else array).to(device)
        return tensor.T.contiguous().T if array.shape == (height, width) else tensor

    rng = np.random.default_rng(0)
    x, weight, bias = (rng.standard_normal(shape, np.float32) for shape in ((rows, height), (height, width), width))
    weight, is_static = weight / np.float32(height**0.5), format == "fp8"
    op = QuantizedFullyConnected(activation, False, format, "Static" if is_static else "PerToken")
    plain = {"x": on_device(x), "weight": on_device(weight), "bias": on_device(bias)}
    stored = Recipe(format, HALF, float(abs(x).max()) if is_static else None).operands(weight)
    quantized = plain | {name: on_device(value) for name, value in stored.items()}
    return {
        OURS: functools.partial(quantized_projection, op, **quantized),
        HALF: functools.partial(fully_connected, FullyConnected(activation), **plain),
    }


def _quantized_kernels(source: Any, format: str, feed: dict[str, np.ndarray], device: str) -> TorchKernels:
    """The tolerance leaves no projection out, and the samples give FP8 its static scales."""
    with tempfile.TemporaryDirectory() as folder:
        np.savez(samples := f"{folder}/samples.npz", **{name: value[:2] for name, value in feed.items()})
        return our_kernels(source, "off", device, quantize=format, samples=samples, tolerance=0.9)


def _model(kernels: TorchKernels, feed: dict[str, np.ndarray]) -> Call:
    state = kernels.prepare(feed)

    def call() -> torch.Tensor:
        kernels.launch_steps(state)
        return state.outputs["last_hidden_state"]

    return call
