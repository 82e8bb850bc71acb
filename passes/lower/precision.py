"""Run the graph in fp16 or bf16. Inputs and outputs keep their types, and Casts appear only at a region's edges."""

import logging
from collections.abc import Iterable
from enum import Enum

import ml_dtypes
import numpy as np
import onnx_graphsurgeon as gs
from onnx import TensorProto

from trtfuse.plugins.ops.base import FusedOp
from trtfuse.plugins.ops.catalog import fused_op

from ..ir.declined import Declined
from ..ir.graph import Graph, origin
from ..ir.identity import IdentityMap, IdentitySet
from ..ir.traversal import LAYOUTS, ancestors, producer
from .exact_numbers import nodes_on_exact_numbers
from .long_sums import LongSum, long_sum_of, sum_in_fp16

logger = logging.getLogger(__name__)

DTYPES = {"fp32": np.dtype(np.float32), "fp16": np.dtype(np.float16), "bf16": np.dtype(ml_dtypes.bfloat16)}


def _stored_choices(glue: gs.Tensor) -> list[np.ndarray]:
    """The stored floats that the tensor's elements are picked from. The probes may not have picked them all."""
    nodes = ancestors([glue], stop=lambda tensor: producer(tensor, *LAYOUTS, "Concat", "Expand", "Where") is None)
    stored = (tensor.values for node in nodes for tensor in node.inputs if isinstance(tensor, gs.Constant))
    return [values for values in stored if values.dtype.kind == "f"]


class Policy(Enum):
    HALF = "half"
    FOLLOW = "half where its activations already are"
    FP32 = "fp32"


# For standard ops. One that is not listed, such as a reduction, a power or a lone softmax, stays in fp32.
# A fused op states its own policy, in `FusedOp.half_inputs`.
POLICY = {
    **dict.fromkeys(("Conv", "LayerNormalization", "MatMul", "RMSNormalization"), Policy.HALF),
    **dict.fromkeys(("Add", "Div", "Mul", "Neg", "Sub", "Where"), Policy.FOLLOW),
    **dict.fromkeys(("Gelu", "Relu", "Sigmoid", "Tanh"), Policy.FOLLOW),
    **dict.fromkeys((*LAYOUTS, "Concat", "Expand", "Pad", "RotaryEmbedding", "Tile"), Policy.FOLLOW),
}


def policy_of(node: gs.Node) -> Policy:
    if fused_op(node.domain, node.op):
        return Policy.HALF
    return Policy.FP32 if node.domain else POLICY.get(node.op, Policy.FP32)


def set_precision(graph: Graph, precision: str, wide: Iterable[gs.Tensor] = (), kept: Iterable[gs.Node] = ()) -> None:
    """The tensors in `wide` stay in fp32, and the nodes in `kept` compute in fp32."""
    in_fp32 = IdentitySet([*kept, *nodes_on_exact_numbers(graph)])
    _Narrowing(graph, DTYPES[precision], IdentitySet(wide), in_fp32).run()


