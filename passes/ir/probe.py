"""A probe is the graph at one set of inputs. It infers any shape, and computes a value only on request."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from trtfuse.errors import one_line
from trtfuse.plugins.ops.base import Operand
from trtfuse.plugins.ops.catalog import fused_op

from .declined import Declined
from .evaluate import Operations
from .identity import IdentityMap
from .signature import LONGEST_RUN
from .traversal import Level, Levels, ancestors, is_op, producer

Shape = tuple[int, ...]
Read = Callable[[gs.Node, gs.Tensor, np.ndarray], np.ndarray]  # can change a value as a node reads it
_Step = Iterator[Any]  # a generator that yields the steps it depends on. `_finish` runs them without recursion.
_SHAPE_SIZED = 64  # an input that decides a shape has at most this many elements
MAX_ELEMENTS = 1 << 29  # of one evaluated tensor
_MAX_CHECKED = 2 * LONGEST_RUN**2  # elements of indices that are evaluated only to see that they fit their table


def read_as_is(node: gs.Node, tensor: gs.Tensor, value: np.ndarray) -> np.ndarray:
    return value


class NodeFails(Declined):
    """A node cannot run on these inputs."""

    def __init__(self, node: gs.Node, cause: object) -> None:
        super().__init__(f"{node.op} node {node.name!r} fails: {one_line(cause, 200)}")
        self.node = node


class Probe:
    """Results are cached by tensor. They stay valid across passes, which only replace a tensor with an equal one."""

    def __init__(self, feed: Sequence[tuple[gs.Tensor, np.ndarray]], levels: Levels, operations: Operations) -> None:
        self._levels, self._operations = levels, operations
        self._values: IdentityMap[gs.Tensor, Any] = IdentityMap(feed)
        self._types = IdentityMap((tensor, _type_of(value)) for tensor, value in feed)
        self._named = {n: size for t, value in feed for n, size in zip(t.shape, value.shape) if isinstance(n, str)}

    def for_copy(self, copies: IdentityMap[gs.Tensor, gs.Tensor], levels: Levels) -> "Probe":
        """This probe with all that it has found, for a copy of the graph. `copies` maps each tensor to its copy."""
        probe = Probe([], levels, self._operations)
        probe._values, probe._types = self._values.rekeyed(copies), self._types.rekeyed(copies)
        probe._named = self._named
        return probe

    def type(self, tensor: gs.Tensor) -> Operand:
        if not isinstance(tensor, gs.Constant) and tensor not in self._types:
            _finish(self._find_type(tensor))
        found = self._type(tensor)
        if found is None:
            raise Declined(f"the shape of {tensor.name!r} is unknown, since it follows an op that is not standard ONNX")
        return found

    def shape(self, tensor: gs.Tensor) -> Shape:
        return self.type(tensor).shape

    def value(self, tensor: gs.Tensor) -> np.ndarray:
        _finish(self._find_value(tensor))
        return self._value(tensor)

    def check(self, node: gs.Node) -> None:
        """Raise NodeFails if the node's shapes or indices show that it cannot run on these inputs."""
        try:
            shape = self.shape(node.outputs[0])
            if is_op(node, "Reshape") and math.prod(shape) != math.prod(before := self.shape(node.inputs[0])):
                raise NodeFails(node, f"cannot reshape {list(before)} to {list(shape)}")
            if is_op(node, "Gather", "GatherElements") and self._is_cheap(node.inputs[1]):
                rows, indices = self.shape(node.inputs[0])[node.attrs.get("axis", 0)], self.value(node.inputs[1])
                if indices.size and not -rows <= indices.min() <= indices.max() < rows:
                    raise NodeFails(node, f"index {indices.max()} is outside a table of {rows} rows")
            if is_op(node, "GatherND") and self._is_cheap(node.inputs[1]):
                indices = self.value(node.inputs[1])
                sizes = np.array(self.shape(node.inputs[0])[node.attrs.get("batch_dims", 0) :][: indices.shape[-1]])
                if ((indices < -sizes) | (indices >= sizes)).any():
                    raise NodeFails(node, f"an index is outside a table of sizes {sizes.tolist()}")
            given = op.bind(node.inputs) if (op := fused_op(node.domain, node.op)) else {}
            if "mask" in given and self.shape(given["mask"]) != self.shape(given["k"])[:2]:
                raise NodeFails(node, "its mask and its keys differ in size")
        except NodeFails:
            raise
        except Declined:
            return

    def _is_cheap(self, tensor: gs.Tensor) -> bool:
        """Whether it is glue, and needs nothing as large as a [seq, seq] tensor of a long context."""
        if self._levels.of(tensor) == Level.ACTIVATION:
            return False
        nodes = ancestors([tensor], stop=lambda read: read in self._values or is_op(read.inputs[0], "Shape", "Size"))
        return all(math.prod(self.shape(node.outputs[0])) <= _MAX_CHECKED for node in nodes)

    def evaluate(
        self,
        targets: Sequence[gs.Tensor],
        instead: Sequence[tuple[gs.Tensor, np.ndarray]] = (),
        read: Read = read_as_is,
    ) -> list[np.ndarray]:
        """Compute `targets`, with the activations in `instead` set to other values. Nothing is cached."""
        values = IdentityMap(instead)

        def get(tensor: gs.Tensor) -> np.ndarray:
            return values[tensor] if tensor in values else self.value(tensor)

        for node in ancestors(targets, lambda t: t in values or self._levels.of(t) < Level.ACTIVATION):
            arrays = [read(node, tensor, get(tensor)) if tensor.name else None for tensor in node.inputs]
            for tensor, value in zip(node.outputs, self._run(node, arrays)):
                values.setdefault(tensor, value)
        return [get(tensor) for tensor in targets]

    def _type(self, tensor: gs.Tensor) -> Operand | None:
        return _type_of(tensor.values) if isinstance(tensor, gs.Constant) else self._types.get(tensor)

    def _value(self, tensor: gs.Tensor) -> Any:
        return tensor.values if isinstance(tensor, gs.Constant) else self._values.get(tensor)

    def _run(self, node: gs.Node, arrays: Sequence[np.ndarray | None]) -> list[np.ndarray]:
        operation = self._operations.of(node)
        if not operation.is_known:
            raise Declined(f"{node.op} node {node.name!r} is not standard ONNX, so it cannot be evaluated")
        try:
            return operation.run(arrays)
        except Exception as error:  # the evaluator raises whatever NumPy does
            raise NodeFails(node, error.__cause__ or error) from None

    def _find_value(self, tensor: gs.Tensor) -> _Step:
        node = producer(tensor)
        if node is None or tensor in self._values:
            return
        if is_op(node, "Shape", "Size"):
            yield self._find_type(node.inputs[0])
            arrays = [_stand_in(self.type(node.inputs[0]))]
        else:
            if is_op(node, "Expand", "ConstantOfShape", "Range", "Tile"):
                yield self._find_type(tensor)
                if math.prod(self.shape(tensor)) > MAX_ELEMENTS:
                    raise NodeFails(node, f"its result would have shape {list(self.shape(tensor))}")
            yield from map(self._find_value, node.inputs)
            arrays = [self._value(read) for read in node.inputs]
        for output, value in zip(node.outputs, self._run(node, arrays)):
            self._values[output], self._types[output] = value, _type_of(value)

    def _find_type(self, tensor: gs.Tensor) -> _Step:
        node = producer(tensor)
        if node is None or tensor in self._types:
            return
        yield from (self._find_type(read) for read in node.inputs if read.inputs and read not in self._types)
        types = [self._type(read) for read in node.inputs]
        operation = self._operations.of(node)
        results: Sequence[Operand | None] | None
        if not operation.is_known or any(found is None and read.name for found, read in zip(types, node.inputs)):
            results = [self._declared(output) for output in node.outputs]
        else:
            glue = [bool(read.name) and self._levels.of(read) < Level.ACTIVATION for read in node.inputs]
            small = [is_glue and _may_decide_a_shape(found) for is_glue, found in zip(glue, types)]
            yield from (self._find_value(read) for read, wanted in zip(node.inputs, small) if wanted)
            try:
                results = operation.infer(types, [self._value(r) if s else None for r, s in zip(node.inputs, small)])
            except Exception as error:
                raise NodeFails(node, error) from None
            if results is None:  # control flow, or a shape that depends on values: run it, on zeros for activations
                yield from (self._find_value(read) for read, is_glue in zip(node.inputs, glue) if is_glue)
                arrays = [self._value(r) if g or not t else _stand_in(t) for r, g, t in zip(node.inputs, glue, types)]
                try:
                    results = [_type_of(value) for value in self._run(node, arrays)]
                except NodeFails:
                    results = [self._declared(output) for output in node.outputs]
        for output, result in zip(node.outputs, results):
            self._types[output] = result

    def _declared(self, tensor: gs.Variable) -> Operand | None:
        if tensor.shape is None or tensor.dtype is None:
            return None
        shape = tuple(dim if isinstance(dim, int) else self._named.get(dim) if dim else None for dim in tensor.shape)
        return None if None in shape else Operand(shape, np.dtype(tensor.dtype).name)


def _finish(step: _Step) -> None:
    stack = [step]
    while stack:
        if (inner := next(stack[-1], None)) is None:
            stack.pop()
        else:
            stack.append(inner)
        assert len(stack) < 1 << 20, "a pass made a cycle"


def _may_decide_a_shape(operand: Operand | None) -> bool:
    return operand is not None and len(operand.shape) <= 1 and math.prod(operand.shape) <= _SHAPE_SIZED


def _type_of(value: Any) -> Operand | None:
    return _operand(value.shape, value.dtype) if isinstance(value, np.ndarray) else None


@functools.lru_cache(4096)
def _operand(shape: Shape, dtype: np.dtype) -> Operand:
    """Cached, since NumPy works a type's name out in Python each time."""
    return Operand(shape, dtype.name)


def _stand_in(operand: Operand) -> np.ndarray:
    """An array of zeros with this shape and type, which takes no memory."""
    return np.broadcast_to(np.zeros((), operand.dtype), operand.shape)
