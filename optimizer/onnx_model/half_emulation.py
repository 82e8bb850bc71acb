"""Emulate half precision on ONNX Runtime's CPU provider.

That provider computes most fp16 nodes in fp32, which hides overflow, and has almost no bf16 kernels. So the model is
converted to fp32, and each half tensor can be rounded by a Cast down and a Cast up.
"""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from trtfuse.passes.ir.serde import HALF_TYPES, subgraphs


def widened(value: np.ndarray) -> np.ndarray:
    return value.astype(np.float32) if value.dtype.name in ("float16", "bfloat16") else value


def can_emulate(model: onnx.ModelProto) -> bool:
    """Whether the model uses half precision, and no subgraph of it does."""
    inner = [graph for node in model.graph.node for graph in subgraphs(node)]
    return _uses_half(model.graph) and not any(map(_uses_half, inner))


def _uses_half(graph: onnx.GraphProto) -> bool:
    declared = [info.type.tensor_type.elem_type for info in (*graph.input, *graph.output)]
    casts = [attribute.i for node in graph.node for attribute in node.attribute if attribute.name == "to"]
    return any(code in HALF_TYPES for code in (*declared, *casts, *(tensor.data_type for tensor in graph.initializer)))


def in_fp32(model: onnx.ModelProto, rounds: bool) -> onnx.ModelProto:
    """Convert the model to fp32, perhaps in place. With `rounds`, its functions must already be inlined."""
    graph = (model := onnx.shape_inference.infer_shapes(model) if rounds else model).graph
    types = {info.name: info.type.tensor_type.elem_type for info in (*graph.value_info, *graph.output) if rounds}
    del graph.value_info[:]
    for info in (*graph.input, *graph.output):
        if info.type.tensor_type.elem_type in HALF_TYPES:
            info.type.tensor_type.elem_type = TensorProto.FLOAT
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    for tensor in (*graph.initializer, *(attribute.t for attribute in attributes)):
        if tensor.data_type in HALF_TYPES:
            tensor.CopyFrom(numpy_helper.from_array(widened(numpy_helper.to_array(tensor)), tensor.name))
    for attribute in attributes:
        if attribute.name in ("to", "dtype") and attribute.i in HALF_TYPES:
            attribute.i = TensorProto.FLOAT
    rounded = onnx.GraphProto()
    for node in graph.node:
        rounded.node.append(node)
        outputs = rounded.node[-1].output
        for index, name in enumerate(node.output):
            if types.get(name) in HALF_TYPES:
                outputs[index] = f"{name}/exact"
                rounded.node.append(helper.make_node("Cast", [f"{name}/exact"], [f"{name}/half"], to=types[name]))
                rounded.node.append(helper.make_node("Cast", [f"{name}/half"], [name], to=TensorProto.FLOAT))
    del graph.node[:]
    graph.node.extend(rounded.node)
    return model
