"""FusedAttention(rotate(norm(q)), rotate(norm(k)), v)  ->  FusedAttention on the output of one Rotary(q, k, ...)

The op pairs the two halves of a head. Any other pairing becomes that one by reordering the columns of Q and K alike,
which leaves their product as it is. `merge_qkv` then folds the order into the weights.
"""

import hashlib
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from trtfuse.plugins.ops.attention import FusedAttention, columns_of, heads_of
from trtfuse.plugins.ops.catalog import fused_op
from trtfuse.plugins.ops.rotary import HeadNorm, Rotary

from ..analysis.token_columns import TokenColumns
from ..ir.declined import Declined
from ..ir.dims import expand
from ..ir.evaluate import operation_key
from ..ir.graph import Graph
from ..ir.identity import IdentityMap
from ..ir.symbolic.sizes import Sizes
from ..ir.traversal import NORMS, ancestors, producer
from .norm_weights import norm_epsilon
from .rotary_match import Angles, match_rotation


class _Norm(NamedTuple):
    kind: HeadNorm
    epsilon: float
    weights: list[np.ndarray]  # each [heads, head_size]
    x: TokenColumns  # its input


class _Tables:
    """Builds the op's `cos` and `sin`. Equal computations share one tensor, even from copies of a constant."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._numbers: IdentityMap[gs.Tensor, int] = IdentityMap()
        self._computations: dict[Hashable, int] = {}
        self._built: dict[Hashable, gs.Tensor] = {}

    def key(self, angles: Angles) -> Hashable:
        tables = tuple((self._number(part.tensor), part.order, part.shape) for part in angles.tables)
        return tables, angles.columns.tobytes(), angles.factors.astype(np.float32).tobytes()

    def build(self, angles: Angles, tokens: Sizes) -> gs.Tensor:
        """fp32 [batch, seq, rotary_size]. `tokens` is [batch, seq]."""
        graph, key = self._graph, (self.key(angles), tokens)
        if key not in self._built:
            shared = all(part.shape[0] == 1 for part in angles.tables)
            rows = [part.rows(graph) for part in angles.tables]
            rows = rows if shared else [self._for_each_sequence(row, tokens) for row in rows]
            table = graph.add("Concat", *rows, axis=-1) if len(rows) > 1 else rows[0]
            table = TokenColumns(table, (0, 1, 2), graph.shape(table), angles.columns).build(graph)
            table = table if graph.dtype(table) == np.float32 else graph.cast(table, np.dtype(np.float32))
            if np.any(angles.factors != 1):
                table = graph.add("Mul", table, angles.factors.astype(np.float32))
            self._built[key] = self._for_each_sequence(table, tokens)
        return self._built[key]

    def _for_each_sequence(self, table: gs.Tensor, tokens: Sizes) -> gs.Tensor:
        return expand(self._graph, table, (*tokens, self._graph.static_size(table)))

    def _number(self, tensor: gs.Tensor) -> int:
        for node in ancestors([tensor], stop=self._numbers.__contains__):
            reads = tuple(self._known(read) for read in node.inputs)
            for place, output in enumerate(node.outputs):
                self._numbers[output] = self._intern((operation_key(node), reads, place))
        return self._known(tensor)

    def _known(self, tensor: gs.Tensor) -> int:
        if tensor not in self._numbers:  # an input or a constant
            key: Hashable = tensor.name
            if isinstance(tensor, gs.Constant):
                key = tensor.values.dtype.name, tensor.values.shape, hashlib.sha256(tensor.values.tobytes()).digest()
            self._numbers[tensor] = self._intern(key)
        return self._numbers[tensor]

    def _intern(self, key: Hashable) -> int:
        return self._computations.setdefault(key, len(self._computations))


def fuse_rotary(graph: Graph) -> None:
    tables = _Tables(graph)
    nodes = [node for node in graph.nodes() if isinstance(fused_op(node.domain, node.op), FusedAttention)]
    graph.rewrite(nodes, lambda graph, node: _fuse(graph, node, tables), family=Rotary.family)


def _fuse(graph: Graph, attention: gs.Node, tables: _Tables) -> None:
    attrs, head_size = attention.attrs, attention.attrs["head_size"]
    q, k = (match_rotation(graph, x, columns_of(name, attrs), head_size) for name, x in zip("qk", attention.inputs))
    tokens, key_tokens = (graph.shape(x)[:2] for x in attention.inputs[:2])
    has_same_angles = (tables.key(q.cos), tables.key(q.sin)) == (tables.key(k.cos), tables.key(k.sin))
    if tokens != key_tokens or not has_same_angles or not np.array_equal(q.order, k.order):
        raise Declined("it turns Q and K by different angles")

    op, sources, weights, epsilon = Rotary(), [q.x, k.x], [], 0.0
    q_norm, k_norm = (_head_norm(graph, rotation.x, head_size) for rotation in (q, k))
    if q_norm and k_norm and (q_norm.kind, q_norm.epsilon) == (k_norm.kind, k_norm.epsilon):
        op, sources, epsilon = Rotary(q_norm.kind), [q_norm.x, k_norm.x], q_norm.epsilon
        weights = [graph.constant(np.concatenate(both)) for both in zip(q_norm.weights, k_norm.weights)]
    inputs = [*(x.build(graph) for x in sources), tables.build(q.cos, tokens), tables.build(q.sin, tokens), *weights]
    sizes = {"heads": attrs["heads"], "kv_heads": heads_of("k", attrs), "head_size": head_size}
    (turned,) = graph.add_fused(op, inputs, **sizes, q_offset=0, k_offset=0, epsilon=epsilon)
    changes = {"q_offset": 0, "k_offset": attrs["heads"] * head_size, "scale": attrs["scale"] * q.factor * k.factor}
    graph.replace(attention.outputs[0], graph.clone(attention, [turned, turned, *attention.inputs[2:]], **changes)[0])


def _head_norm(graph: Graph, x: TokenColumns, head_size: int) -> _Norm | None:
    """The norm that computes `x`, if each of its rows is exactly one head."""
    x, gain = _without_gain(graph, x)
    norm, last = producer(x.tensor, *NORMS), graph.rank(x.tensor) - 1
    if norm is None or len(norm.outputs) > 1 or norm.attrs.get("axis", -1) not in (-1, last) or x.order[-1] != last:
        return None
    if graph.shape(x.tensor)[-1] != head_size:
        return None
    rows, places = np.divmod(x.columns.reshape(-1, head_size), head_size)
    if np.any(rows != rows[:, :1]) or np.any(np.sort(places) != np.arange(head_size)):
        return None
    if not all(isinstance(weight, gs.Constant) and weight.shape == (head_size,) for weight in norm.inputs[1:]):
        return None
    weights = [weight.values[places] * gain.reshape(places.shape) for weight in norm.inputs[1:]]
    if norm.op == "LayerNormalization" and len(weights) == 1:
        weights.append(np.zeros_like(weights[0]))
    kind: HeadNorm = "Rms" if norm.op == "RMSNormalization" else "LayerNorm"
    return _Norm(kind, norm_epsilon(norm), weights, x._replace(tensor=norm.inputs[0]))


def _without_gain(graph: Graph, x: TokenColumns) -> tuple[TokenColumns, np.ndarray]:
    """Take off a product with stored weights, which may differ by head. Returns the weight of each column too."""
    product = producer(x.tensor, "Mul")
    for inner, stored in () if product is None else (product.inputs, product.inputs[::-1]):
        if isinstance(stored, gs.Constant) and graph.shape(inner) == graph.shape(x.tensor):
            whole = np.broadcast_to(stored.values, graph.probes[0].shape(inner))
            rows = whole.transpose(x.order).reshape(-1, x.width)
            if np.all(rows == rows[0]):
                return x._replace(tensor=inner), rows[0, x.columns]
    return x, np.ones(len(x.columns), graph.dtype(x.tensor))
