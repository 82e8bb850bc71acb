"""`Session.embed`: a vector for each text."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ...errors import InvalidInput, Unsupported
from ...formats.tasks import Task
from ...text.sentences import SENTENCES
from ...text.spec import DEFAULT_MODE
from ...text.tokenizing import Tokens, as_text
from .call import TextCall, checked, whole_number

_UNIT_LENGTH_WITHIN = {"fp32": 1e-4, "fp16": 2e-3, "bf16": 2e-2}


@dataclass(frozen=True)
class Cut:
    """What is done to the model's vector."""

    dimensions: int
    normalize: bool

    def apply(self, _: Tokens, vector: np.ndarray) -> np.ndarray:
        kept = vector[: self.dimensions]
        return kept / max(float(np.linalg.norm(kept)), 1e-12) if self.normalize else kept.copy()


class Embedder:
    """One for each session. It remembers whether the model normalizes."""

    def __init__(self, precision: str) -> None:
        self._precision = precision
        self._is_normalized: bool | None = None

    def embed(
        self, task: Task, call: TextCall, texts: Iterable[str], prompt: str, normalize: bool, dimensions: int | None
    ) -> np.ndarray:
        if not isinstance(normalize, bool | np.bool_):
            raise InvalidInput(f"normalize must be True or False, not {normalize!r}")
        items = checked(texts, "texts", as_text)
        if dimensions is None and not normalize:
            return call.rows(task.output, items, prompt)
        cut = self.cut(task, call, normalize, dimensions)
        found = call.decoded([task.output], items, call.whole(prompt, DEFAULT_MODE), cut.apply)
        zeros = np.zeros(cut.dimensions, np.float32)  # for a text with no token
        return np.fromiter((own[0] if own else zeros for own in found), np.dtype((np.float32, (cut.dimensions,))))

    def cut(self, task: Task, call: TextCall, normalize: bool, dimensions: int | None) -> Cut:
        """The first call that shortens vectors without normalizing them runs the model."""
        if len(shape := call.runner.row_shape(task.output)) != 1:
            raise Unsupported(f"normalize and dimensions need one vector for each text, and the model gives {shape}")
        dimensions = whole_number("dimensions", dimensions, 1, shape[0]) or shape[0]
        return Cut(dimensions, normalize or (dimensions < shape[0] and self._normalizes(task, call)))

    def _normalizes(self, task: Task, call: TextCall) -> bool:
        """Whether the model's own vectors have length 1. An ONNX file may normalize inside, and not say so."""
        if self._is_normalized is None:
            rows = call.runner.tokenizer.encode([sentence[:12] for sentence in SENTENCES])
            lengths = [np.linalg.norm(vector) for _, (vector,) in call.runner.each_row(call.run, [task.output], rows)]
            self._is_normalized = bool(np.allclose(lengths, 1, rtol=0, atol=_UNIT_LENGTH_WITHIN[self._precision]))
        return self._is_normalized
