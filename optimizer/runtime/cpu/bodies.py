"""Give each fused op the body that ONNX Runtime runs fastest on a CPU."""

import onnx

from trtfuse.plugins.ops.attention import FusedAttention
from trtfuse.plugins.ops.base import DOMAIN
from trtfuse.plugins.ops.catalog import OPS
from trtfuse.plugins.ops.quantized import QuantizedFullyConnected

from ...onnx_model.cpu_runner import Arrays
from .attention import has_cpu_body, rewrite_attention
from .integer_products import describe_products
from .projections import is_integer_product, rewrite_integer_product
from .rewriter import Rewriter


def use_cpu_bodies(model: onnx.ModelProto, weights: Arrays) -> str | None:
    """Rewrite `model`, which must be all fp32. Returns how its INT8 projections run, in words, if it has any."""
    rewriter, weights_are_signed = Rewriter(model, weights), []
    for node in model.graph.node:
        op = OPS.get(node.op_type) if node.domain == DOMAIN else None
        if isinstance(op, FusedAttention) and has_cpu_body(rewriter, op, node):
            rewrite_attention(rewriter, op, node)
        elif isinstance(op, QuantizedFullyConnected) and is_integer_product(rewriter, op, node):
            weights_are_signed.append(rewrite_integer_product(rewriter, op, node))
        else:
            rewriter.keep(node)
    rewriter.finish()
    return describe_products(all(weights_are_signed)) if weights_are_signed else None
