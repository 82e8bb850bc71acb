"""Convert between ONNX protos and GraphSurgeon graphs.

GraphSurgeon's own importer and exporter recurse, copy each weight several times and hide what a subgraph reads.
Here the tensors that an If, Loop or Scan captures become trailing inputs of its node, so that every pass sees them
as it sees any other reader.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import TensorProto, helper, numpy_helper

from trtfuse.errors import Error

from .identity import IdentityMap, IdentitySet

HALF_TYPES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
CAPTURES = "trtfuse.captures"  # the attribute that lists, for those trailing inputs, their names inside the subgraphs


def is_weight(dtype: np.dtype, size: int) -> bool:
    """Whether a tensor is kept outside the proto. ONNX's shape inference never reads one this large."""
    return size > 1024 and (dtype.kind in "fiub" or dtype.name == "bfloat16") and not dtype.name.startswith("float8")


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def all_nodes(nodes: Sequence[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """The nodes, and those of their subgraphs."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def captured(node: onnx.NodeProto) -> list[str]:
    """The names of the outer tensors that the node's subgraphs read."""
    names: list[str] = []
    for graph in subgraphs(node):
        own = {"", *(v.name for v in (*graph.input, *graph.initializer)), *(o for n in graph.node for o in n.output)}
        read = [name for inner in graph.node for name in (*inner.input, *captured(inner))]
        names += [name for name in (*read, *(v.name for v in graph.output)) if name not in own]
    return list(dict.fromkeys(names))


def from_proto(proto: onnx.GraphProto, weights: Mapping[str, np.ndarray]) -> gs.Graph:
    """Import a graph whose nodes are sorted. `weights` holds initializers, which it may list as inputs."""
    tensors: dict[str, gs.Tensor] = {name: gs.Constant(name, value) for name, value in weights.items()}
    tensors |= {tensor.name: gs.Constant(tensor.name, numpy_helper.to_array(tensor)) for tensor in proto.initializer}
    inputs = [_variable(info) for info in proto.input if info.name not in tensors]
    tensors |= {tensor.name: tensor for tensor in inputs}
    declared = {info.name: info for info in (*proto.value_info, *proto.output)}
    nodes = []
    for node in proto.node:
        attrs = {attribute.name: attribute_value(attribute) for attribute in node.attribute}
        if captures := captured(node):
            attrs[CAPTURES] = captures
        reads = [tensors[name] if name else gs.Variable.empty() for name in (*node.input, *captures)]
        writes = [_variable(declared[name]) if name in declared else gs.Variable(name) for name in node.output]
        tensors |= {tensor.name: tensor for tensor in writes}
        domain = "" if node.domain == "ai.onnx" else node.domain
        nodes.append(gs.Node(node.op_type, node.name, attrs, reads, writes, domain))
    return gs.Graph(nodes, inputs, [tensors[info.name] for info in proto.output], name=proto.name)


def node_to_proto(node: gs.Node, inputs: Sequence[str], outputs: Sequence[str]) -> onnx.NodeProto:
    """Convert a node, with these names for its inputs and outputs."""
    captures = node.attrs.get(CAPTURES, [])
    own = len(inputs) - len(captures)
    proto = onnx.NodeProto(op_type=node.op, name=node.name, input=inputs[:own], output=outputs)
    if node.domain:
        proto.domain = node.domain
    proto.attribute.extend(_attribute(name, value) for name, value in node.attrs.items() if name != CAPTURES)
    if captures:
        _rename_captures(proto, dict(zip(captures, inputs[own:])))
    return proto


def to_proto(graph: gs.Graph, output_names: Sequence[str], into: onnx.GraphProto) -> dict[str, np.ndarray]:
    """Write the nodes and initializers to `into`. Large weights get no data there, and are returned by name.

    The outputs are named `output_names`, and every other tensor gets a unique name.
    """
    names = IdentityMap((tensor, tensor.name) for tensor in graph.inputs)
    taken = {*names.values(), *output_names}
    for tensor, name in zip(graph.outputs, output_names):
        names.setdefault(tensor, name)
    written, weights = IdentitySet[gs.Constant](), {}

    def name_of(tensor: gs.Tensor) -> str:
        if tensor.name and tensor not in names:
            name = tensor.name
            while name in taken:
                name += "_"
            names[tensor] = name
            taken.add(name)
        if isinstance(tensor, gs.Constant) and tensor not in written:
            written.add(tensor)
            name, values = names[tensor], tensor.values
            if is_weight(values.dtype, values.size):
                weights[name] = values
                into.initializer.add(
                    name=name, data_type=helper.np_dtype_to_tensor_dtype(values.dtype), dims=values.shape
                )
            else:
                into.initializer.append(numpy_helper.from_array(values, name))
        return names.get(tensor, "")

    for node in graph.nodes:
        into.node.append(node_to_proto(node, [*map(name_of, node.inputs)], [*map(name_of, node.outputs)]))
    for tensor, name in zip(graph.outputs, output_names):
        if name_of(tensor) != name:
            into.node.append(helper.make_node("Identity", [name_of(tensor)], [name]))
    return weights


def _variable(info: onnx.ValueInfoProto) -> gs.Variable:
    declared = info.type.tensor_type
    try:
        dtype = helper.tensor_dtype_to_np_dtype(declared.elem_type) if declared.elem_type else None
    except KeyError:
        raise Error(f"tensor {info.name!r} has element type {declared.elem_type}, which ONNX does not define") from None
    dims = [dim.dim_value if dim.dim_value > 0 else dim.dim_param for dim in declared.shape.dim]
    return gs.Variable(info.name, dtype, dims if declared.HasField("shape") else None)


def attribute_value(attribute: onnx.AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    if isinstance(value, bytes) and value.isascii():
        return value.decode()
    return attribute if isinstance(value, list) and not value else value  # an empty list has no type of its own


def _attribute(name: str, value: Any) -> onnx.AttributeProto:
    if isinstance(value, gs.Constant):
        value = numpy_helper.from_array(value.values)
    return value if isinstance(value, onnx.AttributeProto) else helper.make_attribute(name, value)


def _rename_captures(node: onnx.NodeProto, names: Mapping[str, str]) -> None:
    for graph in subgraphs(node):
        for inner in graph.node:
            inner.input[:] = [names.get(name, name) for name in inner.input]
            _rename_captures(inner, names)
        for output in graph.output:
            output.name = names.get(output.name, output.name)
