"""Graph traversals, and what each tensor depends on. Nothing here recurses, so a graph can have any depth."""

from collections.abc import Callable, Iterable, Iterator
from enum import IntEnum

import onnx_graphsurgeon as gs

from trtfuse.plugins.ops.base import Kind
from trtfuse.plugins.ops.catalog import fused_op

from .identity import IdentityMap, IdentitySet

RESHAPES = frozenset({"Reshape", "Squeeze", "Unsqueeze", "Flatten", "Identity"})
# These only move or pick the elements of their first input.
LAYOUTS = RESHAPES | {"Transpose", "Slice", "Split", "Gather"}
# fmt: off
ELEMENTWISE = frozenset({
    "Abs", "Add", "And", "Cast", "Ceil", "Clip", "Cos", "Div", "Elu", "Equal", "Erf", "Exp", "Floor", "Gelu",
    "Greater", "GreaterOrEqual", "HardSigmoid", "HardSwish", "Identity", "IsInf", "IsNaN", "LeakyRelu", "Less",
    "LessOrEqual", "Log", "Max", "Min", "Mish", "Mul", "Neg", "Not", "Or", "Pow", "PRelu", "Reciprocal", "Relu",
    "Round", "Selu", "Sigmoid", "Sign", "Sin", "Softplus", "Softsign", "Sqrt", "Sub", "Sum", "Tanh", "Where",
    "Xor",
})
REDUCTIONS = frozenset({
    "ReduceL1", "ReduceL2", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum", "ReduceSumSquare",
})
# fmt: on
COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
NORMS = ("LayerNormalization", "RMSNormalization")
QUANTIZERS = ("QuantizeLinear", "DequantizeLinear")
DATA_DEPENDENT = ("Compress", "NonMaxSuppression", "NonZero", "Unique")  # their shapes depend on values
RANDOM = frozenset(
    {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial"}
)


def is_op(node: gs.Node, *ops: str) -> bool:
    """Whether the node is one of these standard ops, and not an op of the same name from another domain."""
    return node.op in ops and not node.domain


def kind_of(node: gs.Node) -> Kind | None:
    """The part of a transformer that a fused node computes, or None for any other node."""
    op = fused_op(node.domain, node.op)
    return op.kind if op else None


def producer(tensor: gs.Tensor, *ops: str) -> gs.Node | None:
    """The node that writes the tensor, if it is one of `ops` (or any, if none is given)."""
    node = tensor.inputs[0] if tensor.inputs else None
    return node if node is not None and (not ops or is_op(node, *ops)) else None


def readers(tensor: gs.Tensor) -> list[gs.Node]:
    """The nodes that read the tensor, each listed once."""
    return list(IdentitySet(tensor.outputs))


def optional_input(node: gs.Node, index: int) -> gs.Tensor | None:
    """The node's input at `index`, or None if it is omitted."""
    return node.inputs[index] if index < len(node.inputs) and node.inputs[index].name else None


def ancestors(tensors: Iterable[gs.Tensor], stop: Callable[[gs.Tensor], bool] = lambda _: False) -> list[gs.Node]:
    """The nodes that compute `tensors`, in topological order. The walk ends at tensors where `stop` is true."""
    order, seen = [], set()  # the nodes' ids. This loop is too hot for an IdentitySet.
    stack = [(tensor, False) for tensor in reversed(list(tensors))]
    while stack:
        tensor, ready = stack.pop()
        node = producer(tensor)
        if ready:
            order.append(node)
        elif node is not None and id(node) not in seen and not stop(tensor):
            seen.add(id(node))
            stack.append((tensor, True))
            for read in reversed(node.inputs):
                if read.inputs:
                    stack.append((read, False))
    return order


def downstream(start: gs.Tensor, through: Callable[[gs.Node, gs.Tensor], bool]) -> Iterator[tuple[gs.Node, gs.Tensor]]:
    """Yield each (reader, tensor that it reads) from `start` on. It continues past those that pass `through`."""
    stack, seen = [start], IdentitySet([start])
    while stack:
        tensor = stack.pop()
        for node in readers(tensor):
            yield node, tensor
            if through(node, tensor):
                stack += [output for output in node.outputs if output not in seen]
                seen.update(node.outputs)


def is_lookup(node: gs.Node) -> bool:
    """Whether the node takes rows of a stored 2-D table."""
    if not is_op(node, "Gather") or node.attrs.get("axis", 0) not in (0, -2):
        return False
    table = before_quantizers(node.inputs[0])
    return isinstance(table, gs.Constant) and len(table.shape) == 2


def before_quantizers(tensor: gs.Tensor) -> gs.Tensor:
    while (node := producer(tensor, *QUANTIZERS)) is not None:
        tensor = node.inputs[0]
    return tensor


class Level(IntEnum):
    """What a tensor's value depends on. Everything below ACTIVATION is glue, which is cheap to evaluate."""

    CONSTANT = 0
    SHAPE = 1
    IDS = 2  # the values of ids and masks
    ACTIVATION = 3


class Levels:
    """The `Level` of each tensor, computed on request from the levels of the graph's inputs."""

    def __init__(self, inputs: Iterable[tuple[gs.Tensor, Level]]) -> None:
        self._known = IdentityMap(inputs)

    def for_copy(self, copies: IdentityMap[gs.Tensor, gs.Tensor]) -> "Levels":
        """The same levels, for a copy of the graph. `copies` maps each tensor to its copy."""
        return Levels(self._known.rekeyed(copies).items())

    def of(self, tensor: gs.Tensor) -> Level:
        if tensor.inputs and tensor not in self._known:
            for node in ancestors([tensor], stop=self._known.__contains__):
                level = self._of_node(node)
                for output in node.outputs:
                    self._known[output] = level
        return self._get(tensor)

    def _get(self, tensor: gs.Tensor) -> Level:
        return self._known.get(tensor, Level.CONSTANT)

    def _of_node(self, node: gs.Node) -> Level:
        level = max(map(self._get, node.inputs), default=Level.CONSTANT)
        if is_op(node, "Shape", "Size"):
            return min(level, Level.SHAPE)
        # One-hot ids times a matrix are a lookup too. Positions times a single row are angles.
        projects = is_op(node, "MatMul", "Gemm") and isinstance(node.inputs[1], gs.Constant)
        projects = projects and len(node.inputs[1].shape) == 2 and node.inputs[1].shape[0] > 1
        embeds = level == Level.IDS and (is_lookup(node) or projects)
        return Level.ACTIVATION if embeds or node.domain or node.op in RANDOM else level
