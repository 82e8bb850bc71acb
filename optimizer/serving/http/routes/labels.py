"""The labels of texts or pairs."""

import functools
import math
from collections.abc import Sequence
from typing import Annotated, Literal

import msgspec

from ....errors import InvalidInput
from ....runtime.tasks.classify import Label, as_text_or_pair, best_labels
from ....text.activation import activation_named
from ....text.spec import CLASSIFY
from ....text.tokenizing import Text
from ..call import OBJECT_BYTES, Call
from ..model import ServedModel
from .route import Route, Truncation

_FUNCTIONS = {"sigmoid": "Sigmoid", "softmax": "Softmax", "none": "Identity"}


class PredictParameters(msgspec.Struct, forbid_unknown_fields=True):
    """Those of the `text-classification` pipeline. Any other, such as `candidate_labels`, asks for another task."""

    top_k: Annotated[int, msgspec.Meta(ge=1)] | None = None
    function_to_apply: Literal["sigmoid", "softmax", "none"] | None = None


class PredictRequest(Truncation):
    """`["a", "b"]` is one pair, and a batch is `[["a"], ["b", "c"]]`. With `parameters`, the reply is a batch."""

    inputs: str | list[str | list[str]]
    raw_scores: bool = False
    parameters: PredictParameters | None = None


async def predict(call: Call, request: PredictRequest) -> list[Label] | list[list[Label]]:
    model, parameters = call.model, request.parameters or PredictParameters()
    is_single, inputs = _inputs(call, request.inputs)
    call.admit("inputs", inputs, is_single)
    names = label_names(model)
    if model.has("classify"):
        encode, function = request.encoder(model, model.flag_prompt, CLASSIFY), model.task("classify").activation
    else:
        encode, function = request.encoder(model, model.prompt(None)), "Sigmoid" if len(names) == 1 else "Softmax"
        if model.spec.chat and any(isinstance(one, str) for one in inputs):
            raise InvalidInput('this model scores only pairs; send "inputs": ["query", "text"], or use /rerank')
    asked = "none" if request.raw_scores else parameters.function_to_apply
    decode = functools.partial(best_labels, names, activation_named(_FUNCTIONS[asked] if asked else function))
    call.share.take_memory(len(inputs) * len(names) * OBJECT_BYTES)
    rows = await call.one_row_each(inputs, encode)
    found = await call.run("classify" if model.has("classify") else "score", rows, decode)
    found = [labels[: parameters.top_k] for labels in found]
    return found[0] if is_single and request.parameters is None else found


def label_names(model: ServedModel) -> list[str]:
    """For a model with logits for each sequence. Those that it has no names for are named as in `transformers`."""
    if model.has("classify"):
        return model.task("classify").labels
    return [f"LABEL_{index}" for index in range(math.prod(model.runner.row_shape(model.task("score").output)))]


def _inputs(call: Call, given: str | Sequence[str | list[str]]) -> tuple[bool, list[Text]]:
    """Whether there is a single one, and each as a text or a pair."""
    if isinstance(given, str):
        return True, [given]
    if given and isinstance(given[0], str):
        return True, [_text_or_pair(given, "inputs")]
    call.share.require_count(len(given))
    return False, [_text_or_pair(one, f"inputs[{index}]") for index, one in enumerate(given)]


def _text_or_pair(given: str | Sequence[str | list[str]], where: str) -> Text:
    if isinstance(given, str) or len(given) > 2 or not all(isinstance(one, str) for one in given):
        raise InvalidInput(f'{where} must be a list of one text, or of two for a pair; a batch is [["a"], ["b"]]')
    return as_text_or_pair([*given, "", ""][:2], where)


PREDICT = Route(
    ("/predict",),
    "Every label, best first",
    ("classify", "score"),
    PredictRequest,
    list[Label | list[Label]],
    predict,
)
