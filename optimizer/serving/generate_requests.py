"""Read a request to generate, and lay out its results as tensors.

The settings are the request's parameters, and go to `search_settings` unread, so nothing here lists them. As typed
inputs they would be parsed by the server, whose `generate` endpoint answers a wrong type with status 500 and no name.
"""

import contextlib
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..errors import InvalidInput, one_line
from ..onnx_model.cpu_runner import Arrays
from ..runtime.tasks.generate import Details, take_truncation
from .config import OUTPUT_IDS, SCORE, SEQUENCE_LENGTH, TEXT_INPUT, TEXT_OUTPUT
from .text_requests import MAX_BYTES, decoded, require_within_size

_NO_TOKEN = -1  # pads the ids
# The server's own parameters, which its `generate` endpoint passes on with the others.
_OF_THE_SERVER = ("id", "priority", "timeout")


class Call(NamedTuple):
    texts: list[str]
    settings: dict[str, Any]
    truncation: bool | None


def read_call(request: Any) -> Call:
    inputs = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
    require_within_size(inputs)
    if not (texts := decoded(inputs, TEXT_INPUT)):
        raise InvalidInput(f"input {TEXT_INPUT!r} is empty")
    settings = {name: _value(given) for name, given in _parameters(request).items() if name not in _OF_THE_SERVER}
    if settings.pop("stream", False) is not False:  # clients of other backends send it with every request
        raise InvalidInput("this model gives each answer whole, so stream must be false")
    truncation = take_truncation(settings)
    return Call(texts, settings, truncation)


def _parameters(request: Any) -> dict[str, Any]:
    try:
        text = request.parameters() or "{}"
        if len(text) > MAX_BYTES:
            raise InvalidInput(f"the request's parameters take {len(text)} characters, and the limit is {MAX_BYTES}")
        return json.loads(text)
    except ValueError as error:
        raise InvalidInput(f"the request's parameters cannot be read: {one_line(error, 150)}") from None


def _value(given: Any) -> Any:
    """A parameter is a number, a flag or a string, so a list or None comes as a string of JSON."""
    if isinstance(given, str) and (given == "null" or given.lstrip().startswith("[")):
        with contextlib.suppress(ValueError, RecursionError):  # it may be a token, such as "[CLS]"
            return json.loads(given)
    return given


def outputs_of(results: Sequence[Sequence[Details]]) -> Arrays:
    """`results` has the same number of sequences for each text."""
    lengths = np.array([[len(one["ids"]) for one in own] for own in results], np.int32)
    ids = np.full((*lengths.shape, lengths.max()), _NO_TOKEN, np.int64)
    for text, sequence in np.ndindex(lengths.shape):
        ids[text, sequence, : lengths[text, sequence]] = results[text][sequence]["ids"]
    return {
        TEXT_OUTPUT: np.array([[one["text"].encode() for one in own] for own in results], object),
        OUTPUT_IDS: ids,
        SEQUENCE_LENGTH: lengths,
        SCORE: np.array([[one["score"] for one in own] for own in results], np.float64),
    }
