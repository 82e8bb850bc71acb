"""Hold a result to its source, on other sizes and masks than the passes probed."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from trtfuse.graph_runner import Arrays, GraphRunner, RunFailed
from trtfuse.passes.packing import CU_SEQLENS, MAX_SEQLEN, Packing
from trtfuse.passes.signature import BATCH, SEQ, Pattern
from trtfuse.passes.tokens import Tokens
from trtfuse.pipeline import Pipeline
from trtfuse.plugins.errors import CheckFailed, Error
from trtfuse.report import Verification

# The largest error that passes, as a fraction of the source's largest value in the same output.
TOLERANCE = {"fp32": 1e-4, "fp16": 2e-2, "bf16": 1e-1}
_TRIALS: tuple[tuple[int, int, Pattern], ...] = (
    (4, 19, "right"),
    (1, 1, "right"),
    (3, 10, "wide"),
    (3, 23, "left"),
    (4, 17, "holes"),
)
_WORDS = {"right": "right padding", "wide": "spare columns", "left": "left padding", "holes": "holes"}


@dataclass(frozen=True)
class Subject:
    """The result under test."""

    run: Callable[[Arrays], Arrays]
    ran: str
    on: str
    precision: str
    packing: Packing | None = None
    longest: int | None = None  # None leaves the longest trial out
    takes: Callable[[Arrays], bool] = lambda feed: True  # an engine takes only what its profiles cover
    extra_sizes: tuple[tuple[int, int], ...] = ()


def load_reference(source: Pipeline) -> GraphRunner:
    try:
        return GraphRunner(source.source)
    except RunFailed as error:
        raise Error(
            f"cannot verify, since the source does not load: {error}; fix the export or use --no-verify"
        ) from None


def verify_result(source: Pipeline, reference: GraphRunner, subject: Subject) -> Verification:
    """Raises CheckFailed at the first output that is too far off. `source` has been through `fuse`."""
    tolerance = max(TOLERANCE[subject.precision], TOLERANCE[source.source_precision])
    worst, done = 0.0, []
    for label, feed, real, optional in _trials(source, subject):
        given = subject.packing.pack(feed) if subject.packing else feed
        if label in done or not subject.takes(given):
            continue
        try:
            expected = reference.run(feed)
        except RunFailed as error:
            if optional:
                continue
            raise Error(f"the export is at fault: the source does not run at {label}: {error}") from None
        variants = {label: given}
        if subject.packing and not done and subject.takes(bucket := _in_a_bucket(given, subject.packing)):
            variants[f"{label}, spare rows and an empty sequence"] = bucket
        for where, inputs in variants.items():
            try:
                actual = subject.run(inputs)
            except RunFailed as error:
                raise CheckFailed(f"verification failed: the result does not run at {where}: {error}") from None
            errors = dict(_errors(source, subject, expected, actual, real, loose=inputs is not given))
            for name, size in errors.items():
                if not size <= tolerance:
                    raise _mismatch(name, size, tolerance, where, subject.precision)
            worst = max(worst, *errors.values(), 0.0)
            done += [where] if errors else []
    if not done:
        raise Error("cannot verify: no generated input suits the result and gives finite outputs in the source")
    return Verification(subject.ran, subject.on, done, worst, tolerance)


def _trials(source: Pipeline, subject: Subject) -> Iterator[tuple[str, dict[str, np.ndarray], np.ndarray | None, bool]]:
    """A label, the source's inputs, which tokens are real, and whether the source is free to fail on them."""
    signature = source.graph.signature
    stride = source.shortest if source.shortest > 16 else 0  # a model that cannot take a handful of positions
    trials = [(batch, seq + stride, pattern) for batch, seq, pattern in _TRIALS]
    trials += [(2 if subject.longest <= 512 else 1, subject.longest, "right")] if subject.longest else []
    trials += [(batch, seq, "right") for batch, seq in subject.extra_sizes]
    has_mask = any(spec.role != "data" for spec in signature.inputs)
    for seed, (batch, seq, pattern) in enumerate(trials, 100):
        if pattern in ("left", "holes") and (subject.packing or not has_mask):
            continue
        sizes = signature.sizes(batch, seq)
        feed = signature.feed(sizes, pattern, seed)
        real = next((padding.real(feed[padding.input]) for padding in signature.paddings), None)
        shape = "x".join(str(sizes[axis]) for axis in (BATCH, SEQ) if axis in sizes) or "the static shape"
        yield f"{shape} with {_WORDS[pattern]}" if has_mask else shape, feed, real, seq == 1 or bool(stride)


