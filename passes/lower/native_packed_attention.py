"""FusedAttentionPacked  ->  TRT_Attention, TensorRT's own attention over packed rows, with no padding around it.

Full TensorRT has it from 11.1 on, and does not say for which GPUs. TensorRT-RTX 1.7 parses it and has no kernel.
No runtime but TensorRT knows the op, so it is only for a build that goes on to run the engine.

    Q, K, V                      [tokens, heads, head_size]; the op has no scale
    query_lengths, kv_lengths    cu_seqlens; NVIDIA's own exporter notes a crash when they are one tensor
"""

import numpy as np
import onnx_graphsurgeon as gs

from trtfuse.plugins.ops.attention import FusedAttention, columns_of, heads_of, softcap_of
from trtfuse.plugins.ops.catalog import fused_op

from ..ir.graph import Graph
from .native_attention import own_columns, packed_rows, spare_columns

_PACKED = FusedAttention("Packed")


def suits_packed_attention(graph: Graph, node: gs.Node) -> bool:
    """Whether TRT_Attention can compute the node. With packed rows it takes no window, no bias and no soft cap."""
    op = fused_op(node.domain, node.op)
    if graph.packing is None or not isinstance(op, FusedAttention) or (op.padding, op.bias) != ("Packed", ""):
        return False
    is_plain = node.attrs["before"] < 0 and node.attrs["after"] <= 0 and not softcap_of(node.attrs)
    return is_plain and graph.dtype(node.inputs[0]) != np.float32


def lower_packed_attention(graph: Graph, node: gs.Node) -> gs.Tensor:
    add, attrs, given = graph.add, node.attrs, _PACKED.bind(node.inputs)
    heads, head_size, dtype = attrs["heads"], attrs["head_size"], graph.dtype(given["q"])
    spare, rows = spare_columns(head_size), packed_rows(graph, given)

    def by_head(x: str) -> gs.Tensor:
        tensor = own_columns(graph, given[x], columns_of(x, attrs), given[x])
        tensor = add("Reshape", tensor, [0, heads_of(x, attrs), head_size])
        return add("Pad", tensor, [0] * 5 + [spare]) if spare else tensor

    q, k, v = map(by_head, "qkv")
    q = add("Mul", q, graph.constant(attrs["scale"], dtype))
    cu_copy = add("Max", rows.cu_seqlens, np.int32(0))  # TensorRT would see through an Identity
    options = {
        "query_form": "packed_nhd",
        "kv_form": "packed_nhd",
        "causal_kind": "upper_left" if attrs["after"] == 0 else "none",
    }
    (context,) = graph.add_node("TRT_Attention", [q, k, v, None, rows.cu_seqlens, cu_copy], options, domain="trt")
    context.dtype, context.shape = dtype, ["tokens", heads, head_size + spare]  # the probes cannot infer them
    context = add("Slice", context, [0], [head_size], [-1]) if spare else context
    context = add("Reshape", context, [0, heads * head_size])
    # Nothing says what the op leaves in spare rows, and a NaN there would reach a pooler's product.
    return add("Where", add("Unsqueeze", rows.used, [1]), context, graph.constant(0, dtype))
