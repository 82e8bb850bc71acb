"""Recognize a rotary embedding in any spelling, by working out what each element of Q or K is made of.

Between a rotation's input `x` and attention, every element is a sum of at most two terms `factor * x[i] * table[j]`.
Indices are run through the nodes to find `i` and `j`. The tables are never evaluated, so they may hold any angles.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from ..analysis.token_columns import TokenColumns, token_columns
from ..analysis.views import indices, is_move
from ..ir.declined import Declined, NothingToFuse
from ..ir.dims import dims
from ..ir.graph import Graph, origin
from ..ir.identity import IdentityMap, IdentitySet
from ..ir.probe import Probe
from ..ir.traversal import ELEMENTWISE, LAYOUTS, NORMS, ancestors, is_lookup, is_op, producer

_MAX_NODES = 96
_NONE = -1
# `table` numbers the tables, and is _NONE in an element that passes through. `x` is _NONE if there is no term.
_TERM = np.dtype([("x", np.int32), ("table", np.int32), ("entry", np.int32), ("factor", np.float32)])
_NO_TERM = np.array((_NONE, _NONE, 0, 0), _TERM)
_PARTS = ELEMENTWISE | LAYOUTS | {"Concat", "Expand", "Tile"}


class Angles(NamedTuple):
    """The op's `cos` or `sin`: some columns of the tables, laid side by side, times constant factors."""

    tables: list[TokenColumns]
    columns: np.ndarray
    factors: np.ndarray


class Rotation(NamedTuple):
    """The operand is `factor` times the op's result, with each head's columns put back from `order`."""

    x: TokenColumns  # its columns are in the op's order
    order: np.ndarray  # [head_size]: the first of each pair, their partners, and then those that pass through
    cos: Angles
    sin: Angles
    factor: float


def match_rotation(graph: Graph, operand: gs.Tensor, own: slice, head_size: int) -> Rotation:
    """`operand` is [batch, seq, width], and holds Q or K in its columns `own`."""
    x = _rotated_tensor(graph, operand)
    nodes = ancestors([operand], stop=lambda tensor: tensor is x or _is_table(graph, tensor))
    tables = list(IdentitySet(t for n in nodes if n.op == "Mul" for t in n.inputs if _varies(graph, t)))
    found = []
    for probe in graph.probes[:2]:
        terms = _Expansion(graph, probe, tables).run(nodes, x)[operand][:, :, own]
        found.append(terms.reshape(*terms.shape[:2], -1, head_size, 2))  # [batch, seq, heads, head_size, 2]
    order, half = _pairs(found[0][0, 0, 0])
    found = [_own_term_first(terms[..., order, :], half) for terms in found]
    first = found[0][0, 0, 0]
    for terms in found:
        turning = terms["x"][..., : 2 * half, :]
        is_paired = np.array_equal(turning[..., 1], np.roll(turning[..., 0], half, -1))
        is_alike = all(np.all(terms[field] == first[field]) for field in ("table", "factor"))
        if not (is_paired and is_alike and np.all(terms["entry"] == terms["entry"][:, :, :1])):
            raise Declined("its heads are not all rotated alike")
    taken = [terms["x"][..., 0].reshape(*terms.shape[:2], -1) for terms in found]
    if (source := token_columns(graph, x, taken, like=operand)) is None:
        raise Declined("it mixes tokens, or its input holds no row for each token")
    factor, passing = float(first["factor"][-1, 0]), first[2 * half :, 0]
    if not factor or np.any(passing["factor"] != factor) or np.any(passing["table"] != _NONE):
        raise Declined("it scales the columns that it does not rotate")
    cos, sin = (_angles(graph, tables, [t[:, :, 0, : 2 * half, i] for t in found], operand, factor) for i in (0, 1))
    return Rotation(source, order, cos, sin, factor)


