"""`trtfuse deploy`: write a model into a repository of Triton Inference Server, whole or not at all."""

import os
import re
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path

from trtfuse.plugins.launch.gpu import gpu_arch

from ..api import optimize
from ..building.write import BuildSettings, write_engine
from ..compiler.pipeline import Pipeline
from ..engine.toolchain import find_toolchain, parse_gpus, toolchain_that_runs
from ..errors import Error, Unsupported
from ..files import PathLike
from ..formats.distributions import DISTRIBUTIONS, FULL, advice_for
from ..formats.interface import Interface
from ..formats.profiles import DEFAULT_BATCH, ProfileSpec, Ranges
from ..formats.report import Report
from ..onnx_model.light_model import LightModel
from ..optimizing import run_pipeline
from ..options import Options, Progress, silent
from ..result import Result
from .config import INNER, MARK, python_config, tensorrt_configs

_NAME = re.compile(r"\w[\w.-]*", re.ASCII)
_ENTRY = (
    '"""The Python backend loads this file."""\n\nfrom trtfuse.serving.backend import TritonPythonModel  # noqa: F401\n'
)
_OURS = ("config.pbtxt", "1")


def default_name(model: str) -> str:
    name = Path(os.path.abspath(model)).name
    return re.sub(r"[^\w.-]+", "_", re.sub(r"\.onnx$", "", name, flags=re.I), flags=re.ASCII).strip("_.-") or "model"


def write_repository(
    source: LightModel,
    repository: PathLike,
    name: str,
    backend: str | None = None,
    precision: str | None = None,
    varlen: str | None = None,
    batch: Ranges = None,
    seq: Ranges = None,
    progress: Progress = silent,
    target: str | None = None,
    gpus: Sequence[str | int] = (),
    *,
    samples: PathLike | None = None,
    keep_fp32: Collection[str] = (),
    verify: bool = True,
) -> tuple[Result, str]:
    """Gives the result and the backend. The model is an engine if one runs here, or `target` or `gpus` ask for it."""
    root, sizes = Path(repository), ProfileSpec(batch, seq, None, varlen or "off")
    backend, settings = _choose_backend(backend, target, gpus, verify)
    if not _NAME.fullmatch(name):
        raise Error(f"name {name!r} must be letters, digits, '_', '.' and '-'")
    if any(len(ranges) > 1 for ranges in sizes.ranges.values()):
        raise Error("give batch and seq once: the server does not choose among profiles by a batch's lengths")
    for folder in (root / name, root / INNER.format(name)):
        _require_ours(folder, source)
    options = Options(
        precision=precision or ("fp16" if settings else None),
        varlen=varlen or _best_varlen(source, seq),
        longest=sizes.longest,
        samples=samples,
        keep_fp32=keep_fp32,
    )
    max_batch = next(iter(sizes.ranges["batch"]), DEFAULT_BATCH).most
    try:
        root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".trtfuse-", dir=root) as temporary:
            version = Path(temporary, "version")
            if settings:
                path = version / ("model.plan" if backend == "tensorrt" else "model.engine")
                result = write_engine(source, path, options, _from_one(sizes), settings, progress)
                interface = Interface.from_dict(result.report.engine or {})
            else:
                path, pipeline = version / "fused.onnx", Pipeline(source, options)
                result = run_pipeline(pipeline, sizes, verify, progress, to_serve=True)
                result.save(path)
                interface = pipeline.interface
            if backend == "python":
                (version / "model.py").write_text(_ENTRY)
                configs = {name: python_config(name, interface, max_batch, path.name, is_engine=bool(settings))}
            else:
                configs = tensorrt_configs(name, interface, _within_servers_limit(max_batch, result.report))
            _install(Path(temporary), root, configs, stale=INNER.format(name))
    except OSError as error:
        raise Error(f"cannot write {root}: {error.strerror}") from None
    result.report.notes += _server_notes(backend, result.report)
    return result, backend


def _choose_backend(
    backend: str | None, target: str | None, gpus: Sequence[str | int], verify: bool
) -> tuple[str, BuildSettings | None]:
    """And how to build its engine, unless it gets the fused graph."""
    toolchain = find_toolchain(parse_gpus(gpus)) if target or gpus else toolchain_that_runs()
    is_full = toolchain is not None and toolchain.distribution == FULL
    backend = backend or ("tensorrt" if is_full else "python")
    if backend == "tensorrt" and not is_full:
        raise Unsupported(
            "the TensorRT backend needs an engine of full TensorRT, built on its GPU; use --backend python"
        )
    if toolchain is None:
        return backend, None
    # The TensorRT backend changes shapes with nearly every batch, and embedded plugins leak memory at each change.
    suits_plugins = backend == "python"
    target = target or (None if suits_plugins else "native")
    return backend, BuildSettings(toolchain=toolchain, target=target, verify=verify, races_plugins=suits_plugins)


def _from_one(sizes: ProfileSpec) -> ProfileSpec:
    """The server forms batches of any size from 1, and nothing caps their tokens."""
    batch, seq = ([found._replace(least=1) for found in sizes.ranges[axis]] for axis in ("batch", "seq"))
    return ProfileSpec(batch, seq, None, "off")


def _within_servers_limit(max_batch: int, report: Report) -> int:
    """The TensorRT backend takes the first axis of every input for a batch, `max_seqlen` among them."""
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
    if backend == "python":
        return [f"{needs}: install {where}"]
    notes = [f"{needs}; a server image has one fixed release, so run deploy inside that image"]
    notes.append("this backend checks no request, so a bad one can spoil its whole batch; see docs/serving.md")
    if report.engine["plugins"]:
        notes.append("embedded plugins are reported to leak GPU memory on this backend (NVIDIA/TensorRT#4849)")
    return notes


def _best_varlen(source: LightModel, seq: Ranges) -> str:
    try:
        return optimize(source, "fp32", "packed", seq=seq, verify=False).report.varlen
    except Unsupported:
        return "off"


def _require_ours(folder: Path, source: LightModel) -> None:
    if any(path.resolve().is_relative_to((folder / "1").resolve()) for path in source.paths):
        raise Error(f"the model lies in {folder / '1'}, which would be replaced; move it, or choose another --name")
    config = folder / "config.pbtxt"
    is_ours = config.is_file() and config.read_bytes().startswith(MARK.encode())
    if not is_ours and any((folder / part).exists() for part in _OURS):
        raise Error(f"{folder} holds a model that trtfuse did not write; choose another --name")


def _install(temporary: Path, root: Path, configs: dict[str, str], stale: str) -> None:
    """The first config's model gets the files. Only renames touch the repository, and a failure undoes them."""
    moves: list[tuple[Path, Path]] = []
    for index, (name, text) in enumerate(configs.items()):
        (temporary / f"config{index}").write_text(text, encoding="utf-8")
        version = temporary / ("version" if index == 0 else f"empty{index}")
        version.mkdir(exist_ok=True)
        (root / name).mkdir(exist_ok=True)
        for part, new in zip(_OURS, (temporary / f"config{index}", version)):
            moves += [(root / name / part, temporary / f"old{len(moves)}")] * (root / name / part).exists()
            moves.append((new, root / name / part))
    if stale not in configs and (root / stale / "config.pbtxt").exists():
        moves.append((root / stale, temporary / "stale"))
    done: list[tuple[Path, Path]] = []
    try:
        for old, new in moves:
            old.rename(new)
            done.append((old, new))
    except BaseException:
        for old, new in reversed(done):
            new.rename(old)
        raise
