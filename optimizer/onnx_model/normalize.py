"""Normalize a model before any pass sees it: nodes sorted and named, functions inlined, opset 23."""

import graphlib
from collections.abc import Sequence

import onnx
import onnx.inliner
import onnx.version_converter
import onnx_graphsurgeon as gs
from onnx import helper

from trtfuse.passes.ir.serde import HALF_TYPES, all_nodes, captured, from_proto
from trtfuse.plugins.ops.base import DOMAIN, OPSET

from ..errors import Error, Unsupported, one_line
from .light_model import LightModel


def import_graph(model: LightModel) -> gs.Graph:
    return from_proto(_to_dialect(model.weights_as_inputs()).graph, model.weights)


def _to_dialect(light: onnx.ModelProto) -> onnx.ModelProto:
    name_nodes(light.graph.node)
    sort_nodes(light.graph)
    _require_matching_types(light)
    foreign = [function for function in light.functions if function.domain != DOMAIN]
    del light.functions[:]
    try:
        if foreign:
            light.functions.extend(foreign)
            light = onnx.inliner.inline_local_functions(light, convert_version=True)
        light = _upgrade(light)
    except (RuntimeError, ValueError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise Error(f"cannot bring the model to opset {OPSET}: {one_line(error)}") from None
    name_nodes(light.graph.node)
    return light


def _require_matching_types(model: onnx.ModelProto) -> None:
    """Catch a clash between fp32 and half types, which the probes miss since they see only fp32."""
    if not any(info.type.tensor_type.elem_type in HALF_TYPES for info in model.graph.input):  # these include weights
        return
    graph = onnx.GraphProto(node=model.graph.node, input=model.graph.input, initializer=model.graph.initializer)
    try:
        onnx.shape_inference.infer_shapes(
            onnx.ModelProto(graph=graph, opset_import=model.opset_import, ir_version=model.ir_version), check_type=True
        )
    except onnx.shape_inference.InferenceError as error:
        if "inconsistent type" in str(error):
            raise Error(f"the export is at fault: {one_line(error)}; export it in fp32, and use --precision") from None


def name_nodes(nodes: Sequence[onnx.NodeProto]) -> None:
    taken = set()
    for index, node in enumerate(nodes):
        name = node.name or f"{node.op_type}_{index}"
        while name in taken:
            name += f"_{index}"
        node.name = name
        taken.add(name)


def sort_nodes(graph: onnx.GraphProto) -> None:
    nodes = list(graph.node)
    given = {"", *(value.name for value in (*graph.input, *graph.initializer))}
    writers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in given or writers.setdefault(name, index) != index:
                raise Error(f"the export is at fault: tensor {name!r} is written twice, once by node {node.name!r}")
    reads = [[name for name in (*node.input, *captured(node)) if name not in given] for node in nodes]
    wanted = [(f"node {node.name!r}", name) for node, names in zip(nodes, reads) for name in names]
    for reader, name in [*wanted, *(("the output list", v.name) for v in graph.output if v.name not in given)]:
        if name not in writers:
            raise Error(f"the export is at fault: {reader} reads {name!r}, which nothing writes")
    if all(writers[name] < index for index, names in enumerate(reads) for name in names):
        return
    sorter = graphlib.TopologicalSorter({index: [writers[name] for name in names] for index, names in enumerate(reads)})
    try:
        order = list(sorter.static_order())
    except graphlib.CycleError as cycle:
        raise Error(f"the export is at fault: node {nodes[cycle.args[1][0]].name!r} is part of a cycle") from None
    ordered = onnx.GraphProto(node=[nodes[index] for index in order])
    del graph.node[:]
    graph.node.extend(ordered.node)


def _upgrade(model: onnx.ModelProto) -> onnx.ModelProto:
    imports = [entry for entry in model.opset_import if entry.domain in ("", "ai.onnx")]
    version = imports[0].version if imports else OPSET
    standard = [node for node in all_nodes(model.graph.node) if node.domain in ("", "ai.onnx")]
    if version < OPSET:
        # ONNX Runtime writes some ops of its own, and some ahead of their opset, into the standard domain.
        # The converter stops at those, so they are moved to another domain while it runs.
        for node in standard:
            node.domain = "" if onnx.defs.has(node.op_type, version) else "unconverted"
        model.opset_import.add(domain="unconverted", version=1)
        model = onnx.version_converter.convert_version(model, OPSET)
        for node in all_nodes(model.graph.node):
            node.domain = "" if node.domain == "unconverted" else node.domain
    elif version > OPSET:
        for node in standard:
            _require_in_opset(node, version)
    return model


def _require_in_opset(node: onnx.NodeProto, version: int) -> None:
    """Accept a node from a later opset if it uses no op or attribute that opset 23 lacks."""
    if onnx.defs.has(node.op_type, OPSET):
        ours, theirs = (onnx.defs.get_schema(node.op_type, v) for v in (OPSET, version))
        for attribute in [a for a in node.attribute if a.name not in ours.attributes and a.name in theirs.attributes]:
            default = theirs.attributes[attribute.name].default_value
            if helper.get_attribute_value(default) == helper.get_attribute_value(attribute):
                node.attribute.remove(attribute)
        if all(a.name in ours.attributes for a in node.attribute) and len(node.input) <= ours.max_input:
            return
    raise Unsupported(f"{node.op_type} node {node.name!r} needs opset {version}; export at opset {OPSET} or lower")
