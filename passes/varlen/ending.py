"""The last nodes of a per-token output, on their own. A source that marks the padding in an output does so there."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import onnx_graphsurgeon as gs

from trtfuse.plugins.ops.base import Kind

from ..analysis.padding_reach import Reach
from ..analysis.probe_setup import probe_at
from ..analysis.tokens import tokens_of
from ..dependence.element import Value
from ..ir.identity import IdentitySet
from ..ir.signature import SEQ, Input
from ..ir.traversal import Level, ancestors, kind_of, producer

Guess = dict[str, int]  # what an input holds at padding
_MAX_MARKS = 8


class Ending:
    """The nodes after the last attention that pass `is_part`, as far as they lead to the output without a gap.

    They may find the padding by an input other than the mask, such as the ids. What that holds at padding is not known,
    so `guesses` has no guess, and then each number that the graph compares it with. It is empty if they read no
    per-token input, and so cannot tell padding from tokens.
    """

    def __init__(self, reach: Reach, output: gs.Tensor, is_part: Callable[[gs.Node], bool]) -> None:
        graph = reach.graph
        self._graph, self._output = graph, output
        self._premises = replace(reach.premises, is_binary=True, is_packed=True)  # the usual batch decides the fill
        blocks = [node.outputs[0] for node in graph.nodes() if kind_of(node) is Kind.ATTENTION]
        in_layers = IdentitySet(tensor for node in ancestors(blocks) for tensor in (*node.inputs, *node.outputs))

        def is_start(tensor: gs.Tensor) -> bool:
            node = producer(tensor)
            return graph.is_activation(tensor) and (tensor in in_layers or (node is not None and not is_part(node)))

        nodes = ancestors([output], stop=lambda tensor: is_start(tensor) or graph.levels.of(tensor) < Level.IDS)
        read = IdentitySet(tensor for node in nodes for tensor in node.inputs)
        self._starts = [tensor for tensor in read if is_start(tensor)]
        inputs = [
            graph.signature.input(tensor.name) for tensor in graph.inputs if tensor in read and not is_start(tensor)
        ]
        by_token = [spec for spec in inputs if SEQ in spec.dims] if self._starts else []
        self.guesses: list[Guess] = [{}] if by_token else []
        self.guesses += [{spec.name: value} for spec in by_token for value in self._values_at_padding(spec)]

    def traced(self, start: Value, guess: Guess, is_real: bool = False) -> Value:
        """An element of the output at padding, or at a real token, if all that the layers give it is like `start`."""
        reach = Reach(self._graph, replace(self._premises, pad_ids={**self._premises.pad_ids, **guess}))
        for tensor in self._starts:
            reach.tracer.suppose(tensor, replace(start))  # a copy, since the tracer takes one object for one element
        return reach.case(self._output, is_real=is_real)

    def padded_row(self, guess: Guess) -> np.ndarray:
        """A padded token's values. One probe shows them, once `traced` has shown that they depend on nothing."""
        graph, padding, tokens = self._graph, self._premises.padding, tokens_of(self._graph, self._output)
        assert padding is not None and tokens is not None
        feed = {tensor.name: graph.probes[0].value(tensor) for tensor in graph.inputs}
        for name, value in {padding.input: padding.fill, **self._premises.pad_ids, **guess}.items():
            feed[name] = np.full_like(feed[name], value)
        probe = probe_at(graph, feed)
        ones = [(tensor, np.ones(probe.shape(tensor), graph.dtype(tensor))) for tensor in self._starts]
        (values,) = probe.evaluate([self._output], ones)
        return values.transpose(tokens.order)[0, -1].ravel().astype(np.float64)

    def _values_at_padding(self, spec: Input) -> list[int]:
        """What is worth trying for an input. It is nothing if the premises say what the input holds there."""
        padding = self._premises.padding
        if spec.name in self._premises.pad_ids or (padding and spec.name == padding.input):
            return []
        near_marks = (mark + step for mark in spec.marks[:_MAX_MARKS] for step in (0, -1, 1))
        values = dict.fromkeys((0, 1, *near_marks, max(1, spec.limit - 1)))
        is_bounded = spec.limit and not spec.takes_any_id
        return [
            value for value in values if (0 <= value < spec.limit if is_bounded else value >= 0 or value in spec.marks)
        ]
