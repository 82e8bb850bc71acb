"""Rotary  ->  element-wise ops with static sizes, which TensorRT can join.

ONNX's RotaryEmbedding does not serve: it takes one angle for both columns of a pair, and the op takes one for each.
"""

import numpy as np
import onnx_graphsurgeon as gs

from trtfuse.plugins.ops.attention import columns_of
from trtfuse.plugins.ops.rotary import ANGLES, Rotary

from ..ir.graph import Graph
from .native_attention import own_columns

_FP32 = np.dtype(np.float32)


def lower_rotary(graph: Graph, node: gs.Node, op: Rotary) -> gs.Tensor:
    add, attrs, given = graph.add, node.attrs, op.bind(node.inputs)
    head_size, dtype, lead = attrs["head_size"], graph.dtype(given["q"]), [0] * (graph.rank(given["q"]) - 1)
    rotary_size = graph.probes[0].shape(given["cos"])[-1]

    def columns(x: gs.Tensor, start: int, stop: int) -> gs.Tensor:
        return x if stop - start == head_size else add("Slice", x, [start], [stop], [-1])

    both = [own_columns(graph, given[name], columns_of(name, attrs), given[name]) for name in "qk"]
    x = add("Reshape", add("Concat", *both, axis=-1), [*lead, attrs["heads"] + attrs["kv_heads"], head_size])
    x = x if dtype == _FP32 else graph.cast(x, _FP32)
    if op.norm:
        norm = "RMSNormalization" if op.norm == "Rms" else "LayerNormalization"
        x = add(norm, x, np.ones(head_size, _FP32), axis=-1, epsilon=attrs["epsilon"])
        for step, name in zip(("Mul", "Add"), op.weights):
            x = add(step, x, given[name].values.astype(_FP32))
    cos, sin = (add("Unsqueeze", given[name], [-2]) for name in ANGLES)
    partners = add("Concat", columns(x, rotary_size // 2, rotary_size), columns(x, 0, rotary_size // 2), axis=-1)
    turned = add("Add", add("Mul", columns(x, 0, rotary_size), cos), add("Mul", partners, sin))
    if rotary_size < head_size:
        turned = add("Concat", turned, columns(x, rotary_size, head_size), axis=-1)
    turned = turned if dtype == _FP32 else graph.cast(turned, dtype)
    return add("Reshape", turned, [*lead, (attrs["heads"] + attrs["kv_heads"]) * head_size])
