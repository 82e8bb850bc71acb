"""A projection in 8 bits as PyTorch calls: round x, multiply the codes on tensor cores, and scale the product back."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.torch_version import TorchVersion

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
    codes, steps = _as_one_kernel(_to_codes, x.is_cuda)(
        x.reshape(-1, x.shape[-1]), input_scale, smoothing, weight.dtype, FORMATS[op.format].largest
    )
    if _scales_in_its_product(weight, bias):
        z = _scaled_product(codes, weight, steps, weight_scale, bias)
        y = _as_one_kernel(activated, x.is_cuda and op.gated)(z, op.activation, op.gated)
    else:
        scale_back = _as_one_kernel(_scale_back, x.is_cuda)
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


def _has_kernel(weight: Tensor) -> bool:
    if not weight.is_cuda or any(size % _ALIGNMENT for size in weight.shape):
        return False
    return weight.dtype == torch.int8 or torch.cuda.get_device_capability(weight.device) >= (8, 9)


def _scales_in_its_product(weight: Tensor, bias: Tensor) -> bool:
    """PyTorch's FP8 product takes scales and a bias if it writes half precision. Its int8 product takes neither."""
    is_half = bias.dtype != torch.float32
    return weight.dtype != torch.int8 and is_half and _has_kernel(weight) and _cublas_scales_rows(weight.device)


@functools.cache
def _cublas_scales_rows(device: torch.device) -> bool:
    """Elsewhere PyTorch takes a kernel of CUTLASS, which is reported to ignore the current stream on sm_89."""
    is_recent = torch.__version__ >= "2.11" and TorchVersion(torch.version.cuda or "0") >= "12.9"
    return is_recent and torch.cuda.get_device_capability(device)[0] == 9


def _scaled_product(codes: Tensor, weight: Tensor, steps: Tensor, weight_scale: Tensor, bias: Tensor) -> Tensor:
    """A scale for each column must come with one for each row, both in fp32 and contiguous."""
    by_row, by_column = steps.reshape(-1, 1).expand(len(codes), 1).contiguous(), weight_scale.float().reshape(1, -1)
    return torch._scaled_mm(codes, weight, by_row, by_column, bias, out_dtype=bias.dtype)


def _product(codes: Tensor, weight: Tensor) -> Tensor:
    if not _has_kernel(weight):
        return codes.float() @ weight.float()
    if weight.dtype != torch.int8:
        one = torch.ones((), device=codes.device)
        return torch._scaled_mm(codes, weight, scale_a=one, scale_b=one, out_dtype=torch.float32)
    spare = max(0, _FEWEST_ROWS - len(codes))
    return torch._int_mm(functional.pad(codes, (0, 0, 0, spare)) if spare else codes, weight)[: len(codes)]


def _scale_back(
    product: Tensor, steps: Tensor, weight_scale: Tensor, bias: Tensor, activation: str, gated: bool
) -> Tensor:
    return activated(product.float() * steps * weight_scale.float() + bias, activation, gated).to(bias.dtype)
