"""Run the graph in fp16 or bf16. Inputs and outputs keep their types, and Casts stand only where a region ends."""

import ml_dtypes
import numpy as np
import onnx_graphsurgeon as gs
from onnx import TensorProto, helper

from trtfuse.passes.declined import Declined
from trtfuse.passes.flow import LAYOUTS, is_op, producer
from trtfuse.passes.graph import Graph
from trtfuse.passes.norms import NORMS
from trtfuse.plugins.catalog import fused_op

DTYPES = {"fp32": np.dtype(np.float32), "fp16": np.dtype(np.float16), "bf16": np.dtype(ml_dtypes.bfloat16)}

# Half, like the fused ops. Norms take their statistics in fp32 by themselves.
_ALWAYS = frozenset({"MatMul", "Conv", *NORMS})
# Half where their inputs already are. Any other op, such as a reduction, a softmax or a power, stays in fp32.
_FOLLOW = LAYOUTS | {"Add", "Sub", "Mul", "Neg", "Concat", "Expand", "Where", "Relu", "Gelu", "Tanh", "Sigmoid"}
_FP32_INPUTS = ("bias", "relative")  # of attention, where a fill is out of fp16's range


def set_precision(graph: Graph, precision: str) -> None:
    if precision != "fp32":
        _Narrowing(graph, DTYPES[precision]).run()


class _Narrowing:
    def __init__(self, graph: Graph, half: np.dtype) -> None:
        self.graph, self.half = graph, half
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
                    self.halves[id(old)] = old, new
                    swaps.append((old, graph.add("Cast", new, to=TensorProto.FLOAT)))
        for old, new in swaps:
            graph.replace(old, new)
        graph.rewrite(graph.nodes("Cast"), self._drop_round_trip)

    def _places(self, node: gs.Node) -> list[int]:
        """The inputs to narrow: none if the node stays as it is."""
        graph, op = self.graph, fused_op(node.domain, node.op)
        if not (op or is_op(node, *_ALWAYS, *_FOLLOW)) or not graph.is_activation(node.outputs[0]):
            return []
        floats = {i: t for i, t in enumerate(node.inputs) if t.name and graph.dtype(t) == np.float32}
        if op is not None:
            return [i for i in floats if not (op.family == "FusedAttention" and op.inputs[i] in _FP32_INPUTS)]
        if not all(self._fits(tensor) for tensor in floats.values()) or (node.op in NORMS and len(node.outputs) > 1):
            return []
        if node.op in _ALWAYS:
            return list(floats)
        computed = [id(tensor) in self.halves for tensor in floats.values() if not isinstance(tensor, gs.Constant)]
        return list(floats) if computed and all(computed) else []

    def _fits(self, tensor: gs.Tensor) -> bool:
        return (
            not isinstance(tensor, gs.Constant) or abs(tensor.values).max(initial=0) <= ml_dtypes.finfo(self.half).max
        )

    def _narrow(self, tensor: gs.Tensor) -> gs.Tensor:
        if id(tensor) not in self.halves:
            if isinstance(tensor, gs.Constant):
                with np.errstate(over="ignore"):  # verification reports it
                    narrow = self.graph.constant(tensor.values.astype(self.half), name=tensor.name)
                self.halves[id(tensor)] = tensor, narrow
            else:
                return self.graph.add("Cast", tensor, to=helper.np_dtype_to_tensor_dtype(self.half))
        return self.halves[id(tensor)][1]

    def _drop_round_trip(self, graph: Graph, cast: gs.Node) -> None:
        """half -> fp32 -> half, which arises beside a half input or output."""
        up = producer(cast.inputs[0], "Cast")
        if up is not None and up.attrs["to"] == TensorProto.FLOAT and graph.dtype(up.inputs[0]) == self.half:
            if graph.dtype(cast.outputs[0]) == self.half:
                graph.replace(cast.outputs[0], up.inputs[0])
