"""Write a graph out as a model that stands alone: with its fused ops' functions and its source's metadata."""

from importlib import metadata as packages

import numpy as np
import onnx
from onnx import helper

from trtfuse.metadata import KEY
from trtfuse.passes.convert import all_nodes, to_proto
from trtfuse.passes.graph import Graph
from trtfuse.passes.tokens import Tokens
from trtfuse.plugins.catalog import OPS
from trtfuse.plugins.op import DOMAIN, DOMAIN_VERSION, OPSET

_IR_VERSION = 11  # that of opset 23


def version() -> str:
    try:
        return packages.version("trtfuse")
    except packages.PackageNotFoundError:
        return "unknown"


def export(graph: Graph, source: onnx.ModelProto, token_outputs: dict[str, Tokens]) -> onnx.ModelProto:
    model = onnx.ModelProto(ir_version=_IR_VERSION, producer_name="trtfuse", producer_version=version())
    for field in ("doc_string", "domain", "model_version"):
        if source.HasField(field):
            setattr(model, field, getattr(source, field))
    model.metadata_props.extend(entry for entry in source.metadata_props if entry.key != KEY)
    model.graph.name = source.graph.name or "model"
    to_proto(graph.surgeon(), [info.name for info in source.graph.output], into=model.graph)

    declared = {info.name: info for info in source.graph.input}
    for tensor in graph.inputs:
        if graph.packing:
            model.graph.input.append(_info(tensor.name, tensor.dtype, [dim or None for dim in tensor.shape]))
        else:
            model.graph.input.append(declared[tensor.name])
    for info, tensor in zip(source.graph.output, graph.outputs):
        if graph.packing and (tokens := token_outputs.get(info.name)):
            info = _info(info.name, tokens.dtype, ["tokens", *tokens.rest])
        elif graph.packing or (info.type.HasField("tensor_type") and not info.type.tensor_type.HasField("shape")):
            shape = [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*graph.shapes(tensor))]
            info = _info(info.name, graph.dtype(tensor), shape)
        model.graph.output.append(info)

    used = dict.fromkeys((node.domain, node.op_type) for node in all_nodes(model.graph.node) if node.domain)
    model.functions.extend(OPS[op_type].function() for domain, op_type in used if domain == DOMAIN)
    versions = {entry.domain: entry.version for entry in source.opset_import} | {"": OPSET, DOMAIN: DOMAIN_VERSION}
    for domain in dict.fromkeys(["", *(domain for domain, _ in used)]):
        model.opset_import.add(domain=domain, version=versions.get(domain, 1))
    return model


def _info(name: str, dtype: np.dtype, shape: list[int | str | None]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
