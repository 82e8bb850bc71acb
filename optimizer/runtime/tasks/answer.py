"""`Session.answer`: the span of a context that best answers a question."""

import functools
from collections.abc import Iterable, Sequence
from typing import TypedDict

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ...formats.tasks import END_LOGITS, Task
from ...text.spec import TextSpec
from ...text.tokenizing import as_pair, as_whole_text
from ...text.windows import Window
from .call import TextCall, checked, whole_number

LONGEST_ANSWER = 30  # tokens


class Answer(TypedDict):
    answer: str
    score: float
    start: int
    end: int


def answer(task: Task, call: TextCall, pairs: Iterable[Sequence[str]], stride: int | None) -> list[Answer]:
    encode = functools.partial(call.runner.windows.of_texts, stride=whole_number("stride", stride, 0))
    decode = functools.partial(best_span, call.runner.spec)
    found = call.decoded([task.output, END_LOGITS], checked(pairs, "pairs", _as_question_and_context), encode, decode)
    return [best_of_windows(spans) for spans in found]


def best_of_windows(spans: Iterable[Answer]) -> Answer:
    return max(spans, key=lambda span: span["score"], default=Answer(answer="", score=0.0, start=0, end=0))


def best_span(spec: TextSpec, window: Window, start_logits: np.ndarray, end_logits: np.ndarray) -> Answer:
    class_token = -1 if spec.pads_on_left else 0  # a model points at it to say that there is no answer
    starts, ends = (_log_probabilities(logits, window.own, class_token) for logits in (start_logits, end_logits))
    past_the_end = np.full(LONGEST_ANSWER - 1, -np.inf)
    # [first token, further tokens]
    spans = starts[:, None] + sliding_window_view(np.concatenate([ends, past_the_end]), LONGEST_ANSWER)
    first, further = np.unravel_index(spans.argmax(), spans.shape)
    start, end = int(window.offsets[first, 0]), int(window.offsets[first + further, 1])
    text = window.text[start:end]
    text = text.lstrip() or text  # some tokenizers count the space before a word as part of it
    return Answer(answer=text, score=float(np.exp(spans[first, further])), start=end - len(text), end=end)


def _log_probabilities(logits: np.ndarray, context: slice, class_token: int) -> np.ndarray:
    """Those of the context's tokens, from a softmax over them and the class token."""
    takes_part = np.zeros(len(logits), bool)
    takes_part[context] = takes_part[class_token] = True
    return logits[context].astype(np.float64) - np.logaddexp.reduce(logits[takes_part].astype(np.float64))


def _as_question_and_context(value: object, where: str) -> tuple[str, str]:
    question, context = as_pair(value, where, example="(question, context)")
    return as_whole_text(question, f"{where}[0]"), as_whole_text(context, f"{where}[1]")
