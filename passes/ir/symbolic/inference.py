"""Infer each tensor's shape for every input on which the graph runs. Only ranks and types come from a probe."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from trtfuse.plugins.ops.base import Operand

from ..declined import Declined
from ..evaluate import Operations
from ..identity import ByIdentity, IdentityMap
from ..probe import Probe
from ..traversal import Level, Levels, ancestors, is_op
from .by_onnx import node_shapes
from .polynomial import Polynomial
from .rules import RULES, Call, Inferred, NoRule, Requirement
from .sizes import Arithmetic, Size, Sizes, plain, unknown
from .values import node_values

_MAX_ELEMENTS = 64  # of a tensor whose values are followed
# Each of their output's sizes depends on the same axis of their input alone.
_AXIS_BY_AXIS = ("AveragePool", "ConvTranspose", "LpPool", "MaxPool")


class ShapeInference:
    """Results are cached by tensor. They stay valid across passes, which only replace a tensor with an equal one."""

    def __init__(
        self,
        inputs: Sequence[tuple[gs.Tensor, Sizes]],
        probe: Probe,
        levels: Levels,
        operations: Operations,
        is_never_negative: Callable[[Size], bool],
    ) -> None:
        self._probe, self._levels, self._operations = probe, levels, operations
        self.arithmetic = Arithmetic(is_never_negative)
        self.requirements: list[Requirement] = []  # of the nodes that have been inferred
        self._shapes: IdentityMap[gs.Tensor, Sizes | None] = IdentityMap(inputs)
        self._values: IdentityMap[gs.Tensor, np.ndarray] = IdentityMap()
        self._axes = [size for _, shape in inputs for size in shape]
        self._named = {n: size for t, shape in inputs for n, size in zip(t.shape, shape) if isinstance(n, str)}

    def adopt(self, original: "ShapeInference", copies: IdentityMap[gs.Tensor, gs.Tensor]) -> None:
        """Take over what was inferred for the graph that this one is a copy of."""
        self._shapes, self._values = original._shapes.rekeyed(copies), original._values.rekeyed(copies)

    def shape(self, tensor: gs.Tensor) -> Sizes:
        """Raises `Declined` if not even its rank is known."""
        shape = self._shape(tensor)
        return self._probe.shape(tensor) if shape is None else shape

    def _shape(self, tensor: gs.Tensor) -> Sizes | None:
        if isinstance(tensor, gs.Constant):
            return tensor.values.shape
        if tensor not in self._shapes:
            for node in ancestors([tensor], stop=self._shapes.__contains__):
                self._infer(node)
        return self._shapes.get(tensor) if tensor.name else ()

    def _probed(self, tensor: gs.Tensor) -> Operand | None:
        try:
            return self._probe.type(tensor) if tensor.name else None
        except Declined:
            return None

    def _infer(self, node: gs.Node) -> None:
        probed = [self._probed(tensor) for tensor in node.outputs]
        shapes = [shape for tensor in node.inputs if (shape := self._shape(tensor)) is not None]
        inferred: Sequence[Inferred | None]
        if not self._operations.of(node).is_known or len(shapes) < len(node.inputs):  # only the file can tell
            inferred = [self._declared(tensor) for tensor in node.outputs]
        elif self._levels.of(node.outputs[0]) == Level.CONSTANT or not any(probed):
            inferred = [operand.shape if operand else None for operand in probed]
        else:
            call = Call(node, shapes, self._value, self.arithmetic)
            inferred = self._by_rule(call)
            self.requirements += call.requirements
        for place, (tensor, operand) in enumerate(zip(node.outputs, probed)):
            found = inferred[place] if place < len(inferred) else None
            self._shapes[tensor] = self._completed(node, tensor, found, len(operand.shape)) if operand else None

    def _declared(self, tensor: gs.Tensor) -> Inferred:
        return [size if isinstance(size, int) else self._named.get(size) for size in tensor.shape or ()]

    def _by_rule(self, call: Call) -> Sequence[Inferred | None]:
        node, operation = call.node, self._operations.of(call.node)
        if not operation.fused and node.op in RULES:
            try:
                return RULES[node.op](call)
            except NoRule:
                pass
        dtypes = [operand.dtype if operand else None for operand in map(self._probed, node.inputs)]
        if operation.fused:
            operands = [Operand(shape, dtype) for shape, dtype in zip(call.shapes, dtypes) if dtype]
            return [result.shape for result in operation.fused.results(operands, node.attrs)]
        return node_shapes(call, operation, dtypes)

    def _completed(self, node: gs.Node, tensor: gs.Tensor, inferred: Inferred | None, rank: int) -> Sizes:
        """The shape, with a symbol of its own for each size that is not known."""
        sizes = []
        for axis, size in enumerate(inferred if inferred is not None and len(inferred) == rank else [None] * rank):
            if size is None:
                own = self._shape(node.inputs[0]) if is_op(node, *_AXIS_BY_AXIS) else None
                size = unknown((ByIdentity(tensor), "axis", axis), own[axis : axis + 1] if own else self._axes)
            sizes.append(plain(size))
        return tuple(sizes)

    def _value(self, tensor: gs.Tensor) -> np.ndarray | None:
        """The elements of a small tensor. If any depends on the inputs, all are sizes."""
        if not self._is_small(tensor):
            return None
        if self._levels.of(tensor) == Level.CONSTANT:
            return self._probe.value(tensor)
        for node in ancestors([tensor], stop=lambda read: read in self._values or not self._is_followed(read)):
            self._follow(node)
        if tensor not in self._values:
            self._values[tensor] = self._with_symbols(tensor, None, self._axes)
        return self._values[tensor]

    def _is_small(self, tensor: gs.Tensor) -> bool:
        shape = self._shape(tensor) if tensor.name else None
        if shape is None or len(shape) > 2:
            return False
        count = math.prod(shape)
        return all(isinstance(size, int) for size in shape) and isinstance(count, int) and count <= _MAX_ELEMENTS

    def _is_followed(self, tensor: gs.Tensor) -> bool:
        """A shape may mix sizes with numbers from the inputs' values, so such integers are followed too."""
        if not self._is_small(tensor) or (level := self._levels.of(tensor)) == Level.CONSTANT:
            return False
        return level == Level.SHAPE or (level == Level.IDS and self._probe.type(tensor).dtype.startswith("int"))

    def _follow(self, node: gs.Node) -> None:
        values: list[np.ndarray] | None = None
        depends_on = self._axes
        if is_op(node, "Shape", "Size") and (shape := self._shape(node.inputs[0])) is not None:
            sizes = shape[node.attrs.get("start", 0) : node.attrs.get("end")]
            values = [np.array(sizes if node.op == "Shape" else plain(math.prod(sizes)), object)]
        elif all(self._is_small(tensor) for tensor in node.inputs if tensor.name):
            inputs, dtype = [self._value(tensor) for tensor in node.inputs], self._probe.type(node.outputs[0]).dtype
            depends_on = [x for value in inputs if value is not None for x in value.flat if isinstance(x, Polynomial)]
            values = node_values(self.arithmetic, node, self._operations.of(node), inputs, np.dtype(dtype))
        for place, tensor in enumerate(node.outputs):
            if self._is_small(tensor):
                self._values[tensor] = self._with_symbols(tensor, values[place] if values else None, depends_on)

    def _with_symbols(self, tensor: gs.Tensor, value: np.ndarray | None, depends_on: Sequence[Size]) -> np.ndarray:
        """The value, with a symbol of its own for each element that is not known."""
        operand = self._probe.type(tensor)
        elements = [None] * math.prod(operand.shape) if value is None else value.ravel().tolist()
        known = [
            unknown((ByIdentity(tensor), place), depends_on, may_be_negative=True) if element is None else element
            for place, element in enumerate(elements)
        ]
        has_symbols = any(isinstance(element, Polynomial) for element in known)
        return np.array(known, object if has_symbols else operand.dtype).reshape(operand.shape)
