"""Any spelling of a norm over the last axis  ->  LayerNormalization(x, gamma, beta) or RMSNormalization(x, gamma).

The ops around a square root must amount to a norm's formula, which gives epsilon. They are then run in float64: two
rows give gamma and beta, and random rows show that the statistics are taken over the last axis.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from ..analysis.sizes import is_uniform
from ..ir.declined import Declined
from ..ir.dims import reshape
from ..ir.graph import Graph
from ..ir.identity import IdentityMap, IdentitySet
from ..ir.probe import Probe
from ..ir.traversal import (
    ELEMENTWISE,
    LAYOUTS,
    NORMS,
    REDUCTIONS,
    RESHAPES,
    Level,
    ancestors,
    optional_input,
    producer,
    readers,
)
from .norm_structure import Structure, structure_of

_STATISTICS = REDUCTIONS | {"GlobalAveragePool"}
_PARTS = (ELEMENTWISE | LAYOUTS | _STATISTICS | {"Expand", "BatchNormalization"}) - {"Cast"}
_MAX_NODES = 64


class _Norm(NamedTuple):
    centred: bool
    gamma: np.ndarray
    beta: np.ndarray
    epsilon: float

    def __call__(self, x: np.ndarray) -> np.ndarray:
        x = x - x.mean(-1, keepdims=True) if self.centred else x
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + self.epsilon) * self.gamma + self.beta


def canonical_norms(graph: Graph) -> None:
    graph.rewrite(
        [n for n in graph.nodes("Sqrt", "Pow", "BatchNormalization") if _is_root(graph, n)], _rewrite, "SkipNorm"
    )
    graph.rewrite(graph.nodes(*NORMS), _complete)


def _is_root(graph: Graph, node: gs.Node) -> bool:
    """Whether the node takes the square root of an activation."""
    if node.op == "Pow":
        exponent = node.inputs[1]
        if not isinstance(exponent, gs.Constant) or not np.all(abs(exponent.values) == 0.5):
            return False
    return node.op in ("Sqrt", "Pow", "BatchNormalization") and graph.is_activation(_radicand(node))


def _radicand(root: gs.Node) -> gs.Tensor:
    return root.inputs[4 if root.op == "BatchNormalization" else 0]


def _rewrite(graph: Graph, root: gs.Node) -> None:
    starts = _starts(graph, root)
    if not any(tensor.inputs and tensor.inputs[0].op in _STATISTICS for tensor in starts):
        return
    for x in reversed(starts):
        ends = _ends(graph, root, x)
        for y in sorted(reversed(ends), key=lambda end: _is_bypassed(graph, root, x, end)):
            if (structure := structure_of(graph, x, y)) and (norm := _fit(graph, x, y, structure)):
                while (node := producer(y, *RESHAPES)) is not None and any(node.inputs[0] is end for end in ends):
                    y = node.inputs[0]  # others may read the norm before it is reshaped
                graph.replace(y, reshape(graph, _emit(graph, x, norm), graph.shape(y)))
                return
    raise Declined("it is part of a norm that is neither LayerNorm nor RMSNorm over the last axis")


def _is_part(graph: Graph, node: gs.Node, root: gs.Node) -> bool:
    return node.op in _PARTS and not node.domain and (node is root or not _is_root(graph, node))


def _starts(graph: Graph, root: gs.Node) -> list[gs.Tensor]:
    """Candidates for the norm's input: the activations that lead to the square root, nearest first."""
    found = [_radicand(root)]
    for tensor in found:
        node = producer(tensor)
        if node is not None and _is_part(graph, node, root) and len(found) < _MAX_NODES // 2:
            found += [t for t in node.inputs if graph.is_activation(t) and not any(t is known for known in found)]
    inside = IdentitySet(found)
    nodes = ancestors(found, stop=lambda tensor: tensor not in inside)
    order = IdentityMap((tensor, index) for index, node in enumerate(nodes) for tensor in node.outputs)
    return sorted(found, key=lambda tensor: -order.get(tensor, -1))


def _ends(graph: Graph, root: gs.Node, x: gs.Tensor) -> list[gs.Tensor]:
    """Candidates for the norm's output: tensors of x's size that follow the square root and depend only on x."""
    region, inside, after = [x], IdentitySet([x]), IdentitySet[gs.Tensor]()
    for tensor in region:
        for node in readers(tensor):
            is_new = _is_part(graph, node, root) and node.outputs[0] not in inside and len(region) < _MAX_NODES
            if is_new and all(t in inside or _is_parameter(graph, node, t) for t in node.inputs):
                region += node.outputs
                inside.update(node.outputs)
                if node is root or any(t in after for t in node.inputs):
                    after.update(node.outputs)
    if not after or not graph.rank(x) or not isinstance(graph.shape(x)[-1], int):
        return []
    sizes = math.prod(graph.shape(x)), graph.shape(x)[-1:]
    return [y for y in region if y in after and (math.prod(graph.shape(y)), graph.shape(y)[-1:]) == sizes]


