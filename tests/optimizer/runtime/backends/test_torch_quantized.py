"""FP8 projections whose product takes the scales and the bias, on PyTorch's CPU kernel for it."""

import numpy as np
import pytest

from trtfuse.passes.lower.quantize import Recipe
from trtfuse.plugins.ops.quantized import QuantizedFullyConnected

torch = pytest.importorskip("torch", minversion="2.11")

from trtfuse.runtime.backends import torch_quantized  # noqa: E402
from trtfuse.runtime.backends.torch_ops import from_numpy  # noqa: E402


@pytest.mark.parametrize(("activation", "gated"), [("", False), ("Gelu", False), ("Silu", True)])
@pytest.mark.parametrize("scaling", ["Static", "PerToken"])
@pytest.mark.parametrize("rows", [1, 5])
def test_an_fp8_product_is_never_written_in_32_bits(monkeypatch, rows, scaling, activation, gated):
    rng = np.random.default_rng(0)
    x, weight, bias = (rng.standard_normal(shape, np.float32) for shape in ((1, rows, 32), (32, 64), 64))
    stored = Recipe("fp8", "fp16", float(abs(x).max()) if scaling == "Static" else None).operands(weight)
    arrays = {"x": x, "bias": bias} | stored
    given = {name: from_numpy(value.astype("f2") if value.itemsize > 1 else value) for name, value in arrays.items()}
    given["weight"] = given["weight"].T.contiguous().T
    op, product, written = QuantizedFullyConnected(activation, gated, "fp8", scaling), torch._scaled_mm, []
    want = torch_quantized.quantized_projection(op, **given)  # multiplied and scaled in fp32

    def checked_product(*tensors, out_dtype):
        with torch._subclasses.FakeTensorMode():  # PyTorch's own check of the layouts that a GPU takes
            on_gpu = [torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="cuda") for t in tensors]
            written.append(product(*on_gpu, out_dtype=out_dtype).dtype)
        return product(*tensors, out_dtype=out_dtype)

    monkeypatch.setattr(torch_quantized, "_has_kernel", lambda weight: True)
    monkeypatch.setattr(torch_quantized, "_cublas_scales_rows", lambda device: True)
    monkeypatch.setattr(torch, "_scaled_mm", checked_product)
    got = torch_quantized.quantized_projection(op, **given)
    assert written == [torch.float16]
    torch.testing.assert_close(got, want, rtol=5e-3, atol=2e-3 * float(want.abs().max()))


@pytest.mark.parametrize(
    ("capability", "cuda", "scales"),
    [((9, 0), "13.0", True), ((9, 0), "12.8", False), ((8, 9), "13.0", False), ((12, 0), "13.0", False)],
)
def test_only_cublas_is_given_the_scales(monkeypatch, capability, cuda, scales):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    assert torch_quantized._cublas_scales_rows.__wrapped__(torch.device("cuda")) is scales
