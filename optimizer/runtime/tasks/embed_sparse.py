"""`Session.embed_sparse`: the weights of the tokens that each text activates."""

import functools
from collections.abc import Iterable

import numpy as np

from ...formats.tasks import Task
from ...text.spec import DEFAULT_MODE
from ...text.tokenizing import Tokens, as_text
from .call import TextCall, checked


def embed_sparse(task: Task, call: TextCall, texts: Iterable[str], prompt: str) -> list[dict[int, float]]:
    active = functools.partial(active_weights, task.most_active)
    found = call.decoded([task.output], checked(texts, "texts", as_text), call.whole(prompt, DEFAULT_MODE), active)
    return [own[0] if own else {} for own in found]


def active_weights(most_active: int | None, _: Tokens, weights: np.ndarray) -> dict[int, float]:
    ids = np.flatnonzero(weights != 0)  # NumPy searches booleans several times as fast as floats
    if most_active and len(ids) > most_active:
        ids = np.sort(ids[np.argsort(-weights[ids], kind="stable")[:most_active]])
    return dict(zip(ids.tolist(), weights[ids].tolist()))
