"""A GraphSurgeon graph with the few edits that passes need, and the probes that tell them what it computes."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs
from onnx import NodeProto, helper

from trtfuse.plugins.ops.base import DOMAIN, FusedOp, PluginOp

from .declined import Declined, Missed
from .evaluate import Operations, operation_key
from .packing import Packing
from .probe import Probe, Shape
from .serde import attribute_value
from .signature import Signature
from .traversal import RANDOM, Level, Levels, ancestors, producer, readers

ProbedShapes = tuple[Shape, ...]  # of one tensor, at each probe
_SMALL = 1 << 16  # folding may grow a constant up to this many elements
_NEVER_FOLDED = RANDOM | {"QuantizeLinear", "DequantizeLinear"}  # TensorRT reads the last two to pick its kernels


class Graph:
    """No dead node outlives the rewrite that killed it, so a tensor's readers are its true readers."""

    def __init__(self, surgeon: gs.Graph, origins: Iterable[tuple[gs.Tensor, str | None]] | None = None) -> None:
        self.inputs: list[gs.Variable] = list(surgeon.inputs)
        self.outputs: list[gs.Tensor] = list(surgeon.outputs)
        self.signature = Signature([])
        self.probes: list[Probe] = []  # the small ones first, the longest last
        self.packing: Packing | None = None  # once the inputs are packed; the signature stays the source's
        self.levels = Levels([])
        self.operations = Operations()
        self.missed: list[Missed] = []
        self.scope = "trtfuse"  # new nodes are named after the node being rewritten
        self._made: dict[Hashable, tuple[gs.Node, list[gs.Tensor]]] = {}
        self._constants: dict[Hashable, gs.Constant] = {}
        self._fresh: list[gs.Node] = []
        self._names = {node.name for node in surgeon.nodes}
        self._count = 0
        own = [(tensor, tensor.name) for node in surgeon.nodes for tensor in node.outputs]
        self._origins = {id(pair[0]): pair for pair in (own if origins is None else origins)}
        self._sweep(surgeon.nodes)

    def nodes(self, *ops: str) -> list[gs.Node]:
        """In running order; only these standard ops, if any are given."""
        return [node for node in ancestors(self.outputs) if not ops or (node.op in ops and not node.domain)]

    def surgeon(self) -> gs.Graph:
        """The same nodes and tensors, not copies."""
        return gs.Graph(self.nodes(), self.inputs, self.outputs)

    def is_output(self, tensor: gs.Tensor) -> bool:
        return any(output is tensor for output in self.outputs)

    def only_reader(self, tensor: gs.Tensor) -> gs.Node | None:
        nodes = readers(tensor)
        return nodes[0] if len(nodes) == 1 and not self.is_output(tensor) else None

    def is_activation(self, tensor: gs.Tensor) -> bool:
        return self.levels.of(tensor) == Level.ACTIVATION

    def shapes(self, tensor: gs.Tensor) -> ProbedShapes:
        return tuple(probe.shape(tensor) for probe in self.probes)

    def rank(self, tensor: gs.Tensor) -> int:
        return len(self.probes[0].shape(tensor))

    def dtype(self, tensor: gs.Tensor) -> np.dtype:
        return np.dtype(self.probes[0].type(tensor).dtype)

    def fixed(self, tensor: gs.Tensor) -> np.ndarray | None:
        """The tensor's value, if it comes from constants and shapes and is the same at every probe."""
        if isinstance(tensor, gs.Constant):
            return tensor.values
        if self.levels.of(tensor) > Level.SHAPE or len(set(self.shapes(tensor))) > 1:
            return None
        first, *others = (probe.value(tensor) for probe in self.probes)
        return first if all(np.array_equal(first, other) for other in others) else None

    def scalar(self, tensor: gs.Tensor) -> float | None:
        value = self.fixed(tensor) if all(size == 1 for size in self.probes[0].shape(tensor)) else None
        return None if value is None else float(value.item())

    def constant(self, value: Any, dtype: Any = None, name: str = "") -> gs.Constant:
        """Equal small constants are one tensor. Python ints become int64."""
        array = np.asarray(value, dtype)
        if array.size > 64:
            return gs.Constant(name or self._name("weight"), array)
        key = array.dtype.str, array.dtype.name, array.shape, array.tobytes()
        if key not in self._constants:
            self._constants[key] = gs.Constant(name or self._name("constant"), array)
        return self._constants[key]

    def add(self, op: str, *inputs: Any, **attrs: Any) -> gs.Tensor:
        """The output of a standard op. Inputs that are not tensors become constants; None is an omitted one."""
        return self.add_node(op, inputs, attrs)[0]

    def add_fused(self, op: FusedOp, inputs: Sequence[gs.Tensor], **attrs: Any) -> list[gs.Tensor]:
        if isinstance(op, PluginOp):
            attrs = {"plugin_namespace": DOMAIN, "aot": 1} | attrs
        return self.add_node(op.op_type, inputs, attrs, len(op.outputs), DOMAIN)

    def clone(self, node: gs.Node, inputs: Sequence[Any], **attrs: Any) -> list[gs.Tensor]:
        """The node's operation on other inputs."""
        return self.add_node(node.op, inputs, {**node.attrs, **attrs}, len(node.outputs), node.domain)

    def cast(self, tensor: gs.Tensor, dtype: np.dtype) -> gs.Tensor:
        return self.add("Cast", tensor, to=helper.np_dtype_to_tensor_dtype(dtype))

    def scaled(self, tensor: gs.Tensor, factor: float) -> gs.Tensor:
        return tensor if factor == 1 else self.add("Mul", tensor, self.constant(factor, self.dtype(tensor)))

    def inline(self, steps: Iterable[NodeProto], tensors: dict[str, gs.Tensor]) -> None:
        """Add a function's nodes, less what adds nothing. `tensors` holds its inputs, and gains the rest."""
        for step in steps:
            inputs = [tensors[name] for name in step.input]
            adds_zero = step.op_type == "Add" and isinstance(inputs[1], gs.Constant) and not inputs[1].values.any()
            if step.op_type == "Identity" or adds_zero:
                tensors[step.output[0]] = inputs[0]
            else:
                attrs = {attribute.name: attribute_value(attribute) for attribute in step.attribute}
                tensors.update(zip(step.output, self.add_node(step.op_type, inputs, attrs, len(step.output))))

    def add_node(
        self, op: str, inputs: Sequence[Any], attrs: Any, outputs: int = 1, domain: str = ""
    ) -> list[gs.Tensor]:
        """What is constant is folded, and what exists already is reused."""
        name = self._name(op)
        reads = [
            x if isinstance(x, gs.Tensor) else gs.Variable.empty() if x is None else self.constant(x) for x in inputs
        ]
        node = gs.Node(op, name, attrs, reads, [gs.Variable(f"{name}:{i}") for i in range(outputs)], domain)
        if (results := self.folded(node) or self.find_duplicate(node)) is not None:
            node.inputs.clear()
            return results
        self._fresh.append(node)
        return list(node.outputs)

    def folded(self, node: gs.Node) -> list[gs.Tensor] | None:
        """The node's outputs as constants, if its inputs are, and the result is not much larger than they."""
        reads = [tensor for tensor in node.inputs if tensor.name]
        if node.domain or node.op in _NEVER_FOLDED or not all(isinstance(t, gs.Constant) for t in reads):
            return None
        probe = Probe([], self.levels, self.operations)
        try:
            if node.op != "Constant":
                limit = max(_SMALL, sum(tensor.values.size for tensor in reads))
                if any(np.prod(probe.shape(output), dtype=float) > limit for output in node.outputs):
                    return None
            values = [probe.value(output) for output in node.outputs]
        except Declined:  # a faulty node is reported when the graph is probed
            return None
        return [self.constant(value, name=output.name) for value, output in zip(values, node.outputs)]

    def find_duplicate(self, node: gs.Node) -> list[gs.Tensor] | None:
        """The outputs of a live node that was seen before and computes the same."""
        if node.op in RANDOM or (node.domain and node.domain != DOMAIN) or not all(t.name for t in node.outputs):
            return None
        key = operation_key(node), tuple(id(tensor) for tensor in node.inputs if tensor.name)
        if key in self._made and (known := self._made[key][0]) is not node and known.inputs:
            return list(known.outputs)
        self._made[key] = node, list(node.inputs)  # the inputs keep their ids reserved
        return None

    def forget_duplicates(self) -> None:
        """Before building replacements for many nodes at once: one that reused its own original would be a cycle."""
        self._made.clear()

    def source_name(self, tensor: gs.Tensor) -> str | None:
        """The source's tensor that holds the same values, though perhaps padded or in another precision."""
        return self._origins[id(tensor)][1] if id(tensor) in self._origins else None

    def inherit(self, old: gs.Tensor, new: gs.Tensor) -> None:
        if (name := self.source_name(old)) and not isinstance(new, gs.Constant):
            self._origins.setdefault(id(new), (new, name))

    def replace(self, old: gs.Tensor, new: gs.Tensor, keep: Iterable[gs.Node] = ()) -> None:
        """Make every reader of `old`, bar `keep`, read `new`."""
        if old is new:
            return
        self.inherit(old, new)
        kept = set(map(id, keep))
        for node in readers(old):
            if id(node) not in kept:
                for index in [index for index, tensor in enumerate(node.inputs) if tensor is old]:
                    node.inputs[index] = new
        self.outputs = [new if output is old else output for output in self.outputs]
        if (node := producer(old)) is not None:
            self._fresh.append(node)

    def rewrite(self, nodes: Iterable[gs.Node], rule: Callable[["Graph", gs.Node], object], family: str = "") -> None:
        """Apply `rule` to each node that is still live. What it declines is recorded as a miss of `family`, if any."""
        for node in nodes:
            if any(tensor.outputs or self.is_output(tensor) for tensor in node.outputs):
                self.scope = node.name
                try:
                    rule(self, node)
                except Declined as reason:
                    if family:
                        self.missed.append(Missed(family, origin(node.name), str(reason)))
                self.remove_dead_nodes()

    def remove_dead_nodes(self) -> None:
        """Unlink what edits outside `rewrite` left unread."""
        self._sweep(self._fresh)
        self.scope = "trtfuse"

    def _sweep(self, suspects: Iterable[gs.Node]) -> None:
        """Unlink the suspects that nothing reads, and whatever only they read."""
        stack, self._fresh = list(suspects), []
        while stack:
            node = stack.pop()
            if not any(tensor.outputs or self.is_output(tensor) for tensor in node.outputs):
                stack += [writer for tensor in node.inputs for writer in tensor.inputs]
                node.inputs.clear()

    def _name(self, kind: str) -> str:
        while True:
            self._count += 1
            if (name := f"{origin(self.scope)}#{kind}{self._count}") not in self._names:
                return name


def origin(name: str) -> str:
    """The name of the source's node that a node of ours came from."""
    return name.partition("#")[0]


def require_float(graph: Graph, tensor: gs.Tensor) -> None:
    if (dtype := graph.dtype(tensor).name) not in ("float32", "float16", "bfloat16"):
        raise Declined(f"it computes in {dtype}, and the fused ops take fp32, fp16 or bf16")


def describe_writer(tensor: gs.Tensor) -> str:
    """For a reason: where a tensor comes from."""
    node = producer(tensor)
    return f"{node.op} node {origin(node.name)!r}" if node is not None else repr(tensor.name)
