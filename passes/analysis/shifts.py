"""Two facts about left padding that the tracer cannot find by itself, and is told.

A plain rotation of Q and K changes their product only by the distance between them. And where a pooler reads the last
column of a left-padded batch, it reads the last token.
"""

import functools

import ml_dtypes
import numpy as np
import onnx_graphsurgeon as gs

from trtfuse.plugins.ops.attention import FusedAttention
from trtfuse.plugins.ops.catalog import fused_op
from trtfuse.plugins.ops.rotary import ANGLES, Rotary

from ..dependence.element import Element, Source, Trace
from ..dependence.layers import function_of
from ..dependence.reductions import along
from ..dependence.tracer import Tracer
from ..ir.graph import Graph
from ..ir.identity import ByIdentity
from ..ir.symbolic.polynomial import ZERO, Index, Polynomial, Symbol
from ..ir.traversal import Level, readers
from .probe_setup import probe_at
from .tokens import Tokens, pick_of, tokens_of


def last_column_picks(graph: Graph) -> list[gs.Node]:
    return [node for node in graph.nodes("Gather", "Slice") if (pick := pick_of(graph, node)) and pick.column == -1]


def pick_last_tokens(tracer: Tracer) -> None:
    """Suppose that each pick of the last column takes the last real token."""
    for node in last_column_picks(tracer.graph):
        tokens = tokens_of(tracer.graph, node.inputs[0])
        assert tokens is not None
        tracer.override(node.outputs[0], functools.partial(_last_token, tracer, node, tokens))


def _last_token(tracer: Tracer, pick: gs.Node, tokens: Tokens, index: Index) -> Trace[Element]:
    row = index[tracer.shape(pick.outputs[0]).index(tracer.batch)]
    last = Symbol(("last real token", row), tracer.marker_shape[1], tracer.mask_sources(row), row.symbols, is_real=True)
    at = {tokens.batch: row, tokens.seq: Polynomial.of(last)}
    read = tuple(at.get(axis, ZERO) for axis in range(len(tokens.order)))
    return function_of([(yield from along(tracer, pick.inputs[0], read, tokens.order[2:]))])


def ignore_plain_rotations(tracer: Tracer) -> None:
    """Suppose that a Rotary does not read its angles, where attention sees only their differences."""
    graph, verdicts = tracer.graph, dict[tuple[ByIdentity, ...], bool]()
    for node in graph.nodes():
        if isinstance(op := fused_op(node.domain, node.op), Rotary) and _feeds_only_scores(graph, node):
            cos, sin = (op.bind(node.inputs)[name] for name in ANGLES)
            if (key := (ByIdentity(cos), ByIdentity(sin))) not in verdicts:
                verdicts[key] = _follow_the_position(tracer, cos, sin) and _turn_evenly(graph, cos, sin)
            if verdicts[key]:
                tracer.override(node.outputs[0], functools.partial(_without_angles, tracer, node))


def _without_angles(tracer: Tracer, rotary: gs.Node, index: Index) -> Trace[Element]:
    parts = []
    for tensor in rotary.inputs[:2]:
        parts.append((yield from along(tracer, tensor, index, [-1])))
    return function_of(parts)


def _feeds_only_scores(graph: Graph, rotary: gs.Node) -> bool:
    (turned,) = rotary.outputs
    return not graph.is_output(turned) and all(
        isinstance(fused_op(node.domain, node.op), FusedAttention)
        and [tensor is turned for tensor in node.inputs] == [True, True, *[False] * (len(node.inputs) - 2)]
        for node in readers(turned)
    )


def _follow_the_position(tracer: Tracer, *tables: gs.Tensor) -> bool:
    """Whether they depend on the position alone, so that the longest probe holds every row that they can have."""
    for table in tables:
        if tracer.graph.levels.of(table) > Level.SHAPE:
            return False
        if tracer.value(tracer.element(table, tracer.variables(tracer.shape(table)))).sources - {Source.POSITION}:
            return False
    return True


def _turn_evenly(graph: Graph, cos: gs.Tensor, sin: gs.Tensor) -> bool:
    """Whether each pair is rotated, and by the same angle more at each position, up to the tables' own rounding."""
    longest = {tensor.name: graph.probes[-1].value(tensor) for tensor in graph.inputs}
    # Each table gets a probe of its own, which does not keep the steps on the way to it.
    (cos_low, cos_high), (sin_low, sin_high) = (
        np.split(probe_at(graph, longest).value(table)[0].T, 2) for table in (cos, sin)
    )
    if not (np.array_equal(cos_low, cos_high) and np.array_equal(sin_low, -sin_high)):
        return False
    halves = (half for half in (ml_dtypes.bfloat16, np.float16) if np.array_equal(cos_low.astype(half), cos_low))
    rounding = float(ml_dtypes.finfo(next(halves, np.float32)).eps)
    return all(_is_even(x.astype(np.float64) + 1j * y, rounding) for x, y in zip(cos_low, sin_high))


def _is_even(turns: np.ndarray, rounding: float) -> bool:
    """`turns` has one pair's complex factor at each position. A large angle is itself rounded, in fp32."""
    phases = np.unwrap(np.angle(turns))
    angles = np.linspace(0, phases[-1] - phases[0], len(turns))
    allowed = 4 * (rounding + np.finfo(np.float32).eps * abs(angles)) * abs(turns[0])
    return bool(np.all(abs(turns - turns[0] * np.exp(1j * angles)) <= allowed))
