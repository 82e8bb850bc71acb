"""Picks among scores, as by an argmax. Rounding may flip a near tie, and nothing else.

An output that is such a pick is measured by its score (`Choice`). One that is computed from a pick must be what the
source computes from a pick that is tied with its own (`Ties`).
"""

import itertools
import logging
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from trtfuse.passes.ir.serde import captured

from ..errors import RunFailed
from ..onnx_model.cpu_runner import Arrays, GraphRunner
from ..onnx_model.light_model import LightModel
from .tolerance import value_range

logger = logging.getLogger(__name__)

_MAX_HEAD_NODES = 200  # a pick with more nodes after it is too slow to try again and again
_MAX_TRIES = 4096
_KEEP_VALUES = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")


class Choice(NamedTuple):
    scores: str  # the source's tensor
    axis: int

    def scores_of(self, outputs: dict[str, np.ndarray], picks: np.ndarray) -> np.ndarray:
        """The source's score for each pick, in the picks' shape. It is NaN for a pick outside the scores."""
        scores = outputs[self.scores].astype(np.float64)
        shape = list(scores.shape)
        shape[self.axis] = -1
        indices = picks.astype(np.int64).reshape(shape)
        taken = np.take_along_axis(scores, indices.clip(0, scores.shape[self.axis] - 1), self.axis)
        return np.where((indices >= 0) & (indices < scores.shape[self.axis]), taken, np.nan).reshape(picks.shape)


def choices_of(graph: onnx.GraphProto) -> dict[str, Choice]:
    """By output name."""
    writers = {name: node for node in graph.node for name in node.output}
    found = {}
    for output in graph.output:
        name = output.name
        while name in writers and writers[name].op_type in _KEEP_VALUES:
            name = writers[name].input[0]
        node = writers.get(name)
        if node is not None and _is_choice(node) and name == node.output[-1] and node.input[0] in writers:
            found[output.name] = _choice(node)
    return found


def _is_choice(node: onnx.NodeProto) -> bool:
    """Its last output holds the picks."""
    return node.op_type in ("ArgMax", "ArgMin", "TopK")


def _choice(node: onnx.NodeProto) -> Choice:
    axis = next((a.i for a in node.attribute if a.name == "axis"), -1 if node.op_type == "TopK" else 0)
    return Choice(node.input[0], axis)