def _in_a_bucket(packed: Arrays, packing: Packing) -> dict[str, np.ndarray]:
    loose = {**packed, **{name: np.concatenate([packed[name], packed[name][:3]]) for name in packing.orders}}
    loose[CU_SEQLENS] = np.append(packed[CU_SEQLENS], packed[CU_SEQLENS][-1])
    loose[MAX_SEQLEN] = np.full(len(packed[MAX_SEQLEN]) + 2, -1, np.int32)
    return loose


def _errors(
    source: Pipeline, subject: Subject, expected: Arrays, actual: Arrays, real: np.ndarray | None, loose: bool
) -> Iterator[tuple[str, float]]:
    if set(actual) != set(expected):
        raise CheckFailed(f"verification failed: the outputs are {sorted(actual)}, not {sorted(expected)}")
    for name, want in expected.items():
        got = actual[name]
        if not isinstance(want, np.ndarray):  # a sequence of tensors
            want, got = (np.concatenate([np.ravel(part) for part in value]) for value in (want, got))
        if got.dtype != want.dtype:
            raise CheckFailed(f"verification failed: output {name!r} is {got.dtype}, not {want.dtype}")
        want, got = want.astype(np.float64), got.astype(np.float64)
        if np.isfinite(want).all() and not np.isfinite(got[: len(want)] if loose else got).all():
            yield name, np.nan  # even at padding, which a later mean would multiply by 0
            continue
        order = _token_order(source.token_outputs, name, want, real, is_static=len(source.graph.signature.axes) < 2)
        if order and real is not None:
            want = want.transpose(order)[real]
            got = got if subject.packing or got.ndim != len(order) else _real_rows(got, order, real)
        elif real is not None and not real[:, 0].all():
            continue  # it may be a pooler's pick of the first token, which is padding here
        got = got[: len(want)] if loose and want.ndim else got
        if got.shape != want.shape:
            raise CheckFailed(
                f"verification failed: output {name!r} has shape {list(got.shape)}, not {list(want.shape)}"
            )
        if (finite := np.isfinite(want)).any():
            yield name, float(abs(got[finite] - want[finite]).max() / (abs(want[finite]).max() or 1))


def _real_rows(array: np.ndarray, order: list[int], real: np.ndarray) -> np.ndarray:
    array = array.transpose(order)
    return array[real] if array.shape[:2] == real.shape else array


def _token_order(
    known: Mapping[str, Tokens], name: str, value: np.ndarray, real: np.ndarray | None, is_static: bool
) -> list[int] | None:
    """The permutation to [batch, seq, ...] if the output has a row for each token that `real` describes."""
    orders = [known[name].order] if name in known else []
    if is_static and value.ndim > 1:  # its axes have no names, so only their sizes tell
        orders += [[*lead, *range(2, value.ndim)] for lead in ((0, 1), (1, 0))]
    return next((o for o in orders if real is not None and value.transpose(o).shape[:2] == real.shape), None)


def _mismatch(name: str, size: float, tolerance: float, where: str, precision: str) -> CheckFailed:
    what = f"is off by {size:.2g} of its range (limit {tolerance:g})" if np.isfinite(size) else "is not finite"
    advice = {"fp16": "; try --precision bf16 or fp32", "bf16": "; try --precision fp16 or fp32"}.get(precision, "")
    return CheckFailed(f"verification failed: output {name!r} {what} at {where}{advice}")
