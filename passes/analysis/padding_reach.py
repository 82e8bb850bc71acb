"""Find out from the graph's structure whether padding, the padded length or other rows affect a result."""

import itertools
import logging
import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace

import onnx_graphsurgeon as gs

from trtfuse.plugins.ops.catalog import fused_op

from ..dependence.by_distance import Grid, distances_to_tabulate, reach_to_tabulate
from ..dependence.context import Premises
from ..dependence.element import Column, Source, Token, Value, given, tokens_in
from ..dependence.tracer import Tracer
from ..ir.assumptions import Assumptions
from ..ir.declined import Declined
from ..ir.graph import Graph, origin
from ..ir.identity import IdentityMap
from ..ir.signature import BATCH, SEQ, Padding
from ..ir.symbolic.polynomial import ZERO, Index, Polynomial, Sources, divide, flatten, unflatten
from ..ir.traversal import is_lookup
from .shifts import ignore_plain_rotations, last_column_picks, pick_last_tokens

logger = logging.getLogger(__name__)

_LOST = (Source.PADDING, Source.PICKED_PADDING)
MAX_FILLS = 256  # an output with more values a token has one fill for all of them, or none


class Reach:
    """What the outputs depend on at real tokens, under some premises. Raises `Declined` if a shape is unknown."""

    def __init__(self, graph: Graph, premises: Premises) -> None:
        self.graph, self.premises, self.tracer = graph, premises, Tracer(graph, premises)
        if premises.padding:  # any two positions that are in play at once get these variables
            query, key = self.tracer.variables((self.tracer.marker_shape[1],) * 2)
            glue = (node for node in graph.nodes() if not graph.is_activation(node.outputs[0]))
            longest = max(graph.probes[-1].shape(graph.input(premises.padding.input))[1:])
            self.tracer.grid = Grid(ZERO, query, key, 1, distances_to_tabulate(reach_to_tabulate(glue, longest)))
        if premises.picks_last_tokens:
            pick_last_tokens(self.tracer)
        if premises.may_shift:
            ignore_plain_rotations(self.tracer)
        # The per-token tensors that can be packed, and the number to put at padding when one is padded again.
        self.fills: IdentityMap[gs.Tensor, float] = IdentityMap()

    def lose_padded_rows(self) -> "Reach":
        """Suppose that every per-token activation that can be is packed."""
        for node in self.graph.nodes() if self.premises.padding else ():
            for tensor in node.outputs:
                is_rows = tensor.name and self.graph.is_activation(tensor) and not is_lookup(node)
                if is_rows and (token_of := self._token_of(tensor)):
                    self._lose(tensor, token_of, is_fused=fused_op(node.domain, node.op) is not None)
        return self

    def _lose(self, tensor: gs.Tensor, token_of: Callable[[Index], Token], is_fused: bool) -> None:
        """A tensor stays padded if its padding was set on purpose, to something other than one number."""
        padded = self.case(tensor, is_real=False)
        if is_fused or padded.is_constant or Source.PADDING in padded.sources or self._ignores_the_mask(tensor):
            self.fills[tensor] = min(max(0, padded.low), padded.high)
            if not padded.is_constant:
                self.tracer.lose_padding(tensor, token_of, padded.low, padded.high)

    def stand_in(self, tensor: gs.Tensor) -> float:
        """The number at the padding of a tensor in `fills`, for the nodes that read it padded again.

        Where any will do it is 1, since they may divide by it or take its logarithm, and a mask does not clear a NaN.
        """
        padded = self.case(tensor, is_real=False)
        return self.fills[tensor] if self.graph.is_output(tensor) else min(max(1, padded.low), padded.high)

    @property
    def sources(self) -> Sources:
        return frozenset().union(*(self.case(output, is_real=True).sources for output in self.graph.outputs))

    @property
    def columns(self) -> list[int]:
        return sorted(source.number for source in self.sources if isinstance(source, Column))

    def culprit(self, source: Hashable) -> str:
        """The node through which `source` reaches an output, in words."""
        output = next(tensor for tensor in self.graph.outputs if source in self.case(tensor, is_real=True).sources)
        node = self.tracer.first_to_read(output, self._index(output), source)
        return "an output" if node is None else f"{node.op} node {origin(node.name)!r}"

    def is_lost(self, output: gs.Tensor) -> bool:
        """Whether a per-token output no longer has the source's values at padding, nor any that hide it."""
        padded = self.case(output, is_real=False)
        return Source.PADDING in padded.sources and not padded.is_hidden

    def output_fill(self, output: gs.Tensor) -> list[float] | None:
        """What the source sets a per-token output to at padding: one number, or one for each of a token's values.

        It is [0] where the source sets nothing, and None where what it sets is not the same for all tokens.
        """
        index, token_of = self._index(output), self._token_of(output)
        assert token_of is not None
        padded = self.case(output, is_real=False)
        if padded.is_constant or (padded.is_hidden and Source.PADDING in padded.sources):
            return [padded.high]
        if self._ignores_the_mask(output) or Source.PADDING in padded.sources:
            return [self.fills.get(output, 0)]
        token = token_of(index)
        choices = [
            [at] if at in token[:2] else [Polynomial.of(i) for i in range(size.constant or 0)]
            for at, size in zip(index, self.tracer.shape(output))
        ]
        if math.prod(map(len, choices)) > MAX_FILLS:
            return None
        values = [self.case(output, is_real=False, index=own) for own in itertools.product(*choices)]
        return [value.low for value in values] if all(value.is_constant for value in values) else None

    def case(self, tensor: gs.Tensor, *, is_real: bool, index: Index | None = None) -> Value:
        """Any element of the tensor, or the one at `index`, where its token is real or where it is padding."""
        index = self._index(tensor) if index is None else index
        element = self.tracer.element(tensor, index)
        if token_of := self._token_of(tensor):
            element = given(element, token_of(index), is_real=is_real)
        return self.tracer.value(element)

    def _ignores_the_mask(self, tensor: gs.Tensor) -> bool:
        """Whether a per-token tensor is computed in the same way at real tokens and at padding."""
        index, token_of = self._index(tensor), self._token_of(tensor)
        assert token_of is not None
        return token_of(index) not in tokens_in(self.tracer.element(tensor, index))

    def _index(self, tensor: gs.Tensor) -> Index:
        """Any element, of the row in question if the tensor has a batch axis."""
        tracer, shape = self.tracer, self.tracer.shape(tensor)
        batch = shape.index(tracer.batch) if tracer.batch in shape else None
        return tuple(tracer.row if axis == batch else at for axis, at in enumerate(tracer.variables(shape)))

    def _token_of(self, tensor: gs.Tensor) -> Callable[[Index], Token] | None:
        """The token that each element belongs to, if the tensor has one row for each token."""
        if self.premises.padding is None:
            return None
        shape, (batch, seq) = self.tracer.shape(tensor), self.tracer.marker_shape
        rows = [axis for axis, size in enumerate(shape) if size == batch][:1]
        positions = [axis for axis, size in enumerate(shape) if size == seq and axis not in rows][:1]
        others = [size for axis, size in enumerate(shape) if axis not in (*rows, *positions)]
        if not positions or not (rows or batch == 1) or any(size.constant is None for size in others):
            return None
        return lambda index: Token(index[rows[0]] if rows else ZERO, index[positions[0]])


