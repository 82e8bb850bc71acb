"""Entities and answers, which TEI lacks. The shapes are those of Hugging Face's inference API."""

import functools
from typing import Literal

import msgspec

from ....formats.tasks import END_LOGITS
from ....runtime.tasks.answer import Answer, best_of_windows, best_span
from ....runtime.tasks.entities import Entity, Tagger, without_overlaps
from ..call import OBJECT_BYTES, Call
from ..model import Encode
from .route import Count, Route

_MOST_TOKENS = 2**22  # in the windows that are made at one time


class EntitiesParameters(msgspec.Struct, forbid_unknown_fields=True):
    aggregation_strategy: Literal["first"] | None = None
    stride: Count | None = None


class EntitiesRequest(msgspec.Struct):
    inputs: str | list[str]
    parameters: EntitiesParameters | None = None


async def entities(call: Call, request: EntitiesRequest) -> list[Entity] | list[list[Entity]]:
    model, stride = call.model, request.parameters.stride if request.parameters else None
    texts = [request.inputs] if isinstance(request.inputs, str) else request.inputs
    call.admit("inputs", texts, is_single=isinstance(request.inputs, str))
    encoded = await call.tokenize(texts, _in_windows(call, stride))
    call.share.take_memory(call.tokens * OBJECT_BYTES // 4)  # as if every fourth token were an entity
    tagger = Tagger(model.task("entities").labels, model.runner.windows.tokenizer, model.spec.unknown_id)
    by_window = await call.run_windows("entities", encoded, tagger.entities_in)
    found = await call.aside(lambda: [without_overlaps(own) for own in by_window])
    return found[0] if isinstance(request.inputs, str) else found


class Question(msgspec.Struct):
    question: str
    context: str


class AnswerParameters(msgspec.Struct, forbid_unknown_fields=True):
    doc_stride: Count | None = None
    top_k: Literal[1] | None = None


class AnswerRequest(msgspec.Struct):
    inputs: Question | list[Question]
    parameters: AnswerParameters | None = None


async def answer(call: Call, request: AnswerRequest) -> Answer | list[Answer]:
    model, stride = call.model, request.parameters.doc_stride if request.parameters else None
    questions = [request.inputs] if isinstance(request.inputs, Question) else request.inputs
    call.share.require_count(len(questions))
    pairs = [(one.question, one.context) for one in questions]
    call.admit("inputs", pairs, is_single=isinstance(request.inputs, Question))
    encoded = await call.tokenize(pairs, _in_windows(call, stride))
    by_window = await call.run_windows("answer", encoded, functools.partial(best_span, model.spec), END_LOGITS)
    found = [best_of_windows(spans) for spans in by_window]
    return found[0] if isinstance(request.inputs, Question) else found


def _in_windows(call: Call, stride: int | None) -> Encode:
    """A stride near a window's length would turn each token into a window, so the tokens are limited."""
    return functools.partial(call.model.runner.windows.of_texts, stride=stride, most_tokens=_MOST_TOKENS)


ENTITIES = Route(
    ("/entities",), "The named entities", ("entities",), EntitiesRequest, list[Entity | list[Entity]], entities
)
ANSWER = Route(("/answer",), "The span that answers best", ("answer",), AnswerRequest, Answer | list[Answer], answer)
