"""norm(table0[ids0] + table1[ids1] + ...)  ->  EmbedNorm(ids0, ids1, ..., table0, table1, ..., gamma, beta)

A term need not be a Gather: a slice of a table, or a stored row, is a lookup whose ids are known.
"""

from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from trtfuse.plugins.ops.base import Kind
from trtfuse.plugins.ops.embed_norm import MAX_TABLES, EmbedNorm

from ..ir.declined import Declined, NothingToFuse
from ..ir.dims import expand, reshape
from ..ir.graph import Graph, describe_writer
from ..ir.identity import IdentityMap, IdentitySet
from ..ir.traversal import NORMS, RESHAPES, ancestors, is_lookup, is_op, kind_of, optional_input, producer
from .norm_weights import norm_epsilon, norm_weights

_ON_THE_WAY = (*RESHAPES, "Add", "Sum", "Mul", "Where", "Expand", "Tile", "Slice", "Concat", "Transpose", "Cast")


class _Lookup(NamedTuple):
    table: gs.Constant
    ids: gs.Tensor


def fuse_embed_norm(graph: Graph) -> None:
    graph.rewrite([norm for norm in graph.nodes(*NORMS) if _follows_lookups(graph, norm)], _fuse, family="EmbedNorm")


def _follows_lookups(graph: Graph, norm: gs.Node) -> bool:
    """Whether all the activations that the norm reads begin at lookups, with no layer between."""
    stack, seen = [norm.inputs[0]], IdentitySet[gs.Tensor]()
    while stack:
        tensor = stack.pop()
        node = producer(tensor)
        if tensor in seen or not graph.is_activation(tensor) or (node is not None and is_lookup(node)):
            continue
        if node is None or not is_op(node, *_ON_THE_WAY):
            return False
        seen.add(tensor)
        stack += node.inputs
    return graph.is_activation(norm.inputs[0])


def _fuse(graph: Graph, norm: gs.Node) -> None:
    total = norm.inputs[0]
    if (writer := producer(total)) is not None and kind_of(writer) is Kind.EMBEDDING:
        raise NothingToFuse("another norm of the same sum has taken the lookups")
    weights = norm_weights(graph, norm)
    lookups = _lookups(graph, total)
    if len(lookups) > MAX_TABLES:
        raise Declined(f"it sums {len(lookups)} tables, and the kernel takes {MAX_TABLES}")
    if any(lookup.table.shape[1:] != weights[0].shape for lookup in lookups):
        raise Declined("one of its terms is broadcast along the hidden axis")
    ids = [expand(graph, lookup.ids, graph.shape(total)[:-1]) for lookup in lookups]
    op = EmbedNorm(norm.op == "RMSNormalization", graph.only_reader(total) is not norm, len(lookups))
    outputs = graph.add_fused(op, [*ids, *(lookup.table for lookup in lookups), *weights], epsilon=norm_epsilon(norm))
    for old, new in zip((norm.outputs[0], total), outputs):
        graph.replace(old, new)


def _lookups(graph: Graph, tensor: gs.Tensor) -> list[_Lookup]:
    """The terms whose sum is the tensor, up to broadcasting."""
    node, shape = producer(tensor), graph.shape(tensor)
    if node is None and isinstance(tensor, gs.Constant) and tensor.shape:
        table = tensor if len(tensor.shape) == 2 else graph.constant(tensor.values.reshape(-1, tensor.shape[-1]))
        return [_Lookup(table, graph.constant(np.arange(table.shape[0]).reshape(tensor.shape[:-1])))]
    refusal = Declined(f"a term of its sum comes from {describe_writer(tensor)}, and is not a row of a stored table")
    if node is None or node.domain:
        raise refusal
    if is_lookup(node) and isinstance(node.inputs[0], gs.Constant):
        return [_Lookup(*node.inputs)]
    if node.op in ("Add", "Sum"):
        return [lookup for term in node.inputs for lookup in _lookups(graph, term)]
    if node.op in ("Mul", "Where") and (lookup := _function_of_ids(graph, tensor)):
        return [lookup]
    if node.op not in (*RESHAPES, "Expand", "Tile", "Slice") or not shape:
        raise refusal
    before = graph.shape(node.inputs[0])
    if before[-1:] != shape[-1:]:
        raise refusal
    inner = [_Lookup(t, expand(graph, ids, before[:-1])) for t, ids in _lookups(graph, node.inputs[0])]
    if node.op in RESHAPES:
        return [_Lookup(table, reshape(graph, ids, shape[:-1])) for table, ids in inner]
    return [_Lookup(table, _same_on_ids(graph, node, ids)) for table, ids in inner]


def _same_on_ids(graph: Graph, node: gs.Node, ids: gs.Tensor) -> gs.Tensor:
    """Expand, Tile or Slice, applied to the ids in place of their rows."""
    if node.op == "Expand":
        return expand(graph, ids, graph.shape(node.outputs[0])[:-1])
    steps = optional_input(node, 4)
    if steps is not None and not np.all(graph.fixed(steps) == 1):
        raise Declined(f"{describe_writer(node.outputs[0])} takes a table's rows in steps")
    (moved,) = graph.clone(node, [graph.add("Unsqueeze", ids, [-1]), *node.inputs[1:]])
    return graph.add("Squeeze", moved, [-1])


def _function_of_ids(graph: Graph, tensor: gs.Tensor) -> _Lookup | None:
    """A lookup that is then scaled, or zeroed at one id, is a lookup in another table."""
    node = tensor.inputs[0]
    rows = [x for x in node.inputs if (gather := producer(x)) is not None and is_lookup(gather)]
    if len(rows) != 1 or not isinstance(rows[0].inputs[0].inputs[0], gs.Constant):
        return None
    table, ids = rows[0].inputs[0].inputs
    values = []
    for other in node.inputs:
        value = table.values if other is rows[0] else graph.fixed(other)
        if other is not rows[0] and (value is None or value.size > 1):
            value = _by_id(graph, other, ids, table.shape[0])
        if value is None:
            return None
        values.append(value)
    (folded,) = graph.operations.of(node).run(values)
    return _Lookup(graph.constant(folded.reshape(table.shape), name=table.name), ids)


def _by_id(graph: Graph, tensor: gs.Tensor, ids: gs.Tensor, count: int) -> np.ndarray | None:
    """[count, 1]: the tensor's value for each id, if it is computed from each id alone."""
    value = IdentityMap([(ids, np.arange(count, dtype=graph.dtype(ids)))])
    if graph.shape(tensor) != (*graph.shape(ids), 1):
        return None
    for node in ancestors([tensor], stop=lambda t: t is ids):
        known = [
            value.get(t, t.values if isinstance(t, gs.Constant) and t.values.size == 1 else None) for t in node.inputs
        ]
        if any(isinstance(t, gs.Constant) and is_op(node, "Equal") and np.any(t.values < 0) for t in node.inputs):
            return None  # a negative id shares its row with another
        if is_op(node, *RESHAPES) and node.inputs[0] in value:
            value[node.outputs[0]] = value[node.inputs[0]]
        elif is_op(node, "Equal", "Not", "Cast") and all(array is not None for array in known):
            value[node.outputs[0]] = graph.operations.of(node).run(known)[0].ravel()
    return value[tensor].reshape(-1, 1) if tensor in value and value[tensor].size == count else None
