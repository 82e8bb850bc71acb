"""A projection in 8 bits as PyTorch calls: round x, multiply the codes on tensor cores, and scale the product back."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from trtfuse.plugins.ops.quantized import FORMATS, SMALLEST_PEAK, QuantizedFullyConnected

from .torch_ops import Tensor, activated, fully_connected

_FEWEST_ROWS = 32  # PyTorch's int8 product on a GPU wants more than 16
_ALIGNMENT = 16  # of the weight's sizes, for either format


def quantized_projection(
    op: QuantizedFullyConnected,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    weight_scale: Tensor,
    input_scale: Tensor | None = None,
    smoothing: Tensor | None = None,
) -> Tensor:
    if input_scale is None:
        return fully_connected(op, x, weight.to(x.dtype) * weight_scale, bias)
    to_codes, scale_back = _as_one_kernel(_to_codes, x.is_cuda), _as_one_kernel(_scale_back, x.is_cuda)
    codes, steps = to_codes(
        x.reshape(-1, x.shape[-1]), input_scale, smoothing, weight.dtype, FORMATS[op.format].largest
    )
    y = scale_back(_product(codes, weight), steps, weight_scale, bias, op.activation, op.gated)
    return y.view(*x.shape[:-1], y.shape[-1])


@functools.cache
def _as_one_kernel(step: Callable[..., Any], is_on_gpu: bool) -> Callable[..., Any]:
    """Run one by one, its element-wise ops would cost more than the product saves."""
    return torch.compile(step, dynamic=True) if is_on_gpu else step


def _to_codes(
    rows: Tensor, input_scale: Tensor, smoothing: Tensor | None, dtype: torch.dtype, largest: int
) -> tuple[Tensor, Tensor]:
    """The codes, and what one step of them is worth: in all rows, or [rows, 1]."""
    values, steps = rows.float(), input_scale.float()
    if smoothing is not None:
        values = values * smoothing
        steps = steps * values.abs().amax(-1, keepdim=True).clamp_min(SMALLEST_PEAK)
    values = values / steps
    codes = values.round().clamp(-largest - 1, largest) if dtype == torch.int8 else values.clamp(-largest, largest)
    return codes.to(dtype), steps


def _product(codes: Tensor, weight: Tensor) -> Tensor:
    is_int8 = weight.dtype == torch.int8
    has_kernel = codes.is_cuda and (is_int8 or torch.cuda.get_device_capability(codes.device) >= (8, 9))
    if not has_kernel or any(size % _ALIGNMENT for size in weight.shape):
        return codes.float() @ weight.float()
    if not is_int8:
        one = torch.ones((), device=codes.device)
        return torch._scaled_mm(codes, weight, scale_a=one, scale_b=one, out_dtype=torch.float32)
    spare = max(0, _FEWEST_ROWS - len(codes))
    return torch._int_mm(functional.pad(codes, (0, 0, 0, spare)) if spare else codes, weight)[: len(codes)]


def _scale_back(
    product: Tensor, steps: Tensor, weight_scale: Tensor, bias: Tensor, activation: str, gated: bool
) -> Tensor:
    return activated(product.float() * steps * weight_scale.float() + bias, activation, gated).to(bias.dtype)
