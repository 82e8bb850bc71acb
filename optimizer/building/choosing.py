"""Choose among a source's candidate engines: the first that works, or the fastest."""

import functools
import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from trtfuse.passes.ir.signature import Signature

from ..compiler.pipeline import fuse
from ..compiler.stages import Fused, Source
from ..errors import Error, SlowerIn8Bits, Unsupported
from ..formats.metadata import read_metadata
from ..formats.profiles import DEFAULT_BATCH, Range, axis_ranges
from ..onnx_model.light_model import LightModel
from ..onnx_model.quantizers import is_quantized
from ..options import Settings
from ..runtime.backends.trt import Engine
from ..runtime.session import Session
from .candidates import FAILURES, PLAIN, PLUGIN, Built, Candidates
from .race import Traffic, left_out, race

logger = logging.getLogger(__name__)

_RUNS_A_BATCH = 15


def first_that_works(candidates: Candidates, target: str | None) -> Built:
    """The first candidate of `target` that builds and verifies. One in 8 bits must also be no slower than without.

    The default is the native target: embedded plugins lose GPU memory at each change of shape (NVIDIA/TensorRT#4849).
    """
    built = _first_verified(candidates, target)
    if built.metadata.model.quantize and (reason := _time_8_bits(candidates, target, built)):
        built.result.report.notes.append(f"8 bits were not timed, and may be no faster: {reason}")
    return built


def _time_8_bits(candidates: Candidates, target: str | None, built: Built) -> str | None:
    """Race `built` with the same engine without 8 bits, and raise if it loses. Returns the reason if that cannot be."""
    settings, precision = candidates.settings, built.metadata.model.precision
    if reason := candidates.toolchain.why_not_run():
        return reason
    if not settings.verify:
        return "--no-verify runs no engine"
    if is_quantized(candidates.source):
        return "the source is in 8 bits too, so there is no engine without them to compare with"
    try:
        unquantized = _first_verified(candidates.unquantized(), target)
    except (*FAILURES, Unsupported) as error:
        return f"for the engine in {precision}, {error}"
    found = _race([unquantized, _in_8_bits(built)], built.source, settings)
    if found["notes"]:
        raise Error(f"the engines in {precision} and in 8 bits could not both be timed. {' '.join(found['notes'])}")
    if (speedup := found["results"][-1]["speedup"]) < 1:
        slower = f"{built.metadata.model.quantize} takes {1 / speedup:.2f} times as long as {precision} on this GPU"
        raise SlowerIn8Bits(f"{slower}, and is less accurate; leave out --quantize")
    built.result.report.race = found
    return None


def _first_verified(candidates: Candidates, target: str | None) -> Built:
    """Try the candidates of `target` in order. The report notes each that failed."""
    makers = candidates.fused(plugin=target == "plugin", native=target != "plugin")
    failures: dict[str, Error] = {}
    for name, make in makers.items():
        try:
            built = make()
        except FAILURES as error:
            logger.info("the %s failed: %s", name, error)
            failures[name] = error
            continue
        if built:
            notes = [f"fell back from the {failed}, since {error}" for failed, error in failures.items()]
            built.result.report.notes[:0] = notes
            return built
    raise _all_failed(failures)


def fastest(candidates: Candidates) -> Built:
    """Build, verify and time the candidates, and return the fastest. The report's `race` has all the times.

    Plugins take part only with `jit`, since embedded ones leak.
    """
    settings = candidates.settings
    source = analyse(candidates.source, settings).source
    engines, notes = build_all(candidates, source.signature, with_plugins=settings.jit)
    found = _race(engines, source, settings)
    found["notes"][:0] = notes

    ranking = [row["name"] for row in sorted(found["results"], key=lambda row: row["speedup"], reverse=True)]
    if _is_packed(engines[-1]) and PLAIN in ranking:
        if ranking[0] == PLAIN:
            found["notes"].append(f"The {PLAIN} is the fastest, but takes padded inputs; --varlen off lets it win.")
        ranking.remove(PLAIN)
    if not ranking:
        raise Error(f"no engine with packed inputs could be timed. {' '.join(found['notes'])}")
    winner = next(engine for engine in engines if engine.name == ranking[0])
    if settings.quantize and not winner.metadata.model.quantize:
        found["notes"].append(f"The {winner.name} is the fastest, so the result is not in {settings.quantize}.")
    winner.result.report.race = found
    return winner