def _is_table(graph: Graph, tensor: gs.Tensor) -> bool:
    """Whether it is computed from positions and constants. A lookup by `position_ids` counts as an activation."""
    stack, seen = [tensor], IdentitySet[gs.Tensor]()
    while stack:
        tensor = stack.pop()
        if tensor in seen or not graph.is_activation(tensor):
            continue
        seen.add(tensor)
        node = producer(tensor)
        if node is None or not is_op(node, *_PARTS) or len(seen) > _MAX_NODES:
            return False
        stack += [] if is_lookup(node) else node.inputs
    return True


def _varies(graph: Graph, tensor: gs.Tensor) -> bool:
    """Whether it is a table, and no constant factor."""
    return graph.scalar(tensor) is None and _is_table(graph, tensor)


def _rotated_tensor(graph: Graph, operand: gs.Tensor) -> gs.Tensor:
    """The input of the rotation: what is multiplied by tables, before it was moved about or negated."""
    region, inside, scaled = [operand], IdentitySet([operand]), []
    for tensor in region:
        node = producer(tensor, *_PARTS, *NORMS)
        if node is None or len(region) > _MAX_NODES:
            continue
        reads = [read for read in node.inputs if read.name and not _is_table(graph, read)]
        if node.op == "Mul" and len(reads) == 1 and any(_varies(graph, read) for read in node.inputs):
            scaled.append(reads[0])
        else:
            region += [read for read in reads if read not in inside]
            inside.update(reads)
    if len(scaled) < 2:
        raise NothingToFuse("it is not rotated")
    origins = [_origin_of(graph, tensor) for tensor in scaled]  # a gain before the rotation may be among them
    return max(origins, key=lambda x: sum(other is x for other in origins))


def _origin_of(graph: Graph, tensor: gs.Tensor) -> gs.Tensor:
    """The earliest tensor that has all of this one's elements, up to a constant factor."""

    def is_computed(read: gs.Tensor) -> bool:
        node = read.inputs[0]
        is_scaled = is_op(node, "Mul", "Div") and any(graph.scalar(x) for x in node.inputs)
        return not (graph.is_activation(read) and (is_move(graph, node) or is_op(node, "Neg") or is_scaled))

    origins: IdentityMap[gs.Tensor, gs.Tensor] = IdentityMap()
    for node in ancestors([tensor], stop=is_computed):
        found = list(IdentitySet(origins.get(x, x) for x in node.inputs if x.name and graph.is_activation(x)))
        if len(found) == 1:
            origins.update((output, found[0]) for output in node.outputs)
    return origins.get(tensor, tensor)


