"""Run several requests as one batch. A bad request fails without affecting the others."""

from collections.abc import Sequence

import numpy as np

from trtfuse.passes.ir.packing import CU_SEQLENS

from ..errors import DeviceFault, Error
from ..formats.interface import TOKENS, Interface
from ..formats.profiles import Profile
from ..onnx_model.cpu_runner import Arrays
from ..runtime.bucketing import Planner
from ..runtime.enforce import require_no_pads
from ..runtime.request import Request, read_request
from ..runtime.session import Session
from .config import batches


class BadRequest(Error):
    """A request was refused before it ran. Any other error is the server's, and the client may try again."""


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
        except Error as error:
            answers[index] = BadRequest(str(error))
            continue
        shapes = () if interface.packing else tuple(value.shape[1:] for value in request.feed.values())
        groups.setdefault(shapes if batches(interface) else index, {})[index] = request
    for group in groups.values():
        answers |= _run_together(session, group)
    return [answers[index] for index in range(len(requests))]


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


def _run_together(session: Session, group: dict[int, Request]) -> dict[int, Arrays | Error]:
    requests = list(group.values())
    first, is_alone = requests[0], len(requests) == 1
    feed = first.feed if is_alone else {name: np.concatenate([r.feed[name] for r in requests]) for name in first.feed}
    if first.interface.packing:
        feed = feed | {CU_SEQLENS: np.cumsum([0, *(length for request in requests for length in request.lengths)])}
    try:
        results = session.run(feed)
    except DeviceFault:
        raise
    except Error as error:
        if is_alone:
            return dict.fromkeys(group, error)
        return {index: _run_together(session, {index: request})[index] for index, request in group.items()}
    answers: list[dict[str, np.ndarray]] = [{} for _ in requests]
    for name, value in results.items():
        axis = TOKENS if name in first.interface.token_outputs else "batch"
        pieces = [value] if is_alone else np.split(value, np.cumsum([request.sizes[axis] for request in requests[:-1]]))
        for own, request, piece in zip(answers, requests, pieces):
            own[name] = np.asarray(request.present(name, piece), order="C")
    return dict(zip(group, answers))
