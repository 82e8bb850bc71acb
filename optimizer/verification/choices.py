"""Integer outputs that pick among scores, as an argmax does. Rounding may flip a near tie, and nothing else."""

from typing import NamedTuple

import numpy as np
import onnx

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
        if node is not None and (
            node.op_type in ("ArgMax", "ArgMin") or (node.op_type == "TopK" and name == node.output[1])
        ):
            axis = next((a.i for a in node.attribute if a.name == "axis"), -1 if node.op_type == "TopK" else 0)
            if node.input[0] in writers:
                found[output.name] = Choice(node.input[0], axis)
    return found
