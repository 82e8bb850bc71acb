"""Run several requests as one batch. A bad request fails without affecting the others."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from trtfuse.passes.ir.packing import CU_SEQLENS

from ..errors import DeviceFault, Error, InvalidInput
from ..formats.interface import TOKENS, Interface
from ..formats.profiles import Profile
from ..onnx_model.cpu_runner import Arrays
from ..runtime.bucketing import Planner
from ..runtime.enforce import require_no_pads
from ..runtime.request import Request, read_request
from ..runtime.session import Session
from .config import batches

Item = TypeVar("Item")
Answer = TypeVar("Answer")


def answer(
    session: Session, interface: Interface, requests: Sequence[Arrays], profiles: Sequence[Profile] = ()
) -> list[Arrays | Error]:
    """The outputs or the error for each request. For a packed model, a request with no mask has no padding.

    `profiles` are those of the session's engine. A `DeviceFault` is raised, since no request can run after it.
    """
    planner = Planner(interface, profiles)
    answers: dict[int, Arrays | Error] = {}
    groups: dict[object, dict[int, Request]] = {}
    for index, inputs in enumerate(requests):
        try:
            request = read_request(interface, _with_mask(interface, inputs))
            planner.split_request(request, rounds=False)  # raises if it fits no profile
        except InvalidInput as error:
            answers[index] = error
            continue
        shapes = () if interface.packing else tuple(value.shape[1:] for value in request.feed.values())
        groups.setdefault(shapes if batches(interface) else index, {})[index] = request
    for group in groups.values():
        answers |= run_together(group, functools.partial(_run_as_batch, session))
    return [answers[index] for index in range(len(requests))]


def run_together(group: Mapping[int, Item], run: Callable[[list[Item]], list[Answer]]) -> dict[int, Answer | Error]:
    """The outputs or the error for each request, by its index. `run` answers several requests with one batch.

    If the batch fails, each request runs alone, so that only those at fault fail. A `DeviceFault` is raised.
    """
    try:
        return dict(zip(group, run(list(group.values()))))
    except DeviceFault:
        raise
    except Error as error:
        if len(group) == 1:
            return dict.fromkeys(group, error)
    answers: dict[int, Answer | Error] = {}
    for index, request in group.items():
        answers |= run_together({index: request}, run)
    return answers


def _with_mask(interface: Interface, inputs: Arrays) -> Arrays:
    packing = interface.packing
    if packing is None or packing.dropped is None or packing.dropped in inputs:
        return inputs
    name, order = next(iter(packing.orders.items()))
    if name not in inputs or inputs[name].ndim != len(order):
        return inputs
    if order == [0, 1]:
        require_no_pads(interface, {name: value for name, value in inputs.items() if value.ndim == 2})
    mask = next(spec for spec in interface.padded_inputs if spec.name == packing.dropped)
    sizes = dict(zip(("batch", "seq"), inputs[name].transpose(order).shape))
    return {**inputs, mask.name: np.full(mask.shape_at(sizes) or (), not packing.padding.inverted, mask.dtype)}


def _run_as_batch(session: Session, requests: Sequence[Request]) -> list[Arrays]:
    first, is_alone = requests[0], len(requests) == 1
    feed = first.feed if is_alone else {name: np.concatenate([r.feed[name] for r in requests]) for name in first.feed}
    if first.interface.packing:
        feed = feed | {CU_SEQLENS: np.cumsum([0, *(length for request in requests for length in request.lengths)])}
    answers: list[dict[str, np.ndarray]] = [{} for _ in requests]
    for name, value in session.run(feed).items():
        axis = TOKENS if name in first.interface.token_outputs else "batch"
        pieces = [value] if is_alone else np.split(value, np.cumsum([request.sizes[axis] for request in requests[:-1]]))
        for own, request, piece in zip(answers, requests, pieces):
            own[name] = np.asarray(request.present(name, piece), order="C")
    return list(answers)
