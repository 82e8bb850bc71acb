"""Rotary embedders in fp16: our kernels without TensorRT, beside the same model in PyTorch under `torch.compile`.

The peer is plain PyTorch with SDPA, compiled a layer at a time. A causal model gets no mask, which right padding allows
and which lets it use flash attention.
"""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from benchmarks.embedder import EPSILON, MODERNBERT_BASE, QWEN3_SMALL, Shape, embedder
from benchmarks.gpu.models import Feed, model_row, our_kernels
from benchmarks.gpu.race import Call, compiled

MODELS = {"ModernBERT-base": MODERNBERT_BASE, "Qwen3-0.6B": QWEN3_SMALL}
SHAPES = ((32, 512), (4, 8192))
TARGET = 2.2
_TOYS = {
    "toy encoder": Shape(2, 32, 2, 2, 16, 48, is_decoder=False, window=2, vocab=50),
    "toy decoder": Shape(1, 32, 4, 2, 16, 48, is_decoder=True, vocab=50),
}
Tensor = torch.Tensor


def embedder_rows(device: str, toy: bool) -> Iterator[dict[str, Any]]:
    torch._dynamo.config.recompile_limit = 64
    for name, shape in (_TOYS if toy else MODELS).items():
        ours = our_kernels(embedder(shape), "packed", device, longest=SHAPES[-1][1])
        peer = functools.partial(_peer, shape, device)
        for batch, seq in ((2, 8),) if toy else SHAPES:
            row = model_row(ours, peer, shape.vocab, np.linspace(1, seq, batch).round(), seq, device)
            yield {"case": f"{name}, {batch}x{seq}, half padding", **row, "target": TARGET}
        ours.close()


def _norm(shape: Shape, x: Tensor, gain: Tensor) -> Tensor:
    return (functional.rms_norm if shape.is_decoder else functional.layer_norm)(x, gain.shape, gain, eps=EPSILON)


def _layer(
    shape: Shape, x: Tensor, weights: dict[str, Tensor], cos: Tensor, sin: Tensor, mask: Tensor | None
) -> Tensor:
    merged = (_norm(shape, x, weights["before"]) @ weights["qkv"]).unflatten(-1, (-1, shape.head_size))
    q, k, v = merged.transpose(1, 2).split([shape.heads, shape.kv_heads, shape.kv_heads], 1)
    if shape.is_decoder:
        q, k = _norm(shape, q, weights["q_norm"]), _norm(shape, k, weights["k_norm"])

    def rotated(heads: Tensor) -> Tensor:
        low, high = heads.chunk(2, -1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(heads.dtype)

    context = functional.scaled_dot_product_attention(
        rotated(q), rotated(k), v, mask, is_causal=shape.is_decoder, enable_gqa=shape.heads > shape.kv_heads
    )
    x = x + context.transpose(1, 2).flatten(2) @ weights["o"]
    gate, up = (_norm(shape, x, weights["between"]) @ weights["gate_up"]).chunk(2, -1)
    return x + ((functional.silu if shape.is_decoder else functional.gelu)(gate) * up) @ weights["down"]


def _peer(shape: Shape, device: str, feed: Feed) -> Call:
    def on_device(weights: dict[str, np.ndarray]) -> dict[str, Tensor]:
        return {name: torch.from_numpy(value).to(device).half() for name, value in weights.items()}

    layers = [on_device(shape.layer_weights(index)) for index in range(shape.layers)]
    for weights in layers:  # the peer gets merged projections too
        weights["qkv"] = torch.cat([weights.pop(part) for part in "qkv"], 1)
        weights["gate_up"] = torch.cat([weights.pop("gate"), weights.pop("up")], 1)
    outer, layer = shape.outer_weights(), compiled(_layer, device)
    ids, real = (torch.from_numpy(feed[name]).to(device) for name in ("input_ids", "attention_mask"))
    places = torch.arange(ids.shape[1], device=device)
    angles = places[:, None] * torch.from_numpy(outer["frequencies"]).to(device)
    cos, sin, outer_half = angles.cos(), angles.sin(), on_device(outer)
    masks: dict[int, Tensor | None] = {0: None}
    if not shape.is_decoder:
        everywhere = torch.where(real[:, None, None] == 1, 0, -6e4).half()
        masks = {0: everywhere, shape.window: everywhere.where((places - places[:, None]).abs() <= shape.window, -6e4)}

    def call() -> Tensor:
        x = outer_half["words"][ids]
        for index, weights in enumerate(layers):
            x = layer(shape, x, weights, cos, sin, masks[shape.window_of(index)])
        return _norm(shape, x, outer_half["final"])

    return call
