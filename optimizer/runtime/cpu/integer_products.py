"""Find out which products of 8-bit codes are exact on this CPU.

ONNX Runtime multiplies unsigned activations by signed weights fastest. An x86 CPU without VNNI adds each two
neighbouring products in 16 bits, which saturates. Unsigned weights are exact everywhere, and a quarter slower.
"""

import functools

import numpy as np
import onnx
from onnx import numpy_helper

from trtfuse.plugins.ops.quantized import LARGEST_PAIR, pair_sums

from ...onnx_model.cpu_runner import onnxruntime_session, session_options
from .rewriter import CONTRIB

ZERO_POINT = 128  # is added to a signed code to make it unsigned


def signed_weights_are_exact(weight: np.ndarray) -> bool:
    if is_exact_for_any_weight():
        return True
    return is_exact_for_bounded_pairs() and abs(pair_sums(weight.astype(np.int16))).max() <= LARGEST_PAIR


def describe_products(are_signed: bool) -> str:
    if not are_signed:
        return "integer products, by unsigned weights since this CPU would saturate"
    return "integer products, summed in 32 bits" if is_exact_for_any_weight() else "integer products, without VNNI"


@functools.cache
def is_exact_for_any_weight() -> bool:
    return _is_exact([(127, 127), (-128, -128)])


@functools.cache
def is_exact_for_bounded_pairs() -> bool:
    """A CPU that paired the rows in any other way would saturate on these."""
    return _is_exact([(127, 1), (1, 127), (-127, -1), (-1, -127), (127, -127), (-127, 127)])


def _is_exact(pairs: list[tuple[int, int]]) -> bool:
    """Multiply the largest activations by a weight whose columns are drawn from these pairs of codes."""
    drawn = np.random.default_rng(0).choice(np.array(pairs, np.int8), (64, 32))
    weight = drawn.reshape(64, 64).T
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 21, "{CONTRIB}": 1]>
        probe (uint8[rows, 64] codes) => (float[rows, 64] product) <float one = {{1}}, uint8 zero = {{{ZERO_POINT}}}> {{
            product = {CONTRIB}.MatMulIntegerToFloat(codes, weight, one, one, zero)
        }}
    """)
    model.graph.initializer.append(numpy_helper.from_array(weight, "weight"))
    session = onnxruntime_session(model, session_options(threads=1))
    expected = (255 - ZERO_POINT) * weight.sum(0, dtype=np.int64)
    # One row may have a kernel of its own.
    products = [session.run(None, {"codes": np.full((rows, 64), 255, np.uint8)})[0] for rows in (1, 16)]
    return all((product == expected).all() for product in products)
