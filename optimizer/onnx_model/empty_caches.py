"""Take the key-value cache out of an embedder's interface.

Exports of decoder-like embedders often keep their `past` inputs and `present` outputs. An embedder sees each text
whole, so the former are always empty and the latter unread.
"""

from dataclasses import replace

import numpy as np
import onnx
from onnx import helper, numpy_helper

from trtfuse.passes.ir.input_roles import cache_of

from .light_model import LightModel
from .normalize import import_graph

_BATCH = "trtfuse.cache_batch"


def with_empty_caches(model: LightModel) -> LightModel:
    """The model with each cache made an empty tensor inside it, if all its other inputs are ids and masks."""
    if not any(len(info.type.tensor_type.shape.dim) == 4 for info in model.inputs):
        return model
    graph = import_graph(model)
    caches = {tensor.name: cache for tensor in graph.inputs if (cache := cache_of(tensor))}
    others = [tensor for tensor in graph.inputs if tensor.name not in caches]
    ids = next((tensor for tensor in others if len(tensor.shape or ()) == 2), None)
    if not caches or ids is None or any(np.dtype(tensor.dtype).kind not in "iub" for tensor in others):
        return model
    nodes = [
        helper.make_node("Shape", [ids.name], [f"{_BATCH}.shape"]),
        _constant(f"{_BATCH}.axis", [0]),
        helper.make_node("Gather", [f"{_BATCH}.shape", f"{_BATCH}.axis"], [_BATCH]),
    ]
    for tensor in (tensor for tensor in graph.inputs if tensor.name in caches):
        name = tensor.name
        sizes = [0 if axis == caches[name].axis else size for axis, size in enumerate(tensor.shape)][1:]
        if not all(isinstance(size, int) for size in sizes):
            return model
        zero = numpy_helper.from_array(np.zeros(1, tensor.dtype))
        nodes.append(_constant(f"{name}.sizes", sizes))
        nodes.append(helper.make_node("Concat", [_BATCH, f"{name}.sizes"], [f"{name}.shape"], axis=0))
        nodes.append(helper.make_node("ConstantOfShape", [f"{name}.shape"], [name], value=zero))

    proto, presents = onnx.ModelProto(), {name for cache in caches.values() for name in cache.presents}
    proto.CopyFrom(model.proto)
    for field, kept in (
        ("node", [*nodes, *model.proto.graph.node]),
        ("input", [info for info in model.proto.graph.input if info.name not in caches]),
        ("output", [info for info in model.proto.graph.output if info.name not in presents]),
    ):
        proto.graph.ClearField(field)
        getattr(proto.graph, field).extend(kept)
    return replace(model, proto=proto, empty_caches=list(caches)) if proto.graph.output else model


def _constant(name: str, values: list[int]) -> onnx.NodeProto:
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(np.array(values, np.int64)))
