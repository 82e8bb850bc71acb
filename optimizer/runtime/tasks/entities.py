"""`Session.entities`: the named entities of each text.

Tokens are joined into words, and words into entities, by the rules of the `token-classification` pipeline with
`aggregation_strategy="first"`.
"""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypedDict

import numpy as np
import tokenizers

from ...formats.tasks import Task
from ...text.activation import softmax
from ...text.tokenizing import as_whole_text
from ...text.windows import Window
from .call import TextCall, checked, whole_number

_OUTSIDE = "O"  # the label of a word that is in no entity


class Entity(TypedDict):
    entity_group: str
    score: float
    word: str
    start: int
    end: int


@dataclass(slots=True)
class _Word:
    """It has the label and the score of its first token."""

    label: str
    score: float
    tokens: list[str]
    start: int
    end: int


def entities(task: Task, call: TextCall, texts: Iterable[str], stride: int | None) -> list[list[Entity]]:
    windows = call.runner.windows
    encode = functools.partial(windows.of_texts, stride=whole_number("stride", stride, 0))
    tagger = Tagger(task.labels, windows.tokenizer, call.runner.spec.unknown_id)
    found = call.decoded([task.output], checked(texts, "texts", as_whole_text), encode, tagger.entities_in)
    return [without_overlaps(by_window) for by_window in found]


class Tagger:
    def __init__(self, labels: Sequence[str], tokenizer: tokenizers.Tokenizer, unknown_id: int | None) -> None:
        self._labels, self._tokenizer, self._unknown_id = labels, tokenizer, unknown_id
        self._marks_subwords = bool(getattr(tokenizer.model, "continuing_subword_prefix", None))
        self._join = tokenizer.decoder.decode if tokenizer.decoder else " ".join

    def entities_in(self, window: Window, logits: np.ndarray) -> list[Entity]:
        groups: list[list[_Word]] = []
        for word in self._words(window, softmax(logits[window.own])):
            if groups and not word.label.startswith("B-") and _kind(word.label) == _kind(groups[-1][-1].label):
                groups[-1].append(word)
            else:
                groups.append([word])
        return [self._entity(words) for words in groups if _group_name(words[0].label) != _OUTSIDE]

    def _words(self, window: Window, scores: np.ndarray) -> list[_Word]:
        words: list[_Word] = []
        best = zip(scores.argmax(1).tolist(), scores.max(1).tolist())
        for number, (start, end), (label, score) in zip(window.ids[window.own], window.offsets.tolist(), best):
            is_unknown = number == self._unknown_id
            token = window.text[start:end] if is_unknown else str(self._tokenizer.id_to_token(number))
            if words and not is_unknown and self._continues_a_word(token, window.text, start, end):
                words[-1].tokens.append(token)
                words[-1].end = end
            else:
                words.append(_Word(self._labels[label], score, [token], start, end))
        return words

    def _continues_a_word(self, token: str, text: str, start: int, end: int) -> bool:
        if self._marks_subwords:  # a mark such as "##" is not in the text
            return len(token) != end - start
        return start > 0 and " " not in text[start - 1 : start + 1]

    def _entity(self, words: Sequence[_Word]) -> Entity:
        return Entity(
            entity_group=_group_name(words[0].label),
            score=sum(word.score for word in words) / len(words),
            word=self._join([self._join(word.tokens) for word in words]),
            start=words[0].start,
            end=words[-1].end,
        )


def _kind(label: str) -> str:
    return label[2:] if label.startswith(("B-", "I-")) else label


def _group_name(label: str) -> str:
    """Unlike `_kind`, it drops any prefix, such as "E-" or "S-"."""
    return label.split("-", 1)[-1]


def without_overlaps(by_window: Sequence[list[Entity]]) -> list[Entity]:
    """Of two that overlap, the longer stays, since a window's edge may have cut the other. Next, the score decides."""
    if len(by_window) == 1:
        return by_window[0]
    kept: list[Entity] = []
    for entity in sorted((entity for own in by_window for entity in own), key=lambda entity: entity["start"]):
        if kept and entity["start"] < kept[-1]["end"]:
            kept[-1] = max(kept[-1], entity, key=lambda one: (one["end"] - one["start"], one["score"]))
        else:
            kept.append(entity)
    return kept