def _is_bypassed(graph: Graph, root: gs.Node, x: gs.Tensor, y: gs.Tensor) -> bool:
    """Whether the square root is needed for more than `y`, as for both terms of `norm - relu(norm - 5)`."""
    nodes = ancestors([y], stop=lambda tensor: tensor is x or not graph.is_activation(tensor))
    inside, after = IdentitySet(nodes), IdentitySet(root.outputs)
    for node in nodes[:-1]:
        if any(tensor in after for tensor in node.inputs):
            after.update(node.outputs)
    between = [tensor for tensor in after if tensor is not y]
    return any(graph.is_output(tensor) or any(node not in inside for node in readers(tensor)) for tensor in between)


def _is_parameter(graph: Graph, node: gs.Node, tensor: gs.Tensor) -> bool:
    """Whether the node's operand is a shape or a weight. An epsilon that changes with the length is neither."""
    if node.op in (*LAYOUTS, "Expand") and tensor is not node.inputs[0]:
        return graph.levels.of(tensor) <= Level.SHAPE
    return is_uniform(graph, tensor)


def _in_float64(probe: Probe, x: gs.Tensor, y: gs.Tensor) -> Callable[[np.ndarray], np.ndarray]:
    def widen(node: gs.Node, tensor: gs.Tensor, value: np.ndarray) -> np.ndarray:
        return value.astype(np.float64) if value.dtype.kind == "f" else value

    return lambda rows: probe.evaluate([y], [(x, rows.reshape(probe.shape(x)))], widen)[0].reshape(rows.shape)


def _rows(probe: Probe, x: gs.Tensor, rng: np.random.Generator) -> np.ndarray:
    """Rows with mean 0 and variance 1, and no element near 0."""
    *lead, width = probe.shape(x)
    rows = rng.uniform(1, 2, (int(np.prod(lead)), width)) * np.resize([1, -1], width)
    rows -= rows.mean(-1, keepdims=True)
    return rows / rows.std(-1, keepdims=True)


def _fit(graph: Graph, x: gs.Tensor, y: gs.Tensor, structure: Structure) -> _Norm | None:
    """The norm that computes `y` from `x`, or None if no LayerNorm or RMSNorm does."""
    if graph.dtype(x) != np.float32 or graph.static_size(x) < 2:
        return None
    if 0 < structure.epsilon < np.finfo(np.float32).tiny:  # a GPU would take it for 0
        return None
    rng = np.random.default_rng(0)
    run, unit = _in_float64(graph.probes[0], x, y), _rows(graph.probes[0], x, rng)
    with np.errstate(all="ignore"):
        up, down = run(unit)[0], run(-unit)[0]
        beta, gamma = (up + down) / 2, (up - down) / 2 / unit[0] * np.sqrt(1 + structure.epsilon)
        if not (np.isfinite([gamma, beta]).all() and gamma.any()):
            return None
        norm = _Norm(
            structure.centred, gamma, np.where(abs(beta) < 1e-12, 0, beta), float(np.float32(structure.epsilon))
        )
        for turn, probe in enumerate(graph.probes[:3]):
            rows = _rows(probe, x, rng)
            rows = rng.normal(size=rows.shape) + rng.normal(size=(len(rows), 1))
            # Rows of many magnitudes, including the one at which epsilon matters most.
            rows *= np.resize(np.roll([norm.epsilon**0.5 or 1, 1, 1e-2, 1e3, 1e-4, 1e-6], -turn), len(rows))[:, None]
            if not np.allclose(_in_float64(probe, x, y)(rows), norm(rows), rtol=1e-6, atol=1e-6 * abs(gamma).max()):
                return None
    return norm


def _emit(graph: Graph, x: gs.Tensor, norm: _Norm) -> gs.Tensor:
    gamma, beta = norm.gamma.astype(np.float32), norm.beta.astype(np.float32)
    if norm.centred:
        return graph.add("LayerNormalization", x, gamma, beta, axis=-1, epsilon=norm.epsilon)
    y = graph.add("RMSNormalization", x, gamma, axis=-1, epsilon=norm.epsilon)
    return graph.add("Add", y, beta) if beta.any() else y


def _complete(graph: Graph, node: gs.Node) -> None:
    """Normalize a norm over the last axis: full-width weights, an explicit epsilon, and a beta for LayerNorm."""
    x, width = node.inputs[0], graph.static_size(node.inputs[0])
    if node.attrs.get("axis", -1) not in (-1, graph.rank(x) - 1):
        return
    weights = []
    for tensor in node.inputs[1 : 3 if optional_input(node, 2) else 2]:
        value = graph.fixed(tensor)
        if value is None or (value.size != 1 and (value.size, value.shape[-1]) != (width, width)):
            return
        weights.append(tensor if tensor.shape == (width,) else np.broadcast_to(value.ravel(), width))
    if node.op == "LayerNormalization" and len(weights) == 1:
        weights.append(np.zeros(width, graph.dtype(x)))
    graph.replace(node.outputs[0], graph.add(node.op, x, *weights, axis=-1, epsilon=node.attrs.get("epsilon", 1e-5)))
