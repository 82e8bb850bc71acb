"""`deploy`: write a model into a Triton Inference Server repository, whole or not at all."""

import functools
import os
import re
import tempfile
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from trtfuse.plugins.launch.gpu import gpu_arch

from ..driver.loop import open_source
from ..driver.write import graph_outcome, require_buildable, result_of, write_engine
from ..engine.toolchain import find_toolchain, parse_gpus, toolchain_that_runs
from ..errors import Error, Unsupported
from ..files import PathLike
from ..formats.distributions import DISTRIBUTIONS, FULL, advice_for
from ..formats.engine_metadata import read_metadata_file
from ..formats.profiles import ProfileSpec
from ..formats.report import Report
from ..onnx_model.read import Model
from ..options import Precision, Progress, Ranges, ServerBackend, Settings, UserPass, require_choice, silent
from ..result import Result
from ..sources.bundle import Bundle
from .config import INNER, batches, generate_config, python_config, tensorrt_configs
from .edits import is_edited, is_ours, keeps_edits, may_be_edited, would_lose_edits

_NAME = re.compile(r"\w[\w.-]*", re.ASCII)
_ENTRY = '"""The Python backend loads this file."""\n\nfrom trtfuse.serving.{} import TritonPythonModel  # noqa: F401\n'
_CONFIG = "config.pbtxt"
_OURS = (_CONFIG, "1")
_LEAK = "embedded plugins are reported to leak GPU memory at each change of shape (NVIDIA/TensorRT#4849)"


def deploy(
    model: Model,
    output: PathLike,
    precision: str | None = None,
    varlen: str | None = None,
    target: str | None = None,
    *,
    task: str | None = None,
    revision: str | None = None,
    route: str | None = None,
    stock_classes: bool = False,
    pooling: str | None = None,
    normalize: bool = False,
    max_length: int | None = None,
    quantize: str | None = None,
    name: str | None = None,
    backend: str | None = None,
    batch: Ranges = None,
    seq: Ranges = None,
    gpus: Sequence[str | int] = (),
    verify: bool = True,
    tolerance: float | None = None,
    samples: PathLike | None = None,
    keep_fp32: Collection[str] = (),
    skip: Collection[str] = (),
    before: Sequence[UserPass] = (),
    after: Sequence[UserPass] = (),
    progress: Progress = silent,
) -> Result:
    """Optimize a model, verify it, and write it into a model repository for Triton Inference Server.

    The repository holds an engine if one can run here, or if `target` or `gpus` asks for one. Otherwise it holds the
    fused graph.

    Args:
        model: The source, in any form that `optimize` takes.
        output: The repository's folder. Other models in it are left alone.
        precision: "fp32", "fp16" or "bf16". None is the fastest that verifies for an engine, and otherwise the
            source's.
        varlen: As in `optimize`. None is "auto" for any source, but "off" for the TensorRT backend.
        target: As in `build`.
        task: "generate" serves a whole encoder-decoder, which takes text and each request's own settings.
        name: The served model's name. The default is the file's name, or "model" for a model in memory.
        backend: The server's backend, "python" or "tensorrt". The default is "python", which checks each request and
            takes text.
        batch: Batch sizes, as "MIN:OPT:MAX" or a tuple. MAX becomes the server's largest batch.
        seq: Sequence lengths, in the same form.
        gpus: As in `build`.
        revision, route, stock_classes: As in `optimize`.
        pooling, normalize, max_length, quantize, verify, tolerance, samples: As in `optimize`.
        keep_fp32, skip, before, after, progress: As in `optimize`.

    Returns:
        The model that was written. Its report's `notes` say what the server needs.

    Raises:
        Error: As in `build`, or the name belongs to a model that trtfuse did not write.
    """
    require_backend_for(task, backend)
    settings = Settings.from_arguments(locals(), varlen=default_varlen(backend) if varlen is None else varlen)
    if precision is not None:
        require_choice("precision", precision, Precision)
    bundle = open_source(model, settings)
    return write_repository(bundle, output, name or default_name(model), backend or "python", settings)


