"""The body of an INT8 projection: a product of integers, with the codes and scales of its stored Q/DQ body."""

import onnx

from trtfuse.plugins.ops.base import Role
from trtfuse.plugins.ops.quantized import SMALLEST_PEAK, QuantizedFullyConnected

from .integer_products import ZERO_POINT, signed_weights_are_exact
from .rewriter import CONTRIB, Rewriter, int_lists


def is_integer_product(rewriter: Rewriter, op: QuantizedFullyConnected, node: onnx.NodeProto) -> bool:
    is_stored = all(rewriter.is_stored(op.bind(node.input)[name]) for name in op.inputs_with(Role.WEIGHT))
    return op.format == "int8" and op.scaling != "Weights" and is_stored


def rewrite_integer_product(rewriter: Rewriter, op: QuantizedFullyConnected, node: onnx.NodeProto) -> bool:
    """Returns whether the weight's codes stay signed."""
    inputs = op.bind(node.input)
    weight = rewriter.stored(inputs["weight"])
    is_signed = signed_weights_are_exact(weight)
    # The scales of a lone vector would be taken for those of a whole tensor, so x gets one more axis.
    lines = [f"{int_lists(first=[0])}  rows = Unsqueeze(x, first)"]
    lines.append(f"zero_point = Constant<value = uint8 {{{ZERO_POINT}}}>()")
    if op.scaling == "Static":
        lines.append("step = Identity(input_scale)  codes = QuantizeLinear(rows, step, zero_point)")
    else:
        is_smoothed = (rewriter.stored(inputs["smoothing"]) != 1).any()
        lines.append("smooth = Mul(rows, smoothing)" if is_smoothed else "smooth = Identity(rows)")
        lines.append(_rounded_by_token(len(weight)))
    lines.append(f"{_product(is_signed)}  product = Squeeze(products, first)")
    lines.append(op.after_product())
    rewriter.call(op.op_type, "\n".join(lines), inputs, {"out": node.output[0]})
    return is_signed


def _rounded_by_token(width: int) -> str:
    """From `smooth`, computes `codes` and each token's `step`. Blocks as wide as a row divide and round in one pass."""
    return f"""
        {int_lists(last=[-1])}
        smallest = Constant<value_float = {SMALLEST_PEAK:.9e}>()
        highest = ReduceMax(smooth, last)
        lowest = ReduceMin(smooth, last)
        deepest = Neg(lowest)
        peak = Max(highest, deepest, smallest)
        step = Mul(peak, input_scale)
        tokens = Shape(step)
        zero_points = ConstantOfShape<value = uint8[1] {{{ZERO_POINT}}}>(tokens)
        codes = QuantizeLinear<axis = -1, block_size = {width}>(smooth, step, zero_points)
    """


def _product(is_signed: bool) -> str:
    if is_signed:
        return f"products = {CONTRIB}.MatMulIntegerToFloat(codes, weight, step, weight_scale, zero_point)"
    # Flipping a code's top bit adds 128 to it. ONNX Runtime does that once, as it loads.
    return f"""
        bits = Cast<to = 2>(weight)
        unsigned = BitwiseXor(bits, zero_point)
        products = {CONTRIB}.MatMulIntegerToFloat(codes, unsigned, step, weight_scale, zero_point, zero_point)
    """
