"""Run a fused graph with any subset of its projections in 8 bits, without converting it for each subset."""

from collections.abc import Collection, Sequence

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from trtfuse.passes.ir.graph import Graph
from trtfuse.passes.ir.serde import is_weight
from trtfuse.passes.lower.quantize import Projection, Recipe
from trtfuse.plugins.ops.base import DOMAIN

from ..compiler.emit import export_taps
from ..onnx_model.cpu_runner import Arrays, GraphRunner
from ..onnx_model.light_model import LightModel


class MixedPrecisionRunner:
    """Each projection becomes an If between its two forms, on an input of its own."""

    def __init__(
        self, graph: Graph, source: LightModel, projections: Sequence[Projection], recipes: Sequence[Recipe]
    ) -> None:
        model = export_taps(graph, source, dict(zip((info.name for info in source.proto.graph.output), graph.outputs)))
        protos, functions = {node.name: node for node in model.proto.graph.node}, {}
        self._switches = [f"trtfuse.switch{index}" for index in range(len(projections))]
        for switch, projection, recipe in zip(self._switches, projections, recipes):
            model.proto.graph.input.append(helper.make_tensor_value_info(switch, TensorProto.BOOL, []))
            operands = recipe.operands(projection.weight.values)
            stored = {name: _store(model, f"{switch}.{name}", value) for name, value in operands.items()}
            for node in projection.nodes:
                op, proto = recipe.op(node), protos[node.name]
                functions[op.op_type] = op.function()
                inputs = op.bind(proto.input) | stored
                branches = {
                    "then_branch": _branch(f"{node.name}/8", op.op_type, [inputs[name] for name in op.inputs]),
                    "else_branch": _branch(f"{node.name}/32", proto.op_type, list(proto.input)),
                }
                proto.CopyFrom(helper.make_node("If", [switch], proto.output, node.name, **branches))
        model.proto.functions.extend(functions.values())
        self._runner = GraphRunner(model)

    def run(self, feed: Arrays, quantized: Collection[int]) -> dict[str, np.ndarray]:
        """`quantized` has indices of projections."""
        return self._runner.run({**feed, **{name: np.array(i in quantized) for i, name in enumerate(self._switches)}})


def _store(model: LightModel, name: str, value: np.ndarray) -> str:
    if is_weight(value.dtype, value.size):
        model.weights[name] = value
        code = helper.np_dtype_to_tensor_dtype(value.dtype)
        model.proto.graph.initializer.add(name=name, data_type=code, dims=value.shape)
    else:
        model.proto.graph.initializer.append(numpy_helper.from_array(value, name))
    return name


def _branch(name: str, op_type: str, inputs: list[str]) -> onnx.GraphProto:
    node, output = (
        helper.make_node(op_type, inputs, [name], name, domain=DOMAIN),
        helper.make_tensor_value_info(name, TensorProto.FLOAT, None),
    )
    return helper.make_graph([node], name, [], [output])