def require_backend_for(task: str | None, backend: str | None) -> None:
    if task == "generate" and backend == "tensorrt":
        raise Unsupported(
            "the TensorRT backend runs one engine once for each request, and task generate needs a tokenizer and a "
            "search over many steps; use --backend python"
        )


def default_varlen(backend: str | None) -> str:
    """The TensorRT backend joins packed requests unchecked, so a bad one could give a client another's rows."""
    return "off" if backend == "tensorrt" else "auto"


def default_name(model: Model) -> str:
    if not isinstance(model, str | os.PathLike):
        return "model"
    stem = re.sub(r"\.onnx$", "", Path(os.path.abspath(model)).name, flags=re.IGNORECASE)
    return re.sub(r"[^\w.-]+", "_", stem, flags=re.ASCII).strip("_.-") or "model"


def write_repository(bundle: Bundle, repository: PathLike, name: str, backend: str, settings: Settings) -> Result:
    root, ranges = Path(repository), ProfileSpec(settings).ranges
    is_engine = _gets_engine(backend, settings)
    if backend == "tensorrt":  # it has one profile, and so none for long texts
        bundle = replace(bundle, is_for_text=False)
    if not _NAME.fullmatch(name):
        raise Error(f"name {name!r} must be letters, digits, '_', '.' and '-'")
    if any(len(given) > 1 for given in ranges.values()):
        raise Error("give batch and seq once: the server does not choose among profiles by a batch's lengths")
    for folder in (root / name, root / INNER.format(name)):
        _require_ours(folder, bundle)
    result = _write_model(bundle, root, name, backend, is_engine, settings)
    result.report.notes += _server_notes(backend, result.report)
    return result


def _write_model(bundle: Bundle, root: Path, name: str, backend: str, is_engine: bool, settings: Settings) -> Result:
    profiles = ProfileSpec(settings).for_a_server()
    max_batch = profiles.ranges["batch"][0].most
    # The TensorRT backend cannot take every packed interface. With varlen auto, such a model keeps its padding.
    check_interface = functools.partial(tensorrt_configs, name, max_batch=max_batch) if backend == "tensorrt" else None
    try:
        root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".trtfuse-", dir=root) as temporary:
            version = Path(temporary, "version")
            if is_engine:
                path = version / ("model.plan" if backend == "tensorrt" else "model.engine")
                result = write_engine(bundle, path, settings, settings.precision or "auto", profiles, check_interface)
                metadata = read_metadata_file(path).model
            else:
                path, outcome = version / "fused.onnx", graph_outcome(bundle, settings)
                result, metadata = result_of(outcome), outcome.lowered.metadata
                result.save(path)
            if metadata.generation:
                (version / "model.py").write_text(_ENTRY.format("generate_backend"))
                configs = {name: generate_config(name, max_batch, path.name, is_engine)}
            elif backend == "python":
                (version / "model.py").write_text(_ENTRY.format("backend"))
                configs = {name: python_config(name, metadata, max_batch, path.name, is_engine)}
            else:
                configs = tensorrt_configs(name, metadata.interface, _within_servers_limit(max_batch, result.report))
            result.report.notes += _install(Path(temporary), root, configs, stale=INNER.format(name))
    except OSError as error:
        raise Error(f"cannot write {root}: {error.strerror}") from None
    if is_engine:
        result.engine_path = (root / next(iter(configs)) / "1" / path.name).absolute()
    if not (metadata.generation or batches(metadata.interface)):
        result.report.notes.append("requests are not batched together, since that is not known to keep their results")
    return result


def _gets_engine(backend: str, settings: Settings) -> bool:
    """Whether the repository holds an engine rather than the fused graph. Raises if the backend cannot be served."""
    require_choice("backend", backend, ServerBackend)
    gpus = parse_gpus(settings.gpus)
    toolchain = find_toolchain(gpus) if settings.target or gpus else toolchain_that_runs()
    is_full = toolchain is not None and toolchain.distribution == FULL
    if backend == "tensorrt" and not is_full:
        raise Unsupported(
            "the TensorRT backend needs an engine of full TensorRT, built on its GPU; use --backend python"
        )
    if toolchain is not None:
        require_buildable(toolchain, settings)
    return toolchain is not None