class _Expansion:
    """Computes the terms of each tensor at one probe, as an array [*its shape, 2]."""

    def __init__(self, graph: Graph, probe: Probe, tables: Sequence[gs.Tensor]) -> None:
        self.graph, self.probe = graph, probe
        self.numbers = IdentityMap((table, number) for number, table in enumerate(tables))
        self.terms: IdentityMap[gs.Tensor, np.ndarray] = IdentityMap()

    def run(self, nodes: Sequence[gs.Node], x: gs.Tensor) -> IdentityMap[gs.Tensor, np.ndarray]:
        start = self.terms[x] = np.full((*self.probe.shape(x), 2), _NO_TERM)
        start["x"][..., 0], start["factor"][..., 0] = indices(self.probe, x), 1
        for node in reversed(nodes[-_MAX_NODES:]):  # so that the nearest obstacle is the one that is named
            if not (is_move(self.graph, node) or is_op(node, "Add", "Div", "Mul", "Neg", "Sub")):
                raise _obstacle(node)
        for node in nodes:
            results = self._moved(node) if is_move(self.graph, node) else [self._computed(node)]
            if not all(all(dims(self.graph, output)) for output in node.outputs):
                raise _obstacle(node)  # such as a cut at a fixed length, which the short probes do not reach
            self.terms.update(zip(node.outputs, results))
        return self.terms

    def _moved(self, node: gs.Node) -> list[np.ndarray]:
        data = node.inputs if node.op == "Concat" else node.inputs[:1]
        if not all(tensor in self.terms for tensor in data):
            raise _obstacle(node)
        arrays, start = [], 0
        for tensor in data:
            arrays.append(indices(self.probe, tensor) + start)
            start += arrays[-1].size
        arguments = [self.probe.value(tensor) if tensor.name else None for tensor in node.inputs[len(data) :]]
        rows = [self.terms[tensor].reshape(-1, 2) for tensor in data]
        joined = np.concatenate(rows) if len(rows) > 1 else rows[0]
        return [joined.take(taken, axis=0) for taken in self.graph.operations.of(node).run([*arrays, *arguments])]

    def _computed(self, node: gs.Node) -> np.ndarray:
        shape = self.probe.shape(node.outputs[0])
        known = [np.broadcast_to(self.terms[x], (*shape, 2)).copy() for x in node.inputs if x in self.terms]
        others = [x for x in node.inputs if x not in self.terms]
        if not known:
            raise _obstacle(node)
        result = known[0]
        if node.op == "Neg":
            result["factor"] *= -1
        elif node.op in ("Add", "Sub") and not others and all(np.all(x["x"][..., 1] == _NONE) for x in known):
            result[..., 1] = known[1][..., 0]
            result["factor"][..., 1] *= -1 if node.op == "Sub" else 1
        elif node.op == "Mul" and others and others[0] in self.numbers and np.all(result["table"] == _NONE):
            result["table"] = np.where(result["x"] == _NONE, _NONE, self.numbers[others[0]])
            result["entry"] = np.where(result["x"] == _NONE, 0, indices(self.probe, others[0])[..., None])
        elif node.op == "Mul" and others and (scalar := self.graph.scalar(others[0])):
            result["factor"] *= scalar
        elif node.op == "Div" and (scalar := self.graph.scalar(node.inputs[1])):
            result["factor"] /= scalar
        else:
            raise _obstacle(node)
        return result


def _obstacle(node: gs.Node) -> Declined:
    return Declined(f"{node.op} node {origin(node.name)!r} lies between the rotation's input and attention")


def _pairs(head: np.ndarray) -> tuple[np.ndarray, int]:
    """The op's order of one head's columns, and the number of pairs. Partners read the same two elements."""
    pairs: dict[frozenset[int], list[int]] = {}
    passing = []
    for column, sources in enumerate(head["x"].tolist()):
        if _NONE in sources:
            passing.append(column)
        else:
            pairs.setdefault(frozenset(sources), []).append(column)
    if not pairs or any(len(sources) != 2 or len(columns) != 2 for sources, columns in pairs.items()):
        raise Declined("it does not turn a head's columns in pairs")
    firsts, partners = zip(*pairs.values())
    return np.array([*firsts, *partners, *passing]), len(pairs)


def _own_term_first(terms: np.ndarray, half: int) -> np.ndarray:
    """The first of a pair takes the earlier of its two elements for its own, and its partner the later one."""
    column = np.arange(terms.shape[-2])
    is_ascending = terms["x"][..., 0] < terms["x"][..., 1]
    swaps = (column < 2 * half) & (is_ascending != (column < half))
    return np.where(swaps[..., None], terms[..., ::-1], terms)


def _angles(
    graph: Graph, tables: Sequence[gs.Tensor], found: Sequence[np.ndarray], like: gs.Tensor, factor: float
) -> Angles:
    """`found` has one term for each token and rotated column, at each probe."""
    first = found[0][0, 0]
    parts, columns, start = [], np.zeros(len(first), np.int64), 0
    for number in dict.fromkeys(first["table"].tolist()):
        uses = first["table"] == number
        taken = [terms["entry"][..., uses] for terms in found]
        part = None if number == _NONE else token_columns(graph, tables[number], taken, like, may_be_shared=True)
        if part is None:
            raise Declined("its angles are not one row for each token")
        parts.append(part)
        columns[uses] = start + part.columns
        start += part.width
    return Angles(parts, columns, first["factor"] / factor)
