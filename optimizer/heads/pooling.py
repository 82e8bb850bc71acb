"""Append a pooling head to an encoder's graph, and make it the only output."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import onnx
from onnx import TensorProto, helper

from trtfuse.passes.ir.serde import all_nodes
from trtfuse.passes.ir.signature import Padding

from ..errors import Error
from ..onnx_model.light_model import LightModel
from ..sources.pooling_modules import Dense, Head, LayerNorm, LogitScore, Normalize, Step
from ..text.spec import POOLING_MASK
from .node_builder import NodeBuilder


@dataclass(frozen=True)
class Start:
    """The output that a head starts from."""

    name: str
    width: int
    order: Sequence[int] = (0, 1, 2)  # its permutation to [batch, seq, width], if it has a row for each token
    padding: Padding | None = None


def with_head(model: LightModel, head: Head, start: Start) -> LightModel:
    proto = onnx.ModelProto()
    proto.CopyFrom(model.proto)
    earlier = f"{head.output}.source"  # the export may have a tensor of that name
    for node in all_nodes(proto.graph.node):
        for names in (node.input, node.output):
            names[:] = [earlier if name == head.output else name for name in names]
    for info in proto.graph.value_info:
        info.name = earlier if info.name == head.output else info.name
    graph = _PoolingBuilder(proto, "pooling")
    y = graph.add("Cast", earlier if start.name == head.output else start.name, to=TensorProto.FLOAT)
    width = start.width
    if head.modes:
        assert start.padding is not None
        x = y if list(start.order) == [0, 1, 2] else graph.add("Transpose", y, perm=start.order)
        if not head.pools_prompt:
            _add_pooling_mask(proto, start.padding)
        pooled = [graph.pool(mode, x, start.padding, head.pools_prompt) for mode in head.modes]
        y = pooled[0] if len(pooled) == 1 else graph.add("Concat", *pooled, axis=1)
        width *= len(pooled)
    for step in head.steps:
        y, width = graph.step(step, y, width)
    proto.graph.node.append(helper.make_node("Identity", [y], [head.output], "pooling/output"))
    declared = next(info for info in proto.graph.output if info.name == start.name).type.tensor_type.shape.dim
    batch = None
    if declared:
        batch_axis = declared[start.order[0]]
        batch = batch_axis.dim_param or batch_axis.dim_value or None
    del proto.graph.output[:]
    proto.graph.output.append(helper.make_tensor_value_info(head.output, TensorProto.FLOAT, [batch, width]))
    return replace(model, proto=proto)


def _add_pooling_mask(proto: onnx.ModelProto, padding: Padding) -> None:
    mask = proto.graph.input.add()
    mask.CopyFrom(next(info for info in proto.graph.input if info.name == padding.input))
    mask.name, mask.type.tensor_type.elem_type = POOLING_MASK, TensorProto.INT64


class _PoolingBuilder(NodeBuilder):
    def pool(self, mode: str, x: str, padding: Padding, pools_prompt: bool) -> str:
        """[batch, seq, width] to [batch, width]."""
        add = self.add
        if mode == "cls" and pools_prompt:
            return add("Gather", x, 0, axis=1)
        marked = add("Equal", add("Cast", padding.input, to=TensorProto.INT64), padding.value)
        is_pooled = is_real = add("Reshape", marked if padding.inverted else add("Not", marked), [0, -1, 1])
        if not pools_prompt:
            is_pooled = add("And", is_real, add("Reshape", add("Not", add("Equal", POOLING_MASK, 0)), [0, -1, 1]))
        if mode == "max":
            return self.reduce("ReduceMax", add("Where", is_pooled, x, -3e38))
        real = add("Cast", is_real, to=TensorProto.FLOAT)
        weights = real if pools_prompt else add("Cast", is_pooled, to=TensorProto.FLOAT)
        if mode in ("cls", "last"):
            is_chosen = self._is_chosen(mode, real, weights)
            weights = add("Cast", add("And", is_real if mode == "cls" else is_pooled, is_chosen), to=TensorProto.FLOAT)
            return self.reduce("ReduceSum", add("Mul", x, weights))
        if mode == "weighted_mean":
            weights = add("Mul", add("CumSum", real, 1), weights)
        total = add("Max", self.reduce("ReduceSum", weights), 1e-9)
        divisor = add("Sqrt", total) if mode == "sqrt_mean" else total
        return add("Div", self.reduce("ReduceSum", add("Mul", x, weights)), divisor)

    def _is_chosen(self, mode: str, real: str, pooled: str) -> str:
        """Marks one token by how many real ones there are up to it, so that padding may be on either side."""
        add = self.add
        count, total = add("CumSum", real, 1), self.reduce("ReduceSum", real, keepdims=1)
        if mode == "last":
            return add("Equal", count, total)
        # The first token after the prompt. Of a text that is all prompt, the library takes the very first.
        after_prompt = self.reduce("ReduceSum", pooled, keepdims=1)
        skipped = add("Mul", add("Sub", total, after_prompt), add("Min", after_prompt, 1.0))
        return add("Equal", count, add("Add", skipped, 1.0))

    def step(self, step: Step, x: str, width: int) -> tuple[str, int]:
        """One module on [batch, width]. Returns its output and that one's width."""
        add = self.add
        if isinstance(step, Normalize):
            return add("Div", x, add("Max", self.reduce("ReduceL2", x, keepdims=1), 1e-12)), width
        if isinstance(step, LayerNorm):
            _require_width("LayerNorm", len(step.gamma), width)
            centred = add("Sub", x, self.reduce("ReduceMean", x, keepdims=1))
            variance = self.reduce("ReduceMean", add("Mul", centred, centred), keepdims=1)
            normed = add("Div", centred, add("Sqrt", add("Add", variance, 1e-5)))
            return add("Add", add("Mul", normed, step.gamma), step.beta), width
        if isinstance(step, Dense):
            _require_width("Dense", len(step.weight), width)
            product = add("MatMul", x, step.weight)
            z = product if step.bias is None else add("Add", product, step.bias)
            y = self._activation(step.activation, z)
            if step.residual is not None:
                y = add("Add", y, add("MatMul", x, step.residual))
            return y, step.weight.shape[1]
        if isinstance(step, LogitScore):
            true = add("Gather", x, [step.true_token_id], axis=1)
            if step.false_token_id is None:
                return true, 1
            return add("Sub", true, add("Gather", x, [step.false_token_id], axis=1)), 1
        return add("Slice", x, [0], [step.width], [1]), min(width, step.width)

    def _activation(self, name: str, z: str) -> str:
        add = self.add
        if name == "GELU":
            return add("Mul", add("Mul", z, 0.5), add("Add", add("Erf", add("Div", z, 2**0.5)), 1.0))
        if name == "SiLU":
            return add("Mul", z, add("Sigmoid", z))
        if name == "Mish":
            return add("Mul", z, add("Tanh", add("Softplus", z)))
        return add("LeakyRelu" if name == "LeakyReLU" else name.capitalize(), z)


def _require_width(module: str, takes: int, width: int) -> None:
    if takes != width:
        raise Error(f"the repository's {module} module takes a width of {takes}, and what comes before it has {width}")