def reach_without_padding(graph: Graph, padding: Padding, packed_inputs: bool) -> tuple[Reach, Assumptions]:
    """Show that padding can be removed, with as few assumptions as will do. Raises `Declined` with the obstacle."""
    refusal = None
    for premises in _premises(graph, padding, packed_inputs):
        reach = Reach(graph, premises).lose_padded_rows()
        if (found := _obstacle(reach)) is None:
            columns = [column for column in reach.columns if column or not packed_inputs]
            return reach, Assumptions(
                binary_masks=[padding.input] if premises.is_binary and _has_other_values(graph, padding) else [],
                pad_ids=dict(premises.pad_ids),
                hidden_ids=dict(premises.hidden_ids),
                real_columns=[-1, *columns] if premises.picks_last_tokens else columns,
                nonempty=Source.NONEMPTY in reach.sources,
                leading_token=Source.LEADING_TOKEN in reach.sources and bool(premises.pad_ids),
            )
        refusal = refusal if premises.pad_ids or premises.hidden_ids else found
    assert refusal is not None
    raise refusal


def _has_other_values(graph: Graph, padding: Padding) -> bool:
    spec = graph.signature.input(padding.input)
    return spec.role != "ids" and spec.dtype.kind != "b"


def _premises(graph: Graph, padding: Padding, packed_inputs: bool) -> Iterator[Premises]:
    """From the weakest on. A pooler may look for the pad id, which is then assumed to be where the mask hides.

    A softmax may hide an id as well as padding, and a row is then assumed to hold some other id.
    """
    picks_last_tokens = packed_inputs and not padding.counted and bool(last_column_picks(graph))
    binary = Premises(padding, is_binary=True, is_packed=packed_inputs, picks_last_tokens=picks_last_tokens)
    if not packed_inputs:
        yield replace(binary, is_binary=False)
    yield binary
    for spec in graph.signature.inputs:
        if spec.role == "ids" and spec.name != padding.input and spec.dims == (BATCH, SEQ):
            for mark in spec.marks[:3] if graph.explicit_biases else ():
                yield replace(binary, hidden_ids={spec.name: mark})
            for pad_id in dict.fromkeys((*spec.marks[:3], 0)):
                if 0 <= pad_id < spec.limit:
                    yield replace(binary, pad_ids={spec.name: pad_id})
                    if pad_id in spec.marks:
                        yield replace(binary, pad_ids={spec.name: pad_id}, hidden_ids={spec.name: pad_id})


