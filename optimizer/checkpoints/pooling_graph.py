"""Append a pooling head to an encoder's graph, in the graph's own opset, and make it the only output."""

from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from trtfuse.passes.ir.serde import all_nodes
from trtfuse.passes.ir.signature import Padding

from ..errors import Error, Unsupported
from ..onnx_model.light_model import LightModel
from .pooling_modules import Dense, Head, LayerNorm, Normalize, Step

EMBEDDING = "sentence_embedding"
_OLDEST_OPSET = 11  # it has CumSum
_AXES_ARE_INPUTS_FROM = {"ReduceSum": 13, "ReduceMax": 18, "ReduceL2": 18, "ReduceMean": 18}


def with_head(model: LightModel, head: Head, states: str, order: list[int], width: int, padding: Padding) -> LightModel:
    """`states` is the output to pool, and `order` its permutation to [batch, seq, width]."""
    proto = onnx.ModelProto()
    proto.CopyFrom(model.proto)
    for node in all_nodes(proto.graph.node):  # an export may have a head of its own
        for names in (node.input, node.output):
            names[:] = [f"{name}.unused" if name == EMBEDDING else name for name in names]
    graph = _Builder(proto)
    x = graph.add("Cast", states, to=TensorProto.FLOAT)
    x = x if order == [0, 1, 2] else graph.add("Transpose", x, perm=order)
    pooled = [graph.pool(mode, x, padding) for mode in head.modes]
    y, width = pooled[0] if len(pooled) == 1 else graph.add("Concat", *pooled, axis=1), width * len(pooled)
    for step in head.steps:
        y, width = graph.step(step, y, width)
    proto.graph.node.append(helper.make_node("Identity", [y], [EMBEDDING], "pooling/output"))
    declared = next(info for info in proto.graph.output if info.name == states).type.tensor_type.shape.dim
    batch = (declared[order[0]].dim_param or declared[order[0]].dim_value or None) if declared else None
    del proto.graph.output[:]
    proto.graph.output.append(helper.make_tensor_value_info(EMBEDDING, TensorProto.FLOAT, [batch, width]))
    return replace(model, proto=proto)


class _Builder:
    def __init__(self, proto: onnx.ModelProto) -> None:
        self._graph = proto.graph
        self._opset = max(entry.version for entry in proto.opset_import if entry.domain in ("", "ai.onnx"))
        if self._opset < _OLDEST_OPSET:
            raise Unsupported(f"pooling needs opset {_OLDEST_OPSET} or later, and the model has {self._opset}")

    def add(self, op: str, *inputs: Any, **attributes: Any) -> str:
        """An input is a tensor's name, a float, a list of int64, or an array."""
        name = f"pooling/{op}_{len(self._graph.node)}"
        names = [x if isinstance(x, str) else self._constant(x, f"{name}.{i}") for i, x in enumerate(inputs)]
        self._graph.node.append(helper.make_node(op, names, [f"{name}_output"], name, **attributes))
        return f"{name}_output"

    def _constant(self, value: Any, name: str) -> str:
        dtype = np.float32 if isinstance(value, float) else np.int64 if isinstance(value, int | list) else None
        self._graph.initializer.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def _reduce(self, op: str, x: str, keepdims: int = 0) -> str:
        """Along axis 1."""
        if self._opset >= _AXES_ARE_INPUTS_FROM[op]:
            return self.add(op, x, [1], keepdims=keepdims)
        return self.add(op, x, axes=[1], keepdims=keepdims)

    def pool(self, mode: str, x: str, padding: Padding) -> str:
        """[batch, seq, width] to [batch, width]."""
        add = self.add
        if mode == "cls":
            return add("Gather", x, 0, axis=1)
        marked = add("Equal", add("Cast", padding.input, to=TensorProto.INT64), padding.value)
        is_real = add("Reshape", marked if padding.inverted else add("Not", marked), [0, -1, 1])
        if mode == "max":
            return self._reduce("ReduceMax", add("Where", is_real, x, -3e38))
        weights = real = add("Cast", is_real, to=TensorProto.FLOAT)
        if mode == "weighted_mean":
            weights = add("Mul", add("CumSum", real, 1), real)
        if mode == "last":  # the real token that has no other after it, on whichever side the padding is
            count, total = add("CumSum", real, 1), self._reduce("ReduceSum", real, keepdims=1)
            is_last = add("And", is_real, add("Equal", count, total))
            return self._reduce("ReduceSum", add("Mul", x, add("Cast", is_last, to=TensorProto.FLOAT)))
        total = add("Max", self._reduce("ReduceSum", weights), 1e-9)
        divisor = add("Sqrt", total) if mode == "sqrt_mean" else total
        return add("Div", self._reduce("ReduceSum", add("Mul", x, weights)), divisor)

    def step(self, step: Step, x: str, width: int) -> tuple[str, int]:
        """One module on [batch, width]. Returns its output and that one's width."""
        add = self.add
        if isinstance(step, Normalize):
            return add("Div", x, add("Max", self._reduce("ReduceL2", x, keepdims=1), 1e-12)), width
        if isinstance(step, LayerNorm):
            _require_width("LayerNorm", len(step.gamma), width)
            centred = add("Sub", x, self._reduce("ReduceMean", x, keepdims=1))
            variance = self._reduce("ReduceMean", add("Mul", centred, centred), keepdims=1)
            normed = add("Div", centred, add("Sqrt", add("Add", variance, 1e-5)))
            return add("Add", add("Mul", normed, step.gamma), step.beta), width
        if isinstance(step, Dense):
            _require_width("Dense", len(step.weight), width)
            product = add("MatMul", x, step.weight)
            z = product if step.bias is None else add("Add", product, step.bias)
            return self._activation(step.activation, z), step.weight.shape[1]
        return add("Slice", x, [0], [step.width], [1]), min(width, step.width)

    def _activation(self, name: str, z: str) -> str:
        add = self.add
        if name == "GELU":
            return add("Mul", add("Mul", z, 0.5), add("Add", add("Erf", add("Div", z, 2**0.5)), 1.0))
        if name == "SiLU":
            return add("Mul", z, add("Sigmoid", z))
        return add(name.capitalize(), z)


def _require_width(module: str, takes: int, width: int) -> None:
    if takes != width:
        raise Error(f"the repository's {module} module takes a width of {takes}, and what comes before it has {width}")
