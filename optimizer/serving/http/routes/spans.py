"""Entities and answers, which TEI lacks. The shapes are those of Hugging Face's inference API."""

import functools
from collections.abc import Sequence

import msgspec

from ....formats.tasks import END_LOGITS
from ....runtime.tasks.answer import Answer, best_of_windows, best_span
from ....runtime.tasks.entities import Entity, Tagger, without_overlaps
from ....runtime.tasks.runner import size_of
from ....text.tokenizing import Text
from ....text.windows import Window
from ..call import OBJECT_BYTES, Call
from .route import Count, Route, require_default

_MOST_TOKENS = 2**22  # in the windows that are made at one time


class EntitiesParameters(msgspec.Struct, forbid_unknown_fields=True):
    """All but `stride` take only their defaults."""

    stride: Count | None = None
    aggregation_strategy: str | None = "first"
    ignore_labels: list[str] | None = None


class EntitiesRequest(msgspec.Struct):
    inputs: str | list[str]
    parameters: EntitiesParameters | None = None


async def entities(call: Call, request: EntitiesRequest) -> list[Entity] | list[list[Entity]]:
    model, parameters = call.model, request.parameters or EntitiesParameters()
    require_default("aggregation_strategy", parameters.aggregation_strategy, "first")
    require_default("ignore_labels", parameters.ignore_labels, ["O"])
    texts = [request.inputs] if isinstance(request.inputs, str) else request.inputs
    call.admit("inputs", texts, is_single=isinstance(request.inputs, str))
    encoded = await _windows(call, texts, parameters.stride)
    call.share.take_memory(call.tokens * OBJECT_BYTES // 4)  # as if every fourth token were an entity
    tagger = Tagger(model.task("entities").labels, model.runner.windows.tokenizer, model.spec.unknown_id)
    by_window = await call.run_windows("entities", encoded, tagger.entities_in)
    found = await call.aside(lambda: [without_overlaps(own) for own in by_window])
    return found[0] if isinstance(request.inputs, str) else found


class Question(msgspec.Struct):
    question: str
    context: str


class AnswerParameters(msgspec.Struct, forbid_unknown_fields=True):
    """All but `doc_stride` take only their defaults."""

    doc_stride: Count | None = None
    top_k: int | None = 1
    handle_impossible_answer: bool | None = False


class AnswerRequest(msgspec.Struct):
    inputs: Question | list[Question]
    parameters: AnswerParameters | None = None


async def answer(call: Call, request: AnswerRequest) -> Answer | list[Answer]:
    model, parameters = call.model, request.parameters or AnswerParameters()
    require_default("top_k", parameters.top_k, 1)
    require_default("handle_impossible_answer", parameters.handle_impossible_answer, False)
    questions = [request.inputs] if isinstance(request.inputs, Question) else request.inputs
    call.share.require_count(len(questions))
    pairs = [(one.question, one.context) for one in questions]
    call.admit("inputs", pairs, is_single=isinstance(request.inputs, Question))
    encoded = await _windows(call, pairs, parameters.doc_stride)
    by_window = await call.run_windows("answer", encoded, functools.partial(best_span, model.spec), END_LOGITS)
    found = [best_of_windows(spans) for spans in by_window]
    return found[0] if isinstance(request.inputs, Question) else found


async def _windows(call: Call, texts: Sequence[Text], stride: int | None) -> list[list[Window]]:
    """A stride near a window's length would turn each token into a window, so the tokens are limited."""
    call.share.take_memory(max(map(size_of, texts)) * OBJECT_BYTES)  # it is tokenized whole, at worst by character
    encode = functools.partial(call.model.runner.windows.of_texts, stride=stride, most_tokens=_MOST_TOKENS)
    return await call.tokenize(texts, encode)


ENTITIES = Route(
    ("/entities",), "The named entities", ("entities",), EntitiesRequest, list[Entity | list[Entity]], entities
)
ANSWER = Route(("/answer",), "The span that answers best", ("answer",), AnswerRequest, Answer | list[Answer], answer)
