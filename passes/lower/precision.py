"""Run the graph in fp16 or bf16. Inputs and outputs keep their types, and Casts stand only where a region ends."""

from collections.abc import Collection
from enum import Enum

import ml_dtypes
import numpy as np
import onnx_graphsurgeon as gs
from onnx import TensorProto

from trtfuse.plugins.ops.catalog import fused_op
from trtfuse.plugins.ops.norm_base import NormOp

from ..ir.declined import Declined
from ..ir.graph import Graph
from ..ir.traversal import LAYOUTS, producer

DTYPES = {"fp32": np.dtype(np.float32), "fp16": np.dtype(np.float16), "bf16": np.dtype(ml_dtypes.bfloat16)}


class Policy(Enum):
    HALF = "half"
    FOLLOW = "half where its activations already are"
    FP32 = "fp32"


# By op or fused family. Norms and attention take their statistics and softmax in fp32 inside. An op that is not
# here, such as a reduction, a power or a softmax of its own, stays in fp32.
POLICY = {
    **dict.fromkeys(("EmbedNorm", "FullyConnected", "FusedAttention", "SkipNorm"), Policy.HALF),
    **dict.fromkeys(("Conv", "LayerNormalization", "MatMul", "RMSNormalization"), Policy.HALF),
    **dict.fromkeys(("Add", "Div", "Mul", "Neg", "Sub", "Where"), Policy.FOLLOW),
    **dict.fromkeys(("Gelu", "Relu", "Sigmoid", "Tanh"), Policy.FOLLOW),
    **dict.fromkeys((*LAYOUTS, "Concat", "Expand", "Pad", "RotaryEmbedding", "Tile"), Policy.FOLLOW),
}
_FP32_INPUTS = ("bias", "relative")  # of attention, where a fill is out of fp16's range


def policy_of(node: gs.Node) -> Policy:
    op = fused_op(node.domain, node.op)
    return POLICY.get(op.family if op else "" if node.domain else node.op, Policy.FP32)


def set_precision(graph: Graph, precision: str, wide: Collection[int] = (), kept: Collection[int] = ()) -> None:
    """By their ids, the tensors in `wide` stay in fp32, and the nodes in `kept` compute in it."""
    _Narrowing(graph, DTYPES[precision], wide, kept).run()


class _Narrowing:
    def __init__(self, graph: Graph, half: np.dtype, wide: Collection[int], kept: Collection[int]) -> None:
        self.graph, self.half, self.wide, self.kept = graph, half, wide, kept
        self.halves: dict[int, tuple[gs.Tensor, gs.Tensor]] = {}  # by the id of the fp32 tensor, which it holds too

    def run(self) -> None:
        graph, swaps = self.graph, []
        for node in graph.nodes():
            graph.scope = node.name
            try:
                places = self._places(node)
            except Declined:  # types are unknown after a custom op
                continue
            if places:
                inputs = [self._narrow(tensor) if i in places else tensor for i, tensor in enumerate(node.inputs)]
                for old, new in zip(node.outputs, graph.clone(node, inputs)):
                    graph.inherit(old, new)
                    if graph.dtype(new) == self.half:
                        self.halves[id(old)] = old, new
                        new = graph.add("Cast", new, to=TensorProto.FLOAT)
                    swaps.append((old, new))
        for old, new in swaps:
            graph.replace(old, new)
        graph.rewrite(graph.nodes("Cast"), self._drop_round_trip)

    def _places(self, node: gs.Node) -> list[int]:
        """The inputs to narrow: none if the node stays as it is."""
        graph, op, policy = self.graph, fused_op(node.domain, node.op), policy_of(node)
        if policy is Policy.FP32 or id(node) in self.kept or not graph.is_activation(node.outputs[0]):
            return []
        floats = {i: t for i, t in enumerate(node.inputs) if t.name and graph.dtype(t) == np.float32}
        if isinstance(op, NormOp):
            return self._norm_places(node, op, floats)
        if op is not None and op.family == "FusedAttention":
            floats = {i: tensor for i, tensor in floats.items() if op.inputs[i] not in _FP32_INPUTS}
        if not all(map(self._fits, (*floats.values(), *node.outputs))) or (
            len(node.outputs) > 1 and node.op != "Split"
        ):
            return []
        if policy is Policy.HALF:
            return list(floats)
        activations = [self._is_half(tensor) for tensor in floats.values() if graph.is_activation(tensor)]
        return list(floats) if activations and all(activations) else []

    def _norm_places(self, node: gs.Node, op: NormOp, floats: dict[int, gs.Tensor]) -> list[int]:
        """The weights decide the output's type and the terms the sum's, so an fp32 stream can feed half layers."""
        first_weight = len(op.inputs) - len(op.weights)
        terms, weights = [i for i in floats if i < first_weight], [i for i in floats if i >= first_weight]
        if not all(self._fits(tensor) for tensor in (node.outputs[0], *(floats[i] for i in weights))):
            weights = []
        if not all(self._fits(tensor) for tensor in (*node.outputs[1:], *(floats[i] for i in terms))):
            terms = [0] if op.family == "SkipNorm" and self._is_half(node.inputs[0]) else []
        return terms + weights

    def _is_half(self, tensor: gs.Tensor) -> bool:
        cast = producer(tensor, "Cast")
        return id(tensor) in self.halves or (cast is not None and self.graph.dtype(cast.inputs[0]) == self.half)

    def _fits(self, tensor: gs.Tensor) -> bool:
        if id(tensor) in self.wide:
            return False
        if self.graph.is_activation(tensor):
            return True
        limits = ml_dtypes.finfo(self.half)
        if not isinstance(tensor, gs.Constant):  # a mask's fill may be the lowest float, which even bf16 rounds to -inf
            return all(abs(probe.value(tensor)).max(initial=0) <= limits.max for probe in self.graph.probes[:-1])
        values = tensor.values
        largest = max(values.max(initial=0), -values.min(initial=0))
        is_lost = values.size == 1 and 0 < largest < limits.smallest_normal  # an epsilon
        return bool(largest <= limits.max) and not is_lost

    def _narrow(self, tensor: gs.Tensor) -> gs.Tensor:
        if id(tensor) not in self.halves:
            if not isinstance(tensor, gs.Constant):
                return self.graph.cast(tensor, self.half)
            self.halves[id(tensor)] = tensor, self.graph.constant(tensor.values.astype(self.half), name=tensor.name)
        return self.halves[id(tensor)][1]

    def _drop_round_trip(self, graph: Graph, cast: gs.Node) -> None:
        """x -> fp32 -> y is x -> y, or nothing at all. It arises beside a half input or output, and in a mask."""
        up = producer(cast.inputs[0], "Cast")
        if up is None or up.attrs["to"] != TensorProto.FLOAT or graph.dtype(cast.outputs[0]).itemsize != 2:
            return
        x = up.inputs[0]
        graph.replace(
            cast.outputs[0], x if graph.dtype(x) == graph.dtype(cast.outputs[0]) else graph.clone(cast, [x])[0]
        )