class Ties:
    """Runs the source's head again with other picks. The head is its choices, and all that follows them."""

    def __init__(self, model: LightModel, choices: list[onnx.NodeProto]) -> None:
        graph = model.proto.graph
        self._model, self._nodes = model, _from(graph, choices)
        self._choices = {node.output[-1]: _choice(node) for node in choices}  # by their picks
        written = {name for node in self._nodes for name in node.output}
        stored = {tensor.name for tensor in graph.initializer}
        self._read = {name for node in self._nodes for name in (*node.input, *captured(node)) if name}
        self._inputs = sorted(self._read - written - stored)
        self._outputs = [info.name for info in graph.output if info.name in written]
        self._body = GraphRunner(model, self._inputs)

    @staticmethod
    def of(model: LightModel) -> "Ties | None":
        """None unless the model ends in a choice among scores that are subject to rounding."""
        graph = model.proto.graph
        rounded = {name for node in _from(graph, [n for n in graph.node if _rounds(n)]) for name in node.output}
        choices = [node for node in graph.node if _is_choice(node) and node.input[0] in rounded]
        choices = [node for node in choices if len(_from(graph, [node])) <= _MAX_HEAD_NODES]
        try:
            return Ties(model, choices) if choices else None
        except RunFailed as error:
            logger.info("cannot look for ties in the source: %s", error)
            return None

    def closest(self, feed: Arrays, limit: float, error: Callable[[Arrays], float]) -> Arrays | None:
        """The head's outputs with the picks that give the lowest `error`, or None if those are the source's own.

        Two scores are tied if they differ by at most `limit` of their range. Raises `RunFailed`.
        """
        found = self._body.run(feed)
        given = {name: found[name] for name in self._inputs}
        head = self._head(given)
        given |= {f"{name}/given": np.array(-1, np.int64) for name in self._choices}
        best = own = head.run(given)
        lowest = error({name: best[name] for name in self._outputs})
        for name, choice in self._choices.items():
            scores, first = best[choice.scores].astype(np.float64), best[name]
            for place, other in itertools.islice(_tied(scores, first, choice.axis, limit), _MAX_TRIES):
                tried = given | {f"{name}/given": _with_pick(best[name], scores.shape, choice.axis, place, other)}
                found = head.run(tried)
                if (now := error({output: found[output] for output in self._outputs})) < lowest:
                    given, best, lowest = tried, found, now
        return None if best is own else {name: best[name] for name in self._outputs}

    def _head(self, inputs: Arrays) -> GraphRunner:
        """Each choice gets an input whose values replace its picks, unless they are negative."""
        source = self._model.proto
        proto = onnx.ModelProto(ir_version=source.ir_version, opset_import=source.opset_import)
        proto.functions.extend(source.functions)
        graph = proto.graph
        for name, value in inputs.items():
            graph.input.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), None))
        graph.initializer.extend(tensor for tensor in source.graph.initializer if tensor.name in self._read)
        graph.initializer.append(numpy_helper.from_array(np.array(0, np.int64), "trtfuse.zero"))
        graph.output.extend(info for info in source.graph.output if info.name in self._outputs)
        for node in self._nodes:
            graph.node.append(node)
            if (picks := node.output[-1]) in self._choices:
                given, is_own, own = f"{picks}/given", f"{picks}/is own", f"{picks}/own"
                graph.node[-1].output[-1] = own
                graph.input.append(helper.make_tensor_value_info(given, TensorProto.INT64, None))
                graph.node.append(helper.make_node("Less", [given, "trtfuse.zero"], [is_own]))
                graph.node.append(helper.make_node("Where", [is_own, own, given], [picks]))
        weights = {name: value for name, value in self._model.weights.items() if name in self._read}
        taps = dict.fromkeys([*self._choices, *(choice.scores for choice in self._choices.values())])
        return GraphRunner(LightModel(proto, weights, self._model.files), list(taps))


def _rounds(node: onnx.NodeProto) -> bool:
    """Whether a result may sum this node's terms in another order. Ties among ids and masks are exact."""
    return bool(node.domain) or node.op_type in ("Conv", "Einsum", "Gemm", "MatMul")


def _from(graph: onnx.GraphProto, first: list[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """These nodes, and those that read what they write. The graph is sorted."""
    written, nodes = {name for node in first for name in node.output if name}, []
    for node in graph.node:
        if not written.isdisjoint((*node.output, *node.input, *captured(node))):
            written.update(filter(None, node.output))
            nodes.append(node)
    return nodes


def _in_rows(values: np.ndarray, scores: tuple[int, ...], axis: int) -> np.ndarray:
    """Scores or picks as [..., candidates or picks], with the same leading axes as each other."""
    shape = list(scores)
    shape[axis] = -1
    return np.moveaxis(values.reshape(shape), axis, -1)


def _tied(scores: np.ndarray, picks: np.ndarray, axis: int, limit: float) -> Iterator[tuple[tuple[int, ...], int]]:
    """Each pick's place, as `_in_rows` has it, with each other candidate of the same score. A fill ties with none."""
    peak = value_range(scores)
    rows, picked = _in_rows(scores, scores.shape, axis), _in_rows(picks, scores.shape, axis)
    for place in np.ndindex(picked.shape):
        row = rows[place[:-1]]
        score = row[picked[place]]
        is_fill = score == 0 or not np.isfinite(score) or (abs(score) > peak and score.is_integer())
        if not is_fill:
            others = np.flatnonzero(abs(row - score) <= limit * max(peak, abs(score)))
            yield from ((place, int(other)) for other in others if other != picked[place])


def _with_pick(picks: np.ndarray, scores: tuple[int, ...], axis: int, place: tuple[int, ...], other: int) -> np.ndarray:
    """A copy with `other` at that place. If another place of the row had it, the two are swapped."""
    changed = picks.copy()
    row = _in_rows(changed, scores, axis)[place[:-1]]
    row[row == other] = row[place[-1]]
    row[place[-1]] = other
    return changed
