"""`Session.embed_tokens`: a vector for each token of each text."""

import functools
from collections.abc import Iterable

import numpy as np

from ...errors import InvalidInput
from ...formats.tasks import Task
from ...text.spec import DEFAULT_MODE, DOCUMENT, QUERY, Mode, TextSpec
from ...text.tokenizing import Tokens, as_text
from .call import TextCall, checked

# The prompts that sentence-transformers takes for each mode, in its order.
_PROMPTS = {QUERY: ("query",), DOCUMENT: ("document", "passage", "corpus")}


def embed_tokens(
    task: Task, call: TextCall, texts: Iterable[str], prompt_name: str | None, prompt: str | None, mode: str | None
) -> list[np.ndarray]:
    mode, prompt_name = mode_and_prompt_name(call.runner.spec, mode, prompt_name, prompt)
    vectors = functools.partial(kept_vectors, call.runner.spec.mode(mode))
    encode, width = call.whole(call.prompt(prompt_name, prompt), mode), call.runner.row_shape(task.output)[0]
    found = call.decoded([task.output], checked(texts, "texts", as_text), encode, vectors)
    return [rows[0] if rows else np.zeros((0, width), np.float32) for rows in found]


def mode_and_prompt_name(
    spec: TextSpec, mode: str | None, prompt_name: str | None, prompt: str | None
) -> tuple[str, str | None]:
    """Where only one of the two is given, it chooses the other."""
    if mode is None:
        return next((name for name, prompts in _PROMPTS.items() if prompt_name in prompts), DEFAULT_MODE), prompt_name
    if mode not in (QUERY, DOCUMENT):
        raise InvalidInput(f"mode must be {QUERY!r}, {DOCUMENT!r} or None, not {mode!r}")
    if prompt_name is None and prompt is None:
        prompt_name = next((name for name in _PROMPTS[mode] if name in spec.prompts), None)
    return mode, prompt_name


def kept_vectors(mode: Mode, row: Tokens, states: np.ndarray) -> np.ndarray:
    return states[mode.keeps(row.ids)]
