"""What TensorRT-RTX cannot compile for Turing (sm_75), such as a T4: bf16, and matrix products in fp32."""

from collections import defaultdict

import onnx
from onnx import TensorProto

from trtfuse.passes.ir.serde import all_nodes, subgraphs

from ..errors import Unsupported
from ..formats.distributions import RTX
from ..onnx_model.light_model import LightModel
from .toolchain import Toolchain

_TURING = 75
_PRODUCTS = ("MatMul", "Gemm", "Einsum", "Attention")
_FULL = "build on that GPU with full TensorRT, which is trtfuse's `tensorrt` extra"


def require_fit_for_turing(model: LightModel, toolchain: Toolchain, precision: str) -> None:
    """Raise if the engine is for Turing, and TensorRT-RTX would fail on `model`, which has the native target."""
    if toolchain.distribution != RTX or _TURING not in toolchain.gpus:
        return
    graph = onnx.shape_inference.infer_shapes(model.weights_as_inputs()).graph
    types = _element_types(graph)
    if TensorProto.BFLOAT16 in types.values():
        raise Unsupported(f"sm_{_TURING} has no bf16; use --precision fp16, or for fp32 {_FULL}")
    constants = {*model.weights, *(tensor.name for tensor in graph.initializer)}
    if products := _fp32_products(graph, types, constants):
        first = products[0]
        more = f" and {len(products) - 1} more" if len(products) > 1 else ""
        cause = f"the graph has {first.op_type} node {first.name or first.output[0]!r}{more} in fp32"
        advice = f"use --precision fp16, or {_FULL}" if precision == "fp32" else _FULL
        raise Unsupported(f"TensorRT-RTX has no fp32 matrix product for sm_{_TURING}, and {cause}; {advice}")


def _element_types(graph: onnx.GraphProto) -> dict[str, int]:
    """Those of the tensors in its subgraphs too."""
    types: dict[str, int] = {}
    for own in (graph, *(inner for node in all_nodes(graph.node) for inner in subgraphs(node))):
        types |= {info.name: info.type.tensor_type.elem_type for info in (*own.input, *own.value_info, *own.output)}
        types |= {tensor.name: tensor.data_type for tensor in own.initializer}
    return types


def _fp32_products(graph: onnx.GraphProto, types: dict[str, int], constants: set[str]) -> list[onnx.NodeProto]:
    nodes = list(all_nodes(graph.node))
    widened = {n.output[0] for n in nodes if n.op_type == "Cast" and types.get(n.input[0]) == TensorProto.FLOAT16}
    readers = defaultdict(list)
    for node in nodes:
        for name in node.input:
            readers[name].append(node)

    def only_accumulates_in_fp32(product: onnx.NodeProto) -> bool:
        """TensorRT takes a product between casts from and to fp16 for one of fp16."""
        after = readers[product.output[0]]
        is_narrowed = all(n.op_type == "Cast" and types.get(n.output[0]) == TensorProto.FLOAT16 for n in after)
        return bool(after) and is_narrowed and all(name in widened or name in constants for name in product.input)

    return [
        node
        for node in nodes
        if node.op_type in _PRODUCTS
        and len(node.input) > 1  # an Einsum of one input multiplies nothing
        and types.get(node.output[0]) == TensorProto.FLOAT
        and not only_accumulates_in_fp32(node)
    ]
