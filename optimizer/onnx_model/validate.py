"""Refuse a model that is malformed or far too large, before any work is done on it."""

import functools
import graphlib
import math
from collections.abc import Iterator, Sequence

import onnx
from onnx import helper

from trtfuse.passes.ir.serde import subgraphs
from trtfuse.plugins.ops.base import DOMAIN

from ..errors import Error, Unsupported, one_line

MAX_NODES = 200_000  # with functions inlined
MAX_NESTING = 16  # of subgraphs, and of function calls
MAX_INPUT_ELEMENTS = 1 << 28  # in an input's static axes
_VARIADIC = ("Concat", "Einsum", "Max", "Mean", "Min", "Sum")  # ONNX's checker lets their inputs be left out


def require_sane(model: onnx.ModelProto) -> None:
    functions = {(function.domain, function.name): function for function in model.functions}
    calls = {key: [(node.domain, node.op_type) for node in _nodes(f.node)] for key, f in functions.items()}
    sizes: dict[tuple[str, str], int] = {}
    depths: dict[tuple[str, str], int] = {}
    try:
        for key in graphlib.TopologicalSorter(calls).static_order():
            sizes[key] = sum(sizes[inner] for inner in calls[key]) if key in calls and key[0] != DOMAIN else 1
            depths[key] = max((1 + depths[inner] for inner in calls.get(key, ())), default=0)
    except graphlib.CycleError as cycle:
        raise _faulty(f"function {cycle.args[1][0][1]!r} calls itself") from None
    if max(depths.values(), default=0) > MAX_NESTING:
        raise Unsupported(f"the model nests functions more than {MAX_NESTING} deep, which is the limit; inline them")
    count = sum(sizes.get((node.domain, node.op_type), 1) for node in _nodes(model.graph.node))
    if count > MAX_NODES:
        raise Unsupported(f"the model has {count} nodes, and the limit is {MAX_NODES}; export it in parts")

    graph = model.graph
    texts = [model.producer_name, model.producer_version, model.domain, model.doc_string, graph.name, graph.doc_string]
    texts += [named.name for named in (*graph.input, *graph.output, *graph.initializer)]
    if not all(isinstance(text, str) for text in texts):
        raise _faulty("a name or a description in it is not UTF-8")
    stored = {tensor.name for tensor in model.graph.initializer}
    for info in model.graph.input:
        dims = [dim.dim_value for dim in info.type.tensor_type.shape.dim if dim.dim_value > 0]
        if info.name not in stored and math.prod(dims) > MAX_INPUT_ELEMENTS:
            raise _faulty(f"input {info.name!r} declares sizes {dims}, and the limit is {MAX_INPUT_ELEMENTS} elements")
    for kind, infos in (("inputs", model.graph.input), ("initializers", model.graph.initializer)):
        if len({info.name for info in infos} - {""}) < len(infos):
            raise _faulty(f"its {kind} do not all have distinct names")
    _require_valid_nodes(model)


def _nodes(nodes: Sequence[onnx.NodeProto], depth: int = 0) -> Iterator[onnx.NodeProto]:
    if depth > MAX_NESTING:
        raise Unsupported(f"the model nests subgraphs more than {MAX_NESTING} deep, which is the limit; flatten them")
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from _nodes(graph.node, depth + 1)


def _require_valid_nodes(model: onnx.ModelProto) -> None:
    """Check each standard node against its schema, so that passes can rely on it."""
    version = next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), 0)
    if not 0 <= version <= onnx.defs.onnx_opset_version():
        raise Unsupported(f"the model has opset {version}, which the onnx package here does not know; upgrade onnx")
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": version}
    has_schema = functools.cache(lambda op_type: onnx.defs.has(op_type, version))
    for node in model.graph.node:
        texts = (node.name, node.op_type, node.domain, *node.input, *node.output, *(a.name for a in node.attribute))
        if not all(isinstance(text, str) for text in texts):
            raise _faulty(f"a name in node {node.name!r} is not UTF-8")
        if not node.op_type or not any(node.output):
            raise _faulty(f"node {node.name!r} has no op type or no output")
        holds_data = any(a.HasField("t") or a.HasField("g") for a in node.attribute)  # which may be external
        if not node.domain and has_schema(node.op_type) and not holds_data:
            try:
                onnx.checker.check_node(node, context)
            except onnx.checker.ValidationError as error:
                raise _faulty(f"{node.op_type} node {node.name!r} is invalid: {one_line(error, 200)}") from None
        if not node.domain and node.op_type in _VARIADIC and not all(node.input):  # ONNX Runtime would crash
            raise _faulty(f"{node.op_type} node {node.name!r} leaves an input out")
        if node.op_type == "Cast" and any(
            a.name == "to" and a.i not in helper.get_all_tensor_dtypes() for a in node.attribute
        ):
            raise _faulty(f"Cast node {node.name!r} casts to a type that ONNX does not have")


def _faulty(fault: str) -> Error:
    return Error(f"the export is at fault: {fault}; export it again")