def _race(engines: list[Built], source: Source, settings: Settings) -> dict[str, Any]:
    """Time the engines in turn, on the user's samples or else at the usual shapes of the last one."""
    profiles = _axis_ranges(engines[-1])
    if settings.samples is None:
        traffic = Traffic.at_usual_shapes(source.signature, profiles)
    else:
        traffic = Traffic.from_samples(source, settings.samples, profiles[0].get("batch", DEFAULT_BATCH).usual)
    return race(sessions_of(engines), traffic, _RUNS_A_BATCH * len(traffic.feeds), settings.progress)


def analyse(source: LightModel, settings: Settings) -> Fused:
    """Fuse the source, to learn its inputs and how they mark padding."""
    earlier = read_metadata(source.proto)
    if earlier and earlier.varlen != "off":
        raise Error("this model has had its padding removed already; give its source")
    return fuse(source, replace(settings, skip=(), dump=None))


def build_all(candidates: Candidates, signature: Signature, with_plugins: bool = True) -> tuple[list[Built], list[str]]:
    """The engines that build and verify, with the plain engine first, and a note on each that does not."""
    no_plugins = candidates.toolchain.why_no_plugins()
    notes = [left_out(PLUGIN, no_plugins)] if with_plugins and no_plugins else []
    engines: list[Built] = []
    failures: dict[str, Error] = {}
    for name, make in candidates.fused(plugin=with_plugins and not no_plugins, native=True).items():
        try:
            if built := make():
                engines.insert(0, built)
        except FAILURES as error:
            failures[name] = error
    settings = candidates.settings
    if settings.quantize:
        if not engines:
            raise _all_failed(failures)
        candidates, engines = candidates.unquantized(), [_in_8_bits(built) for built in engines]
        try:
            engines.insert(0, _first_verified(candidates, "native"))
        except FAILURES as error:
            failures[f"engine in {settings.precision}"] = error
        settings = candidates.settings
    if settings.varlen == "packed" and not engines:  # the plain engine has other inputs, so it cannot stand in
        raise _all_failed(failures)
    if engines and _is_packed(engines[0]):  # give the plain engine the same batch sizes and lengths
        profiles = _axis_ranges(engines[0])
        settings = replace(settings, tokens=None, min_shapes=None, opt_shapes=None, max_shapes=None)
        settings = replace(settings, batch=[axes["batch"] for axes in profiles], seq=[axes["seq"] for axes in profiles])
    try:
        engines.insert(0, candidates.plain(settings, signature.paddings))
    except Error as error:
        if not engines:
            raise _all_failed(failures) from None
        failures[PLAIN] = error
    return engines, notes + [left_out(name, error) for name, error in failures.items()]


def _in_8_bits(built: Built) -> Built:
    return replace(built, name=f"{built.name} in {built.metadata.model.quantize}")


def sessions_of(engines: list[Built]) -> dict[str, Callable[[], Session]]:
    def open_session(built: Built) -> Session:
        return Session(Engine(built.path, for_timing=True))

    return {built.name: functools.partial(open_session, built) for built in engines}


def _is_packed(built: Built) -> bool:
    return built.metadata.model.varlen == "packed"


def _axis_ranges(built: Built) -> list[dict[str, Range]]:
    return [axis_ranges(profile, built.metadata.model.interface) for profile in built.metadata.profiles]


def _all_failed(failures: Mapping[str, Error]) -> Error:
    """The last failure, followed by the earlier ones that differ from it."""
    *earlier, (_, last) = failures.items()
    others = [f"; before that, for the {name}, {error}" for name, error in earlier if str(error) != str(last)]
    return type(last)(f"{last}{''.join(others)}")