def _obstacle(reach: Reach) -> Declined | None:
    sources, is_packed = reach.sources, reach.premises.is_packed
    for source in _LOST:
        if source in sources:
            cause = f"padded positions reach a result through {reach.culprit(source)}"
            return Declined(cause, "mask them there, or leave varlen off")
    if is_packed and Source.LENGTH in sources:
        cause = f"a result depends on the padded length, through {reach.culprit(Source.LENGTH)}"
        return Declined(cause, "take lengths from the mask there, or leave varlen off")
    if reach.premises.picks_last_tokens and (culprit := shift_obstacle(reach)):
        cause = f"it pools at the last column, as for left padding, but that changes a result through {culprit}"
        return Declined(cause, "pool at the last real token, or leave varlen off")
    return None


def shift_obstacle(packed: Reach) -> str | None:
    """For a graph that packs: the node through which left padding changes a result, or None if it changes none."""
    assert packed.premises.padding is not None
    if packed.premises.padding.counted:
        return "a mask that is only counted"
    reach = Reach(packed.graph, replace(packed.premises, may_shift=True)).lose_padded_rows()
    sources = reach.sources
    found = [*(source for source in Source if source in sources), *map(Column, reach.columns)]
    return reach.culprit(found[0]) if found else None


def free_axes(graph: Graph, known: Reach | None = None) -> tuple[list[str], Assumptions]:
    """Which of "batch" and "seq" a runtime may pad or split without changing a result, and what that assumes.

    `known` saves tracing the graph again, if it has the right premises.
    """
    signature = graph.signature
    if len(signature.paddings) > 1 or not set(signature.axes) <= {BATCH, SEQ}:
        return [], Assumptions()
    padding = next(iter(signature.paddings), None)
    premises = Premises(padding, is_binary=True, is_packed=True)  # which holds for the columns that a runtime adds
    try:
        sources = (known if known and known.premises == premises else Reach(graph, premises).lose_padded_rows()).sources
    except Declined as declined:
        logger.debug("batches will not be padded or split: %s", declined)
        return [], Assumptions()
    free = ["batch"] if BATCH in signature.axes and Source.OTHER_ROWS not in sources else []
    if SEQ in signature.axes and padding and sources.isdisjoint((*_LOST, Source.LENGTH)):
        free.append("seq")
    return free, Assumptions(nonempty=Source.NONEMPTY in sources)


def padded_queries_count(graph: Graph, premises: Premises, weights: gs.Tensor) -> bool:
    """Whether a result depends on the attention `weights`, [..., queries, keys], of padded queries.

    A pooler that picks one token does not count, as it is defined only where that token is real, unless what it picks
    reaches other rows.
    """
    reach = Reach(graph, premises)
    lead, batch = reach.tracer.shape(weights)[:-2], reach.tracer.batch
    heads, _ = divide(math.prod(lead, start=Polynomial.of(1)), batch) or (Polynomial.of(1), ZERO)

    def token_of(index: Index) -> Token:
        return Token(unflatten(flatten(index[:-2], lead), (batch, heads))[0], index[-2])

    reach.tracer.lose_padding(weights, token_of, 0, 1)
    sources = reach.sources
    picks = Source.PICKED_PADDING in sources or bool(reach.columns)
    return Source.PADDING in sources or (picks and Source.OTHER_ROWS in sources)