def _within_servers_limit(max_batch: int, report: Report) -> int:
    """The TensorRT backend reads the first axis of every input as a batch, even of `max_seqlen`."""
    assert report.engine is not None
    if not report.engine["packing"]:
        return max_batch
    (profile,) = report.engine["profiles"]
    limit = min(largest[0] for _, _, largest in profile.values() if largest)
    if limit < max_batch:
        report.notes.append(
            f"the server's batches are capped at {limit}: the TensorRT backend allows no more sequences than the "
            "longest has tokens; raise --seq, or use --backend python"
        )
    return min(max_batch, limit)


def _server_notes(backend: str, report: Report) -> list[str]:
    if report.engine is None:
        arch = gpu_arch()
        advice = advice_for(arch) if arch else "--gpu writes an engine, and needs no GPU here"
        return [f"the repository holds the fused graph, and no engine; {advice}"]
    distribution, version = report.engine["tensorrt"]["flavour"], report.engine["tensorrt"]["version"]
    where = f"trtfuse and {distribution.replace('_', '-')}=={version} in its Python"
    needs = f"the server needs {DISTRIBUTIONS[distribution]} {version} exactly"
    leaks = [_LEAK] if report.engine["plugins"] else []
    if backend == "python":
        return [f"{needs}: install {where}", *leaks]
    notes = [f"{needs}; a server image has one fixed release, so run deploy inside that image"]
    harm = "give another client wrong rows" if report.varlen == "packed" else "fail its whole batch"
    notes.append(f"this backend checks no request, so a bad one can {harm}; see docs/triton.md")
    if report.text:
        notes.append("this backend takes token ids only; --backend python also takes text")
    return notes + leaks


def _require_ours(folder: Path, bundle: Bundle) -> None:
    if any(path.resolve().is_relative_to((folder / "1").resolve()) for path in bundle.model.paths):
        raise Error(f"the model lies in {folder / '1'}, which would be replaced; move it, or choose another --name")
    if not is_ours(folder / _CONFIG) and any((folder / part).exists() for part in _OURS):
        raise Error(f"{folder} holds a model that trtfuse did not write; choose another --name")


def _install(temporary: Path, root: Path, configs: dict[str, str], stale: str) -> list[str]:
    """Move the new files into place, and return notes. The first config gets the model."""
    moves: list[tuple[Path, Path]] = []
    notes = []
    if stale not in configs and (root / stale / _CONFIG).exists():
        if is_edited(root / stale / _CONFIG):
            raise would_lose_edits(root / stale / _CONFIG)
        moves.append((root / stale, temporary / "stale"))
    for index, (name, text) in enumerate(configs.items()):
        config, new = root / name / _CONFIG, {"1": temporary / ("version" if index == 0 else f"empty{index}")}
        new["1"].mkdir(exist_ok=True)
        if keeps_edits(config, text):
            notes.append(f"{config} stays as you edited it")
        else:
            new[_CONFIG] = temporary / f"config{index}"
            new[_CONFIG].write_text(text, encoding="utf-8")
        for part, path in new.items():
            if part == _CONFIG and may_be_edited(config, text):
                moves.append((config, config.with_suffix(".old")))
                notes.append(f"the earlier config is now {config.with_suffix('.old')}; repeat any edits that it has")
            elif (root / name / part).exists():
                moves.append((root / name / part, temporary / f"old{len(moves)}"))
            moves.append((path, root / name / part))
    for name in configs:
        (root / name).mkdir(exist_ok=True)
    _rename_all(moves)
    return notes


def _rename_all(moves: list[tuple[Path, Path]]) -> None:
    """All or none."""
    done: list[tuple[Path, Path]] = []
    try:
        for old, new in moves:
            old.rename(new)
            done.append((old, new))
    except BaseException:
        for old, new in reversed(done):
            new.rename(old)
        raise
