"""FullyConnected with a weight in 8 bits, which has a scale for each column. It is counted as a FullyConnected.

The body is in the Q/DQ form from which TensorRT chooses its 8-bit GEMMs. Scales have the type of x, so that no Cast
comes between a DequantizeLinear and the product. How x is rounded depends on `scaling`:

    Static    by the stored `input_scale`
    PerToken  each row is first multiplied by `smoothing`, and divided by its own largest magnitude. That stays outside
              the Q/DQ pair, since TensorRT takes no computed scale, and `input_scale` is 1 / the largest code.
    Weights   not at all
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

import ml_dtypes
import numpy as np

from .base import Role
from .fully_connected import VARIANTS as FLOAT_VARIANTS
from .fully_connected import FullyConnected

Scaling = Literal["Static", "PerToken", "Weights"]
SMALLEST_PEAK = 2.0**-14  # a row of zeros is divided by this. It is fp16's smallest normal number.
# A CPU without VNNI adds the products of two neighbouring rows in 16 bits. With activations of up to 255, that is exact
# while the two INT8 codes sum to no more than this in magnitude.
LARGEST_PAIR = 128


class Format(NamedTuple):
    dtype: np.dtype
    onnx_type: str
    largest: int  # code


FORMATS = {
    "int8": Format(np.dtype(np.int8), "int8", 127),
    "fp8": Format(np.dtype(ml_dtypes.float8_e4m3fn), "float8e4m3fn", 448),
}


def pair_sums(weight: np.ndarray) -> np.ndarray:
    """Rows 0 + 1, 2 + 3 and so on. An odd last row stands alone."""
    sums = weight[0::2].copy()
    sums[: len(weight) // 2] += weight[1::2]
    return sums


@dataclass(frozen=True)
class QuantizedFullyConnected(FullyConnected):
    format: str = "int8"
    scaling: Scaling = "Static"

    @property
    def op_type(self) -> str:
        return super().op_type + self.format.capitalize() + self.scaling

    @property
    def roles(self) -> dict[str, Role]:
        of_x = {"Static": ("input_scale",), "PerToken": ("input_scale", "smoothing"), "Weights": ()}[self.scaling]
        return super().roles | dict.fromkeys(("weight_scale", *of_x), Role.WEIGHT)

    @property
    def by_column(self) -> tuple[str, ...]:
        return (*super().by_column, "weight_scale")

    def product(self) -> str:
        matrix = "matrix = DequantizeLinear<axis = 1>(weight, weight_scale)"
        if self.scaling == "Weights":
            return f"{matrix}  product = MatMul(x, matrix)"
        if self.scaling == "Static":
            return f"{matrix}  {self._rounded('x')}  product = MatMul(rounded, matrix)"
        return f"""
            {matrix}
            last = Constant<value_ints = [-1]>()
            smallest32 = Constant<value_float = {SMALLEST_PEAK:.9e}>()
            smallest = CastLike(smallest32, x)
            smooth = Mul(x, smoothing)
            magnitudes = Abs(smooth)
            largest = ReduceMax(magnitudes, last)
            peak = Max(largest, smallest)
            unit = Div(smooth, peak)
            {self._rounded("unit")}
            unit_product = MatMul(rounded, matrix)
            product = Mul(unit_product, peak)
        """

    def _rounded(self, tensor: str) -> str:
        return f"""
            zero = Constant<value = {FORMATS[self.format].onnx_type} {{0}}>()
            codes = QuantizeLinear({tensor}, input_scale, zero)
            rounded = DequantizeLinear(codes, input_scale, zero)
        """


VARIANTS = [
    QuantizedFullyConnected(plain.activation, plain.gated, name, scaling)
    for plain in FLOAT_VARIANTS
    for name in FORMATS
    for scaling in get_args(Scaling)
]
