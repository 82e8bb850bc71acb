"""Run one node on NumPy arrays, or infer its output shapes. Nodes that differ only in names share the work."""

import math
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from trtfuse.plugins.ops.base import OPSET, Operand
from trtfuse.plugins.ops.catalog import fused_op

from .serde import node_to_proto

_erf = np.frompyfunc(math.erf, 1, 1)

NamedOperand = tuple[tuple[int | str, ...], str]  # a shape, with a name for each dynamic size, and a type


class Erf(OpRun):
    """Replaces ONNX's reference Erf, which rounds to fp32. That is too coarse to tell activations apart."""

    def _run(self, x: np.ndarray) -> tuple[np.ndarray]:
        return (np.asarray(_erf(x), np.float64).astype(x.dtype),)


class Gelu(OpRun):
    """Replaces ONNX's reference Gelu, which cannot be loaded before its input's type is known."""

    def _run(self, x: np.ndarray, approximate: str = "none") -> tuple[np.ndarray]:
        z = x.astype(np.float64)
        tanh = approximate == "tanh"
        curve = np.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z**3)) if tanh else _erf(z / math.sqrt(2))
        return ((0.5 * z * (1 + np.asarray(curve, np.float64))).astype(x.dtype),)


def evaluator(proto: Any) -> Any:
    """ONNX's NumPy evaluator for a model without local functions, or for a function."""
    return ReferenceEvaluator(proto, new_ops=[Erf, Gelu])


def operation_key(node: gs.Node) -> Hashable:
    """A key that is equal for two nodes if they compute the same function of their inputs."""
    attrs = tuple((name, _frozen(value)) for name, value in sorted(node.attrs.items()))
    return node.domain or "", node.op, attrs, tuple(bool(t.name) for t in node.inputs), len(node.outputs)


def _frozen(value: Any) -> Hashable:
    if isinstance(value, list | tuple):
        return tuple(map(_frozen, value))
    if isinstance(value, gs.Constant):
        value = numpy_helper.from_array(value.values)
    return value.SerializeToString() if hasattr(value, "SerializeToString") else repr(value)


class Operation:
    """The function that a node computes, apart from the names in it. An omitted input is passed as None."""

    def __init__(self, node: gs.Node) -> None:
        self.inputs = [f"trtfuse.in{i}" if tensor.name else "" for i, tensor in enumerate(node.inputs)]
        self.proto = node_to_proto(node, self.inputs, [f"trtfuse.out{i}" for i in range(len(node.outputs))])
        self.fused = fused_op(node.domain, node.op)
        self.attrs = dict(node.attrs)
        self._inferred: dict[Hashable, list[onnx.TypeProto | None]] = {}
        self._static: dict[Hashable, list[Operand] | None] = {}

    @cached_property
    def is_known(self) -> bool:
        return bool(self.fused) or onnx.defs.has(self.proto.op_type, OPSET, self.proto.domain)

    @cached_property
    def _evaluator(self) -> ReferenceEvaluator:
        if self.fused is None:
            names = [name for name in self.inputs if name]
            opsets = [helper.make_opsetid(self.proto.domain, OPSET)]
            return evaluator(helper.make_function("node", "node", names, self.proto.output, [self.proto], opsets))
        function = onnx.FunctionProto()
        function.CopyFrom(self.fused.function())
        for attribute in (a for node in function.node for a in node.attribute if a.ref_attr_name):
            attribute.CopyFrom(helper.make_attribute(attribute.name, self.attrs[attribute.ref_attr_name]))
        del function.attribute[:]
        return evaluator(function)

    def run(self, arrays: Sequence[np.ndarray | None]) -> list[Any]:
        """Compute the outputs. Each is an array, or a list of arrays for an ONNX sequence."""
        given = [array for array in arrays if array is not None]
        with np.errstate(all="ignore"):
            results = self._evaluator.run(None, dict(zip(self._evaluator.input_names, given)), attributes={})
        return [result if isinstance(result, list) else np.asarray(result) for result in results]

    def infer(self, inputs: Sequence[Operand | None], data: Sequence[np.ndarray | None]) -> list[Operand] | None:
        """Infer the output shapes from the input shapes and the small values in `data`, or return None."""
        if self.fused:
            return self.fused.results([operand for operand in inputs if operand], self.attrs)
        key = _key(inputs, data)
        if key not in self._static:
            inferred = self._infer([(x.shape, x.dtype) if x else None for x in inputs], data)
            results = [_static(found) for found in inferred]
            self._static[key] = [result for result in results if result] if all(results) else None
        return self._static[key]

    def infer_named(
        self, inputs: Sequence[NamedOperand | None], data: Sequence[np.ndarray | None]
    ) -> list[onnx.TypeProto | None]:
        """Like `infer`, for a standard op and for shapes with dynamic sizes."""
        key = _key(inputs, data)
        if key not in self._inferred:
            try:
                self._inferred[key] = self._infer(inputs, data)
            except onnx.shape_inference.InferenceError:
                self._inferred[key] = []
        return self._inferred[key]

    def _infer(
        self, inputs: Sequence[NamedOperand | None], data: Sequence[np.ndarray | None]
    ) -> list[onnx.TypeProto | None]:
        schema = onnx.defs.get_schema(self.proto.op_type, OPSET, self.proto.domain)
        if any(a.type in (a.GRAPH, a.GRAPHS) for a in self.proto.attribute):
            return [None] * len(self.proto.output)
        types = {
            name: helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(np.dtype(x[1])), x[0])
            for name, x in zip(self.inputs, inputs)
            if x
        }
        known = {name: numpy_helper.from_array(value) for name, value in zip(self.inputs, data) if value is not None}
        opsets = [helper.make_opsetid("", OPSET)]
        found = onnx.shape_inference.infer_node_outputs(schema, self.proto, types, known, opset_imports=opsets)
        return [found.get(name) for name in self.proto.output]


def _key(inputs: Sequence[Hashable], data: Sequence[np.ndarray | None]) -> Hashable:
    return *inputs, *(None if value is None else value.tobytes() for value in data)


def _static(inferred: onnx.TypeProto | None) -> Operand | None:
    found = inferred and inferred.tensor_type
    if not (found and found.HasField("shape") and all(dim.HasField("dim_value") for dim in found.shape.dim)):
        return None
    return Operand(
        tuple(dim.dim_value for dim in found.shape.dim), helper.tensor_dtype_to_np_dtype(found.elem_type).name
    )


class Operations:
    """A cache of `Operation`s, which lives as long as one graph."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Operation] = {}

    def of(self, node: gs.Node) -> Operation:
        key = operation_key(node)
        if key not in self._known:
            self._known[key] = Operation(node)
        return self._known[key]
