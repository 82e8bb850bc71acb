"""What a model does in 8 bits, and the same model without the rounding of its activations."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import onnx
import onnx.inliner
from onnx import TensorProto, helper, numpy_helper

from trtfuse.passes.ir.serde import all_nodes

from .light_model import LightModel
from .normalize import sort_nodes

_QUANTIZE = ("QuantizeLinear", "DynamicQuantizeLinear")
_INTEGER_OPS = ("DynamicQuantize", "QLinear", "MatMulInteger", "ConvInteger", "QAttention", "QGemm", "QEmbedLayer")


def _every_node(model: LightModel) -> list[onnx.NodeProto]:
    proto = model.proto
    return list(all_nodes([*proto.graph.node, *(node for function in proto.functions for node in function.node)]))


def is_quantized(model: LightModel) -> bool:
    return any(node.op_type.startswith(("DequantizeLinear", *_INTEGER_OPS)) for node in _every_node(model))


def uses_fp8(model: LightModel) -> bool:
    stored = [*model.proto.graph.initializer, *(a.t for node in _every_node(model) for a in node.attribute)]
    return any(tensor.data_type == TensorProto.FLOAT8E4M3FN for tensor in stored)


def integer_op(model: LightModel) -> onnx.NodeProto | None:
    """The first node that computes on integers, as ONNX Runtime's dynamic quantization does."""
    return next((node for node in _every_node(model) if node.op_type.startswith(_INTEGER_OPS)), None)


class Quantizers:
    """The nodes of a model that round an activation. A weight that the graph itself quantizes is not one."""

    def __init__(self, model: LightModel) -> None:
        self._model = model

    @cached_property
    def _inlined(self) -> onnx.ModelProto:
        light = self._model.weights_as_inputs()
        light = onnx.inliner.inline_local_functions(light, convert_version=True) if light.functions else light
        sort_nodes(light.graph)
        return light

    @cached_property
    def nodes(self) -> list[onnx.NodeProto]:
        if not any(node.op_type in _QUANTIZE for node in _every_node(self._model)):
            return []
        computed, found = {info.name for info in self._model.inputs}, []
        for node in self._inlined.graph.node:
            if computed.intersection(node.input):
                computed.update(node.output)
                found += [node] if node.op_type in _QUANTIZE else []
        return found

    @cached_property
    def _small(self) -> dict[str, np.ndarray]:
        """The stored tensors that are small enough to be scales or zero points."""
        graph = self._inlined.graph
        tensors = {tensor.name: tensor for tensor in graph.initializer}
        for node in graph.node:
            if node.op_type == "Constant" and node.attribute[0].HasField("t"):
                tensors[node.output[0]] = node.attribute[0].t
            elif node.op_type == "Identity" and node.input[0] in tensors:
                tensors[node.output[0]] = tensors[node.input[0]]
        return {name: numpy_helper.to_array(tensor) for name, tensor in tensors.items() if np.prod(tensor.dims) <= 1}

    def scales(self) -> list[tuple[str, float]]:
        """For each that has one stored scale: the tensor that it rounds, and that scale."""
        static = (node for node in self.nodes if node.op_type == "QuantizeLinear" and node.input[1] in self._small)
        return [(node.input[0], float(self._small[node.input[1]].item())) for node in static]

    def with_zero_point(self) -> onnx.NodeProto | None:
        """The first whose codes are unsigned, or not centred on 0."""
        for node in self.nodes:
            zero = self._small.get(node.input[2]) if len(node.input) > 2 else None
            is_unsigned = len(node.input) < 3 and all(attribute.name != "output_dtype" for attribute in node.attribute)
            if is_unsigned or (zero is not None and (zero.dtype.kind == "u" or zero.astype(np.float32).any())):
                return node
        return None

    def without_rounding(self) -> LightModel:
        """Weights keep their 8 bits. A DQ whose scale is not that of its Q still multiplies by their ratio."""
        if not self.nodes:
            return self._model
        proto, make = onnx.ModelProto(), helper.make_node
        proto.CopyFrom(self._inlined)
        rounding = {node.output[0] for node in self.nodes}
        scale_of: dict[str, str] = {}  # for each tensor that held codes, and now holds the values themselves
        nodes: list[onnx.NodeProto] = []
        for node in self._inlined.graph.node:
            first, out = next(iter(node.input), ""), node.output[0]
            if out in rounding:
                scale_of[out] = node.input[1] if node.op_type == "QuantizeLinear" else node.output[1]
                nodes.append(make("Identity", [first], [out]))
                if node.op_type == "DynamicQuantizeLinear":
                    one = numpy_helper.from_array(np.ones((), np.float32))
                    nodes.append(make("Constant", [], [node.output[1]], value=one))
            elif first in scale_of and node.op_type == "DequantizeLinear":
                if node.input[1] == scale_of[first]:
                    nodes.append(make("Identity", [first], [out]))
                else:
                    nodes.append(make("Div", [node.input[1], scale_of[first]], [f"{out}/ratio"]))
                    nodes.append(make("Mul", [first, f"{out}/ratio"], [out]))
            elif first in scale_of and node.op_type == "MatMulInteger":
                nodes += _float_product(node)
            else:
                nodes.append(node)
                scale_of |= dict.fromkeys(node.output, scale_of[first]) if first in scale_of else {}
        del proto.graph.node[:], proto.graph.value_info[:], proto.graph.input[:]
        proto.graph.node.extend(nodes)
        proto.graph.input.extend(self._model.inputs)
        proto.graph.initializer.extend(t for t in self._model.proto.graph.initializer if t.name in self._model.weights)
        return replace(self._model, proto=proto)


def _float_product(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    """MatMulInteger, for a first operand that is in fp32 and has no zero point."""
    (x, codes, _, zero), out, make = [*node.input, "", ""][:4], node.output[0], helper.make_node
    nodes = [make("Cast", [codes], [f"{out}/codes"], to=TensorProto.FLOAT)]
    if zero:
        nodes.append(make("Cast", [zero], [f"{out}/zero"], to=TensorProto.FLOAT))
        nodes.append(make("Sub", [f"{out}/codes", f"{out}/zero"], [f"{out}/centred"]))
    return [*nodes, make("MatMul", [x, nodes[-1].output[0]], [out])]
