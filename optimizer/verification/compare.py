"""Compare the optimized model's outputs with the source's."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from trtfuse.passes.analysis.tokens import Tokens
from trtfuse.passes.ir.graph import Graph
from trtfuse.passes.ir.packing import CU_SEQLENS, MAX_SEQLEN, Packing

from ..compiler.stages import Source
from ..compiler.trials import Trial, generated, sampled
from ..errors import CheckFailed, Error, Unsupported
from ..formats.metadata import Metadata
from ..formats.profiles import Profile, trial_sizes
from ..formats.report import Verification
from ..onnx_model.cpu_runner import Arrays, GraphRunner, RunFailed
from .divergence import first_divergence
from .engine_trials import EngineTrials
from .tolerance import MIN_COSINE, TOLERANCE, Distance, distance

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Subject:
    """The graph, kernels or engine being verified."""

    run: Callable[[Arrays], Arrays]
    ran: str  # "graph", "kernels" or "engine"
    on: str  # what runs it, in words
    precision: str
    packing: Packing | None = None
    longest: int | None = None  # None leaves the longest trial out
    takes: Callable[[Arrays], bool] = lambda feed: True  # an engine takes only what its profiles cover
    extra_sizes: tuple[tuple[int, int], ...] = ()
    graph: Graph | None = None  # if it is the compiler's own graph, whose tensors can be traced to the source's
    repeat: Callable[[Arrays], Arrays] | None = None  # runs a recurring shape, which replays a CUDA graph


def engine_subject(
    trials: EngineTrials, metadata: Metadata, profiles: Sequence[Profile], packing: Packing | None
) -> Subject:
    return Subject(
        run=trials.run,
        ran="engine",
        on=trials.runs_on(),
        precision=metadata.precision,
        packing=packing,
        longest=metadata.interface.longest,
        takes=trials.takes,
        extra_sizes=trial_sizes(profiles, metadata.interface),
        repeat=trials.repeat,
    )


def load_reference(source: Source) -> GraphRunner:
    try:
        return GraphRunner(source.model)
    except RunFailed as error:
        raise Error(
            f"cannot verify, since the source does not load: {error}; fix the export or use --no-verify"
        ) from None


def verify_result(source: Source, reference: GraphRunner, subject: Subject) -> Verification:
    """Run every trial on both. Raises CheckFailed at the first output that is outside the tolerance."""
    precision = max(subject.precision, source.precision, source.rounding, key=TOLERANCE.__getitem__)
    signature, packing = source.signature, subject.packing
    trials = [*generated(signature, source.shortest, subject.longest, bool(packing), subject.extra_sizes)]
    found: dict[str, list[Distance]] = {}
    for trial in [*trials, *sampled(signature, source.samples, bool(packing))]:
        given = packing.pack(trial.feed) if packing else trial.feed
        if trial.label in found or not subject.takes(given):
            continue
        try:
            expected = reference.run(given if source.varlen == "packed" else trial.feed)
        except RunFailed as error:
            if trial.optional:
                logger.debug("skipped the trial %s, since the source does not run it: %s", trial.label, error)
                continue
            raise Error(f"the export is at fault: the source does not run at {trial.label}: {error}") from None
        variants = {trial.label: (subject.run, given)}
        if packing and not found and subject.takes(bucket := _in_a_bucket(given, packing)):
            variants[f"{trial.label}, spare rows and an empty sequence"] = subject.run, bucket
        if subject.repeat and not found:
            variants[f"{trial.label}, after other calls of that shape"] = subject.repeat, given
        for where, (run, inputs) in variants.items():
            try:
                actual = run(inputs)
            except RunFailed as error:
                raise CheckFailed(f"verification failed: the result does not run at {where}: {error}") from None
            logger.info("comparing the %s with the source at %s", subject.ran, where)
            for name, apart in _distances(source, subject, expected, actual, trial.real, loose=inputs is not given):
                if fault := apart.fault(precision):
                    raise _mismatch(source, subject, trial, precision, f"output {name!r} {fault} at {where}")
                found.setdefault(where, []).append(apart)
    if not found:
        raise Unsupported("cannot verify: no generated input suits the result and gives finite outputs in the source")
    distances = [apart for some in found.values() for apart in some]
    worst, cosine = max(apart.error for apart in distances), min(apart.cosine for apart in distances)
    return Verification(subject.ran, subject.on, list(found), worst, TOLERANCE[precision], cosine, MIN_COSINE)


def _in_a_bucket(packed: Arrays, packing: Packing) -> dict[str, np.ndarray]:
    """The same batch as a runtime would round it up: spare rows, an empty sequence, a loose max_seqlen."""
    loose = {**packed, **{name: np.concatenate([packed[name], packed[name][:3]]) for name in packing.orders}}
    loose[CU_SEQLENS] = np.append(packed[CU_SEQLENS], packed[CU_SEQLENS][-1])
    return loose | {MAX_SEQLEN: np.full(len(packed[MAX_SEQLEN]) + 2, -1, np.int32)}


def _distances(
    source: Source, subject: Subject, expected: Arrays, actual: Arrays, real: np.ndarray | None, loose: bool
) -> Iterator[tuple[str, Distance]]:
    if set(actual) != set(expected):
        raise CheckFailed(f"verification failed: the outputs are {sorted(actual)}, not {sorted(expected)}")
    for name, want in expected.items():
        got = actual[name]
        if not isinstance(want, np.ndarray):  # a sequence of tensors
            want, got = (np.concatenate([np.ravel(part) for part in value]) for value in (want, got))
        if got.dtype != want.dtype:
            raise CheckFailed(f"verification failed: output {name!r} is {got.dtype}, not {want.dtype}")
        is_float = want.dtype.kind not in "iub"
        want, got = want.astype(np.float64), got.astype(np.float64)
        order = _token_order(source.token_outputs, name, want, real, is_static=len(source.signature.axes) < 2)
        if np.isfinite(want).all() and not np.isfinite(got[: len(want)] if loose and not order else got).all():
            yield name, Distance(np.nan, 1)  # even at padding, which a later mean would multiply by 0
            continue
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
        if np.isfinite(want).any() and (is_float or subject.precision == "fp32"):  # rounding may flip an argmax
            yield name, distance(want, got)
        elif not is_float:
            yield name, Distance(float(np.mean(want != got) > 0.25 and (want != got).sum() > 1), 1)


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


def _mismatch(source: Source, subject: Subject, trial: Trial, precision: str, what: str) -> CheckFailed:
    parts = [what]
    if subject.graph and (tensor := first_divergence(source, subject.graph, trial, precision)):
        parts.append(f"the first tensor to diverge is {tensor}")
    if subject.precision == "fp16":
        parts.append("try --precision bf16, --keep-fp32 or --samples")
    elif subject.precision == "bf16":
        parts.append("try --precision fp16 or --keep-fp32")
    elif subject.graph:
        parts.append("--skip can leave out the pass at fault")
    return CheckFailed(f"verification failed: {'; '.join(parts)}")
