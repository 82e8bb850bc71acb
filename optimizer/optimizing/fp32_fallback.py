"""Mend a graph that fails verification in half precision, by keeping a few of its nodes in fp32."""

import functools
import itertools
import math
import shlex
from collections.abc import Sequence
from dataclasses import replace

from trtfuse.passes.ir.signature import Padding

from ..compiler.narrowing import names_matching, narrowed_names
from ..compiler.pass_list import PASS_NAMES
from ..compiler.pipeline import compile_model, finish, fuse, narrow, unpad
from ..compiler.stages import Compiled, Peaks
from ..errors import CheckFailed
from ..onnx_model.cpu_runner import GraphRunner
from ..onnx_model.light_model import LightModel
from ..onnx_model.quantizers import Quantizers
from ..options import Settings
from ..verification.compare import Mismatch, in_results_form, limit_for
from ..verification.fp32_search import fewest_that_pass
from ..verification.reference import Reference
from .graph_check import verify_graph

_ROUNDS = 3
_FIRST_TRIES = 10  # enough to release three quarters of the nodes, where the others lie in two places
_SHORT_TRIAL, _QUICK_TRY = 128, 10**10  # in tokens, and in tokens times weights
_MARGIN = 0.6  # of the tolerance, which the search aims for so that other inputs pass too


def with_nodes_in_fp32(
    reference: Reference, settings: Settings, paddings: Sequence[Padding], peaks: Peaks, mismatch: Mismatch
) -> tuple[Compiled, list[str]]:
    """Compile again in half precision, with the nodes kept in fp32 that it takes to pass. Returns their names too."""
    if settings.fp32_search == "off" or (settings.fp32_search == "if promising" and _is_slow_to_try(mismatch)):
        raise CheckFailed(str(mismatch))
    model, quiet = reference.source.model, replace(settings, dump=None)
    # Each try starts from the fused fp32 model, since fusing is the slowest stage.
    in_fp32 = compile_model(model, replace(quiet, precision="fp32", target="plugin", keep_fp32=()), paddings=paddings)
    names, precision = narrowed_names(in_fp32.graph), settings.precision or reference.source.precision
    asked_for = names_matching(in_fp32.graph, settings.keep_fp32)
    fused_already = replace(
        quiet, precision=precision, keep_fp32=asked_for, skip=PASS_NAMES, before=(), after=(), samples=None
    )
    failed, tries = [mismatch], itertools.count(1)

    def compiled_with(kept: Sequence[str], start: LightModel, settings: Settings) -> Compiled:
        settings = replace(settings, keep_fp32=(*settings.keep_fp32, *kept))
        return finish(narrow(unpad(fuse(start, settings, paddings=paddings), settings), settings, peaks), settings)

    def passes(kept: list[str]) -> bool:
        return passes_on(tuple(kept), tuple(failed))

    @functools.cache
    def passes_on(kept: tuple[str, ...], failures: tuple[Mismatch, ...]) -> bool:
        settings.progress(f"Looking for nodes to keep in fp32, try {next(tries)}", 0, 0)
        compiled = compiled_with(kept, in_fp32.model, fused_already)
        runner, interface = GraphRunner(Quantizers(compiled.model).without_rounding()), compiled.metadata.interface
        limit = _MARGIN * limit_for(reference.source, compiled.report.precision, settings.tolerance)
        for expected in (failure.expected for failure in failures if failure.expected):
            actual = runner.run(in_results_form(interface, expected.feed))
            if any(apart.fault(limit) for _, apart in expected.distances(actual, limit)):
                return False
        return True

    a_quarter = max(2, len(names) // 4)
    if settings.fp32_search == "if promising":  # a search takes minutes, so first see if a generous set passes at all
        kept = fewest_that_pass(names, passes, tries=_FIRST_TRIES, few_enough=a_quarter)
        try:
            if kept is None or len(kept) > a_quarter:
                raise mismatch
            compiled = compiled_with(kept, model, settings)
            verify_graph(reference, compiled, compiled.model, settings)
        except Mismatch:
            raise CheckFailed(f"{mismatch}; a short search found no nodes whose staying in fp32 mends that") from None

    for _ in range(_ROUNDS):  # the search uses only the trials that have failed so far
        if (kept := fewest_that_pass(names, passes)) is None:
            raise CheckFailed(f"{failed[-1]}; keeping nodes in fp32 does not help, so --skip may find a pass at fault")
        if len(kept) > max(2, len(names) // 2):
            break
        compiled = compiled_with(kept, model, settings)
        try:
            compiled.report.verification = verify_graph(reference, compiled, compiled.model, settings)
        except Mismatch as another:
            failed.append(another)
            if len(kept) > a_quarter:  # the error is spread over the model, and more trials need more
                break
            continue
        flags = " ".join(f"--keep-fp32 {shlex.quote(name)}" for name in kept)
        compiled.report.notes.append(f"{compiled.report.precision} failed verification without {flags}")
        return compiled, kept
    advice = "no small set of nodes in fp32 mends that; use --precision fp32, or accept the error with --tolerance"
    raise CheckFailed(f"{failed[-1]}; {advice}")


def _is_slow_to_try(mismatch: Mismatch) -> bool:
    """Each try runs the trial that failed. A large model that passed all the short ones would take minutes."""
    if (expected := mismatch.expected) is None:
        return False
    tokens = max(math.prod(value.shape[:2]) for value in expected.feed.values())
    weights = sum(weight.size for weight in expected.reference.source.model.weights.values())
    return tokens > _SHORT_TRIAL and tokens * weights > _QUICK_TRY