class _Narrowing:
    def __init__(self, graph: Graph, half: np.dtype, wide: IdentitySet[gs.Tensor], kept: IdentitySet[gs.Node]) -> None:
        self.graph, self.half, self.wide, self.kept = graph, half, wide, kept
        self.halves: IdentityMap[gs.Tensor, gs.Tensor] = IdentityMap()  # from an fp32 tensor to its half form

    def run(self) -> None:
        graph, swaps = self.graph, []
        for node in graph.nodes():
            graph.scope = node.name
            try:
                places = self._places(node)
            except Declined as declined:  # types are unknown after a custom op
                logger.debug("%s node %r stays in fp32: %s", node.op, origin(node.name), declined)
                continue
            if not places:
                continue
            inputs = [self._narrow(tensor) if i in places else tensor for i, tensor in enumerate(node.inputs)]
            if found := self._long_sum(node):  # its result has no half form, so what follows it stays in fp32
                swaps.append((node.outputs[0], sum_in_fp16(graph, node, found, inputs)))
                continue
            for old, new in zip(node.outputs, graph.clone(node, inputs)):
                graph.inherit(old, new)
                if graph.dtype(new) == self.half:
                    self.halves[old] = new
                    new = graph.add("Cast", new, to=TensorProto.FLOAT)
                swaps.append((old, new))
        for old, new in swaps:
            graph.replace(old, new)
        graph.rewrite(graph.nodes("Cast"), self._drop_round_trip)

    def _places(self, node: gs.Node) -> list[int]:
        """The indices of the inputs to convert to half precision. There are none if the node stays in fp32."""
        graph, op, policy = self.graph, fused_op(node.domain, node.op), policy_of(node)
        if policy is Policy.FP32 or node in self.kept or not graph.is_activation(node.outputs[0]):
            return []
        floats = {i: t for i, t in enumerate(node.inputs) if t.name and graph.dtype(t) == np.float32}
        if op is not None:
            return self._fused_places(node, op, list(floats))
        if (found := self._long_sum(node)) and found.is_unscaled and self._is_half(found.values):
            return list(floats)  # however large the sum is
        if not all(map(self._fits, (*floats.values(), *node.outputs))):
            return []
        if len(node.outputs) > 1 and node.op != "Split":  # such as a norm that also returns its statistics
            return []
        if policy is Policy.HALF:
            return list(floats)
        activations = [self._is_half(tensor) for tensor in floats.values() if graph.is_activation(tensor)]
        return list(floats) if activations and all(activations) else []

    def _long_sum(self, node: gs.Node) -> LongSum | None:
        return long_sum_of(self.graph, node) if self.half == np.float16 else None  # bf16 has fp32's range

    def _fused_places(self, node: gs.Node, op: FusedOp, floats: list[int]) -> list[int]:
        tensors = op.bind(node.inputs) | dict(zip(op.outputs, node.outputs))
        chosen = op.half_inputs(
            [op.inputs[index] for index in floats],
            fits=lambda name: self._fits(tensors[name]),
            is_half=lambda name: self._is_half(tensors[name]),
        )
        return [op.inputs.index(name) for name in chosen]

    def _is_half(self, tensor: gs.Tensor) -> bool:
        cast = producer(tensor, "Cast")
        return tensor in self.halves or (cast is not None and self.graph.dtype(cast.inputs[0]) == self.half)

    def _fits(self, tensor: gs.Tensor) -> bool:
        """Whether the tensor's values are within the range of the half type."""
        if tensor in self.wide:
            return False
        if self.graph.is_activation(tensor):
            return True
        limits = ml_dtypes.finfo(self.half)
        if not isinstance(tensor, gs.Constant):  # a mask's fill may be the lowest float, which even bf16 rounds to -inf
            if not all(abs(probe.value(tensor)).max(initial=0) <= limits.max for probe in self.graph.probes[:-1]):
                return False
            return all(abs(x).max(initial=0) <= limits.max for x in _stored_choices(tensor))
        values = tensor.values
        largest = max(values.max(initial=0), -values.min(initial=0))
        is_lost = values.size == 1 and 0 < largest < limits.smallest_normal  # an epsilon
        return bool(largest <= limits.max) and not is_lost

    def _narrow(self, tensor: gs.Tensor) -> gs.Tensor:
        if tensor not in self.halves:
            if (node := producer(tensor, "DequantizeLinear")) is not None and self._has_half_scale(node):
                return self._dequantized_in_half(node)
            if not isinstance(tensor, gs.Constant):
                return self.graph.cast(tensor, self.half)
            self.halves[tensor] = self.graph.constant(tensor.values.astype(self.half), name=tensor.name)
        return self.halves[tensor]

    def _has_half_scale(self, node: gs.Node) -> bool:
        scale = node.inputs[1]
        return isinstance(scale, gs.Constant) and "output_dtype" not in node.attrs and self._fits(scale)

    def _dequantized_in_half(self, dequantize: gs.Node) -> gs.Tensor:
        """A Cast between a DequantizeLinear and its product would keep TensorRT from computing that in 8 bits."""
        codes, scale, *zero = dequantize.inputs
        quantize = producer(codes, "QuantizeLinear")
        is_pair = quantize is not None and quantize.inputs[1] is scale and self.graph.is_activation(codes)
        if quantize and is_pair and self._fits(quantize.inputs[0]):
            (codes,) = self.graph.clone(quantize, [*map(self._narrow, quantize.inputs[:2]), *quantize.inputs[2:]])
        return self.graph.clone(dequantize, [codes, self._narrow(scale), *zero])[0]

    def _drop_round_trip(self, graph: Graph, cast: gs.Node) -> None:
        """x -> fp32 -> half  becomes  x -> half. It occurs at half inputs and outputs, and in masks."""
        up = producer(cast.inputs[0], "Cast")
        if up is None or up.attrs["to"] != TensorProto.FLOAT or graph.dtype(cast.outputs[0]).itemsize != 2:
            return
        x = up.inputs[0]
        graph.replace(
            cast.outputs[0], x if graph.dtype(x) == graph.dtype(cast.outputs[0]) else graph.clone(cast, [x])[0]
        )
