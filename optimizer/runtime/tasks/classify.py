"""`Session.classify`: every label's score, for each text or pair."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TypedDict

import numpy as np

from ...errors import InvalidInput
from ...formats.tasks import Task
from ...text.activation import activation_named
from ...text.spec import CLASSIFY
from ...text.tokenizing import Text, Tokens, as_pair, as_text
from .call import TextCall, checked


class Label(TypedDict):
    label: str
    score: float


def classify(task: Task, call: TextCall, texts: Iterable[str | Sequence[str]]) -> list[list[Label]]:
    decode = functools.partial(best_labels, task.labels, activation_named(task.activation))
    results = []
    items = checked(texts, "texts", as_text_or_pair)
    for index, own in enumerate(call.decoded([task.output], items, call.whole("", CLASSIFY), decode)):
        if not own:
            raise InvalidInput(f"texts[{index}] has no token, so there is nothing to classify")
        results.append(own[0])
    return results


def best_labels(
    names: Sequence[str], activate: Callable[[np.ndarray], np.ndarray], _: Tokens, logits: np.ndarray
) -> list[Label]:
    scores = activate(logits.reshape(1, -1))[0].tolist()
    labels = [Label(label=name, score=score) for name, score in zip(names, scores)]
    return sorted(labels, key=lambda label: -label["score"])


def as_text_or_pair(value: object, where: str) -> Text:
    if not isinstance(value, list | tuple | np.ndarray):
        return as_text(value, where)
    first, second = as_pair(value, where)
    return (first, second) if second else first  # as in `transformers`, an empty second text is none
