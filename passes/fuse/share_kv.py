"""FusedAttention(q, repeat(k), repeat(v))  ->  grouped attention, which reads each K and V head where it is."""

from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from trtfuse.plugins.ops.attention import FusedAttention, GroupedAttention, columns_of, heads_of, softcap_of
from trtfuse.plugins.ops.catalog import fused_op

from ..analysis.token_columns import TokenColumns, token_columns
from ..analysis.views import is_move, push
from ..ir.dims import dims
from ..ir.graph import Graph
from ..ir.traversal import LAYOUTS, producer


class _Heads(NamedTuple):
    source: TokenColumns
    columns: np.ndarray  # [heads, head_size]
    is_copied: bool  # whether a node on the way repeats elements, if only once or in another order than a group's

    def repeat_in_runs_of(self, count: int) -> bool:
        runs = self.columns.reshape(-1, count, self.columns.shape[1])
        return bool(np.all(runs == runs[:, :1]))


def share_kv(graph: Graph) -> None:
    nodes = [node for node in graph.nodes() if isinstance(fused_op(node.domain, node.op), FusedAttention)]
    graph.rewrite(nodes, _share)


def _share(graph: Graph, attention: gs.Node) -> None:
    op, attrs = fused_op(attention.domain, attention.op), attention.attrs
    assert isinstance(op, FusedAttention)
    given, heads = op.bind(attention.inputs), heads_of("k", attrs)
    k, v = (_heads(graph, given[name], columns_of(name, attrs), heads) for name in "kv")
    if k is None or v is None:
        return
    divisors = (count for count in range(heads, 0, -1) if heads % count == 0)
    group = next(count for count in divisors if k.repeat_in_runs_of(count) and v.repeat_in_runs_of(count))
    if group == 1 and not (k.is_copied or v.is_copied):
        return
    for name, found in (("k", k), ("v", v)):
        given[name] = found.source._replace(columns=found.columns[::group].ravel()).build(graph)
    changes: dict[str, float] = {"k_offset": 0, "v_offset": 0}
    if group > 1:
        op = GroupedAttention(op.padding, op.bias)
        changes |= {"kv_heads": heads // group, "softcap": softcap_of(attrs)}
    (context,) = graph.add_fused(op, list(given.values()), **attrs | changes)
    graph.replace(attention.outputs[0], context)


def _heads(graph: Graph, operand: gs.Tensor, own: slice, heads: int) -> _Heads | None:
    """Where K or V comes from, before any copy was made. None if nothing on the way can make one."""
    chain: list[gs.Node] = []  # from the operand back
    while (node := producer(chain[-1].inputs[0] if chain else operand)) is not None and _only_moves(graph, node):
        chain.append(node)
    while chain:
        base = chain[-1].inputs[0]
        taken = [push(probe, base, operand)[..., own] for probe in graph.probes[:2]]
        if source := token_columns(graph, base, taken, like=operand):
            return _Heads(source, source.columns.reshape(heads, -1), any(node.op not in LAYOUTS for node in chain))
        chain.pop()
    return None


def _only_moves(graph: Graph, node: gs.Node) -> bool:
    """Whether the node takes its elements from its first input alone, by a rule that the short probes show."""
    joins_others = node.op == "Concat" and any(part is not node.inputs[0] for part in node.inputs)
    return is_move(graph, node) and not joins_others and all(dims(graph, node.outputs[0]))
