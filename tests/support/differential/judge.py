"""Optimize a seed's model, and compare the result with the source in stock ONNX Runtime."""

import contextlib
import functools
import traceback
from typing import NamedTuple

import numpy as np

import trtfuse
from tests.support.compare import run
from trtfuse.errors import RunFailed, one_line

from .models import BATCHES, LONGEST, RandomModel

TOLERANCE = 1e-4
FILL = 5e3
DEFAULT_LONGEST = 512


class Outcome(NamedTuple):
    kind: str  # "passed" or "refused"; or a failure: "wrong", "check failed" or "crashed"
    model: str
    detail: str = ""

    @property
    def is_failure(self):
        return self.kind not in ("passed", "refused")


class Wrong(Exception):
    pass


def judge(seed):
    """A model whose varlen mode is refused must still be right with its padding."""
    model = RandomModel(seed)
    varlen, longest = model.pick(["off", "inside", "packed", "packed"]), model.pick([DEFAULT_LONGEST, LONGEST])
    outcome = functools.partial(Outcome, model="; ".join([f"varlen {varlen} up to {longest}", *model.notes]))
    try:
        try:
            _check(model, varlen, longest)
        except trtfuse.Unsupported as refusal:
            _check(model, "off", longest)
            return outcome("refused", detail=one_line(refusal))
    except Wrong as wrong:
        return outcome("wrong", detail=str(wrong))
    except trtfuse.CheckFailed as error:
        return outcome("check failed", detail=one_line(error))
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        return outcome("crashed", detail=f"{type(error).__name__} in {place.name}: {one_line(error)}")
    return outcome("passed")


def _check(model, varlen, longest):
    result = trtfuse.optimize(model.proto, varlen=varlen, seq=f"1:64:{longest}" if longest == LONGEST else None)
    session = trtfuse.load(result)
    if not sum(_compare_at(model, result, session, varlen, longest, batch) for batch in BATCHES):
        raise Wrong("the result takes none of the inputs")


def _compare_at(model, result, session, varlen, longest, batch):
    """False if the result refuses these inputs."""
    feed, real = model.feed(*batch)
    where = "{}x{} with up to {} tokens a row, laid out {!r}, and varlen {}".format(*batch, varlen)
    try:
        actual = session.run(feed)
    except RunFailed:
        raise
    except trtfuse.Error as refusal:
        is_too_long, actual = real.shape[1] > longest, None
        if varlen == "off" and not is_too_long:
            raise Wrong(f"it refuses {where}: {refusal}") from None
        if varlen == "off":  # other runtimes check nothing, so the stored graph must be right or fail
            with contextlib.suppress(Exception):
                actual, where = run(result.model, feed), f"{where}, in stock ONNX Runtime"
        if actual is None:
            return False
    for name, want in run(model.proto, feed).items():
        output, got = model.results[name], actual[name]
        if output.squeezed:
            want, got = want.reshape(-1), got.reshape(-1)
        if (got.shape, got.dtype) != (want.shape, want.dtype):
            raise Wrong(f"{name} is {got.dtype}{list(got.shape)}, not {want.dtype}{list(want.shape)}, at {where}")
        errors = _errors(want, got)
        if output.by_token:
            errors[~real] = 0
        if errors.max() > TOLERANCE:
            errors[_undefined(model, feed, name, want)] = 0
        if errors.max() > TOLERANCE:
            at = np.unravel_index(errors.argmax(), errors.shape)
            raise Wrong(f"{name}{list(map(int, at))} is {got[at]:.6g}, not {want[at]:.6g}, at {where}")
    return True


def _errors(want, got):
    """As a fraction of the range. A fill must be a fill, and a NaN in the source is not compared."""
    want, got = want.astype(np.float64), got.astype(np.float64)
    scale = max(abs(want[abs(want) < FILL]).max(initial=0), 0.1)
    with np.errstate(invalid="ignore"):
        errors = np.nan_to_num(abs(got - want) / np.maximum(abs(want), scale), nan=np.inf)
    return np.where(np.isnan(want) | (want == got) | ((want < -FILL) & (got < -FILL)), 0, errors)


def _undefined(model, feed, name, want):
    """The elements that read a padded query that sees no key, and the rows whose best scores are tied."""
    nudged = run(RandomModel(model.seed, nudged=True).proto, feed)
    undefined = _errors(want, nudged[name].reshape(want.shape)) > 0
    if name == "out" and "scores" in nudged:
        best = -np.sort(-nudged["scores"])[:, :3]
        undefined[((-np.diff(best) < TOLERANCE) & (best[:, 1:] > -FILL)).any(1)] = True
    return undefined
