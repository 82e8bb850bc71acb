"""Gemm, Einsum, Attention and RotaryEmbedding  ->  MatMul and plain ops, so that the fusions see one spelling."""

import math
import string

import numpy as np
import onnx_graphsurgeon as gs

from ..analysis.views import transpose
from ..ir.declined import Declined
from ..ir.dims import reshape, size_tensor
from ..ir.graph import Graph
from ..ir.traversal import optional_input
from .heads import cap_scores, holds_a_past, repeat_heads, rotate


def expand_products(graph: Graph) -> None:
    graph.rewrite(graph.nodes("Gemm"), _gemm)
    graph.rewrite(graph.nodes("RotaryEmbedding"), _rotary)
    graph.rewrite(graph.nodes("Einsum"), _einsum, family="FullyConnected")
    graph.rewrite(graph.nodes("Attention"), _attention, family="FusedAttention")


def _rotary(graph: Graph, node: gs.Node) -> None:
    (x, cos, sin), positions = node.inputs[:3], optional_input(node, 3)
    head_size = graph.static_size(x) // (node.attrs["num_heads"] if graph.rank(x) == 3 else 1)
    if positions is not None:
        cos, sin = (graph.add("Gather", table, positions) for table in (cos, sin))
    rotary_size, interleaved = node.attrs.get("rotary_embedding_dim") or head_size, bool(node.attrs.get("interleaved"))
    graph.replace(node.outputs[0], rotate(graph, x, cos, sin, head_size, rotary_size, interleaved))


def _gemm(graph: Graph, node: gs.Node) -> None:
    a, b = (transpose(graph, x, (1, 0)) if node.attrs.get(f"trans{n}") else x for n, x in zip("AB", node.inputs))
    alpha = node.attrs.get("alpha", 1)
    stored = isinstance(b, gs.Constant)
    result = (
        graph.add("MatMul", a, graph.scaled(b, alpha)) if stored else graph.scaled(graph.add("MatMul", a, b), alpha)
    )
    if (c := optional_input(node, 2)) is not None and node.attrs.get("beta", 1):
        result = graph.add("Add", result, graph.scaled(c, node.attrs.get("beta", 1)))
    graph.replace(node.outputs[0], result)


def _einsum(graph: Graph, node: gs.Node) -> None:
    if len(node.inputs) != 2:
        return
    left, right, out = _subscripts(graph, node)
    a, b = node.inputs
    if any(len(set(term)) < len(term) for term in (left, right)) or (set(left) ^ set(right)) - set(out):
        raise Declined(f"{node.attrs['equation']!r} takes a diagonal or sums one operand, so it is no matrix product")
    if isinstance(a, gs.Constant) or (not isinstance(b, gs.Constant) and out[-1:] not in right):
        a, b, left, right = b, a, right, left
    size = dict(zip(left, graph.shape(a)))
    if any(size.setdefault(letter, own) != own for letter, own in zip(right, graph.shape(b))):
        raise Declined(f"{node.attrs['equation']!r} broadcasts a labelled axis")
    batch = [x for x in out if x in left and x in right]
    rows, columns = [x for x in out if x not in right], [x for x in out if x not in left]
    summed = [x for x in left if x not in out]

    def shaped(tensor: gs.Tensor, groups: list[list[str]]) -> gs.Tensor:
        return reshape(graph, tensor, tuple(math.prod(size[x] for x in group) for group in groups))

    def operand(tensor: gs.Tensor, term: str, groups: list[list[str]]) -> gs.Tensor:
        return shaped(transpose(graph, tensor, [term.index(x) for group in groups for x in group]), groups)

    lead = [[x] for x in batch]
    row_groups = [[x] for x in rows] if rows and not batch else [rows]  # a projection keeps its input's rank
    product = graph.add(
        "MatMul", operand(a, left, [*lead, *row_groups, summed]), operand(b, right, [*lead, summed, columns])
    )
    order = batch + rows + columns
    graph.replace(
        node.outputs[0], transpose(graph, shaped(product, [[x] for x in order]), [order.index(x) for x in out])
    )


def _subscripts(graph: Graph, node: gs.Node) -> tuple[str, str, str]:
    """The equation's three terms, with letters in place of an ellipsis."""
    equation = node.attrs["equation"].replace(" ", "")
    given_terms, arrow, out = equation.partition("->")
    terms = given_terms.split(",")
    counts = [graph.rank(x) - len(term.replace("...", "")) for x, term in zip(node.inputs, terms)]
    spare = "".join(x for x in string.ascii_letters if x not in equation)[: max(counts)]
    left, right = (term.replace("...", spare[len(spare) - count :]) for term, count in zip(terms, counts))
    once = "".join(sorted(x for x in given_terms if x.isalpha() and given_terms.count(x) == 1))
    return left, right, out.replace("...", spare) if arrow else spare + once


def _attention(graph: Graph, node: gs.Node) -> None:
    has_cache = holds_a_past(graph, optional_input(node, 4)) or any(t.name for t in node.inputs[6:])
    if has_cache or any(t.outputs or graph.is_output(t) for t in node.outputs[1:]):
        raise Declined("it has a key-value cache or returns its scores", "export it without them")
    flat = graph.rank(node.inputs[0]) == 3

    def by_head(x: gs.Tensor, heads: str) -> gs.Tensor:
        return transpose(graph, graph.add("Reshape", x, [0, 0, node.attrs[heads], -1]), (0, 2, 1, 3)) if flat else x

    q, k, v = map(by_head, node.inputs[:3], ("q_num_heads", "kv_num_heads", "kv_num_heads"))
    heads, head_size = graph.static_size(q, 1), graph.static_size(q)
    queries, keys = (graph.shape(x)[2] for x in (q, k))
    k, v = (repeat_heads(graph, x, heads) for x in (k, v))
    dtype = graph.dtype(q)
    zero, hidden = graph.constant(0, dtype), graph.constant(-np.inf, dtype)
    scale = graph.constant(node.attrs.get("scale") or head_size**-0.5, dtype)
    scores = graph.add("Mul", graph.add("MatMul", q, transpose(graph, k, (0, 1, 3, 2))), scale)
    scores = cap_scores(graph, scores, node.attrs.get("softcap", 0))
    if (mask := optional_input(node, 3)) is not None:
        scores = (
            graph.add("Where", mask, scores, hidden)
            if graph.dtype(mask).kind == "b"
            else graph.add("Add", scores, mask)
        )
    if node.attrs.get("is_causal"):
        query, key = (graph.add("Range", 0, graph.add("Squeeze", size_tensor(graph, n)), 1) for n in (queries, keys))
        scores = graph.add("Where", graph.add("LessOrEqual", key, graph.add("Unsqueeze", query, [1])), scores, hidden)
    weights = graph.add("Softmax", scores, axis=-1)
    context = graph.add("MatMul", graph.add("Where", graph.add("IsNaN", weights), zero, weights), v)
    if flat:
        context = graph.add("Reshape", transpose(graph, context, (0, 2, 1, 3)), [0, 0, -1])
    graph.replace(node.outputs[0], context)
