"""Recognize symmetric Q/DQ in 8 bits, which is the form of quantization that TensorRT takes."""

from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs
from onnx import TensorProto, helper

from trtfuse.plugins.ops.quantized import FORMATS

from ..ir.graph import Graph
from ..ir.traversal import optional_input, producer

_NAMES = {spec.dtype: name for name, spec in FORMATS.items()}


class Rounding(NamedTuple):
    """DequantizeLinear(QuantizeLinear(x)), with one stored scale."""

    x: gs.Tensor
    scale: gs.Constant
    format: str


class StoredWeight(NamedTuple):
    codes: np.ndarray  # [in, out]
    scales: np.ndarray  # [out]
    format: str


def has_only_symmetric_quantizers(graph: Graph) -> bool:
    """Whether each activation that is quantized has one stored scale and no zero point. It needs no probes."""
    quantizers = [node for node in graph.nodes("QuantizeLinear") if not isinstance(node.inputs[0], gs.Constant)]
    return not graph.nodes("DynamicQuantizeLinear") and all(_format_of(node) for node in quantizers)


def rounding_of(tensor: gs.Tensor) -> Rounding | None:
    dequantize = producer(tensor, "DequantizeLinear")
    quantize = dequantize and producer(dequantize.inputs[0], "QuantizeLinear")
    if dequantize is None or quantize is None or not (name := _format_of(quantize)) or not is_symmetric(dequantize):
        return None
    scale = quantize.inputs[1]
    is_same = np.array_equal(scale.values.ravel(), dequantize.inputs[1].values.ravel())
    return Rounding(quantize.inputs[0], scale, name) if is_same else None


def stored_weight(graph: Graph, tensor: gs.Tensor) -> StoredWeight | None:
    """A matrix in 8 bits with one scale, or one for each column. It may be quantized in the graph, or transposed."""
    is_transposed = False
    while (transpose := producer(tensor, "Transpose")) is not None:
        is_transposed ^= transpose.attrs.get("perm") != [0, 1]
        tensor = transpose.inputs[0]
    node = producer(tensor, "DequantizeLinear")
    if node is None or graph.is_activation(tensor) or not is_symmetric(node):
        return None
    codes, scales = graph.fixed(node.inputs[0]), node.inputs[1].values
    if codes is None or codes.ndim != 2 or codes.dtype not in _NAMES:
        return None
    if scales.size > 1 and node.attrs.get("axis", 1) % 2 != (0 if is_transposed else 1):
        return None
    codes = codes.T if is_transposed else codes
    return StoredWeight(codes, np.broadcast_to(scales.ravel(), codes.shape[1]).copy(), _NAMES[codes.dtype])


def is_symmetric(node: gs.Node) -> bool:
    """Whether a Q or DQ node has stored, positive scales that are not by block, and a zero point of 0."""
    scale, zero = node.inputs[1], optional_input(node, 2)
    if not isinstance(scale, gs.Constant) or node.attrs.get("block_size") or not np.all(scale.values > 0):
        return False
    return zero is None or (isinstance(zero, gs.Constant) and not zero.values.astype(np.float32).any())


def _format_of(quantize: gs.Node) -> str | None:
    if not is_symmetric(quantize) or quantize.inputs[1].values.size != 1 or not quantize.attrs.get("saturate", 1):
        return None
    if (zero := optional_input(quantize, 2)) is not None:
        return _NAMES.get(zero.values.dtype)
    return _NAMES.get(helper.tensor_dtype_to_np_dtype(quantize.attrs.get("output_dtype") or TensorProto.UINT8))
