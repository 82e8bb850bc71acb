"""Answer requests that hold text, in as few runs as their tokens allow. A bad request fails alone."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..errors import DeviceFault, Error
from ..formats.interface import Interface
from ..formats.profiles import Profile
from ..onnx_model.cpu_runner import Arrays
from ..runtime.session import Session
from ..runtime.texts import TextRunner
from ..text.tokenizing import Text, with_prompt
from .batching import BadRequest, answer
from .config import TEXT, TEXT_PAIR

MAX_BYTES = 2**20  # of text in a request. All of it is tokenized before it is truncated, while other requests wait.


def answer_with_text(
    session: Session,
    interface: Interface,
    runner: TextRunner,
    requests: Sequence[Arrays],
    parameters: Sequence[Mapping[str, Any]],
    profiles: Sequence[Profile] = (),
) -> list[Arrays | Error]:
    """Like `answer`, for a model that takes text as well as ids. `parameters` are those of each request."""
    answers: dict[int, Arrays | Error] = {}
    with_ids: dict[int, Arrays] = {}
    with_texts: dict[int, list[Text]] = {}
    is_pooled = len(interface.pooled_outputs) == len(interface.outputs)
    for index, (inputs, own) in enumerate(zip(requests, parameters)):
        try:
            if TEXT not in inputs and TEXT_PAIR not in inputs:
                with_ids[index] = inputs
                continue
            texts = _read_texts(inputs, runner.spec.prompt(own.get("prompt_name")))
            if is_pooled:
                with_texts[index] = texts
            else:  # an output with a row for each token is padded to the request's longest text
                with_ids[index] = runner.padded(runner.tokenizer.encode(texts))
        except Error as error:
            answers[index] = BadRequest(str(error))
    answers |= zip(with_ids, answer(session, interface, list(with_ids.values()), profiles))
    answers |= _run_together(session, runner, with_texts)
    return [answers[index] for index in range(len(requests))]


def _read_texts(inputs: Arrays, prompt: str) -> list[Text]:
    if TEXT not in inputs:
        raise Error(f"input {TEXT_PAIR!r} needs {TEXT!r} beside it")
    if others := [name for name in inputs if name not in (TEXT, TEXT_PAIR)]:
        raise Error(f"a request has either {TEXT!r} or token ids, and this one also has {others[0]!r}")
    if (size := sum(len(item) for items in inputs.values() for item in items.flat)) > MAX_BYTES:
        raise Error(f"the request has {size} bytes of text, and the limit is {MAX_BYTES}; split or shorten it")
    if not (firsts := _decoded(inputs, TEXT)):
        raise Error(f"input {TEXT!r} is empty")
    if TEXT_PAIR not in inputs:
        return with_prompt(firsts, prompt)
    if len(seconds := _decoded(inputs, TEXT_PAIR)) != len(firsts):
        raise Error(f"input {TEXT!r} has {len(firsts)} texts, and {TEXT_PAIR!r} has {len(seconds)}")
    return with_prompt(list(zip(firsts, seconds)), prompt)


def _decoded(inputs: Arrays, name: str) -> list[str]:
    try:
        return [item.decode() for item in inputs[name].flat]
    except UnicodeDecodeError as error:
        raise Error(f"input {name!r} is not UTF-8: {error.reason} at byte {error.start}") from None


def _run_together(session: Session, runner: TextRunner, group: dict[int, list[Text]]) -> dict[int, Arrays | Error]:
    try:
        results = runner.run(session.run, session.outputs, [text for texts in group.values() for text in texts])
    except DeviceFault:
        raise
    except Error as error:
        if len(group) == 1:
            return dict.fromkeys(group, error)
        return {index: _run_together(session, runner, {index: texts})[index] for index, texts in group.items()}
    ends = np.cumsum([len(texts) for texts in group.values()])
    return {
        index: {name: rows[end - len(texts) : end] for name, rows in results.items()}
        for (index, texts), end in zip(group.items(), ends)
    }
