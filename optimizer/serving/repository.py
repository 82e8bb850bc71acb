"""`trtfuse deploy`: write a model into a repository of Triton Inference Server, whole or not at all."""

import os
import re
import tempfile
from pathlib import Path
from typing import Any

from trtfuse.api import Result, build, optimize, run_pipeline
from trtfuse.builder import FULL, Progress, flavour_that_runs, silent
from trtfuse.files import PathLike
from trtfuse.interface import Interface
from trtfuse.light_model import LightModel
from trtfuse.options import Options
from trtfuse.pipeline import Pipeline
from trtfuse.plugins.errors import Error, Unsupported
from trtfuse.profiles import DEFAULT_BATCH, Ranges, Sizes
from trtfuse.serving.config import INNER, MARK, python_config, tensorrt_configs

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
    **settings: Any,
) -> tuple[Result, str]:
    """Gives the result and the backend. `settings` are `samples`, `keep_fp32` and `verify`."""
    root, flavour, sizes = Path(repository), flavour_that_runs(), Sizes(batch, seq, None, varlen or "off")
    backend = backend or ("tensorrt" if flavour == FULL else "python")
    if backend == "tensorrt" and flavour != FULL:
        raise Unsupported(
            "the TensorRT backend needs an engine of full TensorRT, built on its GPU; use --backend python"
        )
    if not _NAME.fullmatch(name):
        raise Error(f"name {name!r} must be letters, digits, '_', '.' and '-'")
    if any(len(ranges) > 1 for ranges in sizes.ranges.values()):
        raise Error("give batch and seq once: the server does not choose among profiles by a batch's lengths")
    for folder in (root / name, root / INNER.format(name)):
        _require_ours(folder, source)
    varlen = varlen or _best_varlen(source, seq)
    max_batch = next(iter(sizes.ranges["batch"]), DEFAULT_BATCH).most
    try:
        root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".trtfuse-", dir=root) as temporary:
            version = Path(temporary, "version")
            if flavour:
                # The server forms batches of any size from 1, and nothing caps their tokens.
                settings |= {axis: [(1, *found[1:]) for found in sizes.ranges[axis]] for axis in ("batch", "seq")}
                path = version / ("model.plan" if backend == "tensorrt" else "model.engine")
                result = build(source, path, precision or "fp16", varlen, progress=progress, **settings)
                interface = Interface.from_dict(result.report.engine or {})
            else:
                path, keep = version / "fused.onnx", settings.get("keep_fp32", ())
                pipeline = Pipeline(
                    source, Options(precision, varlen, "plugin", sizes.longest, False, settings.get("samples"), keep)
                )
                result = run_pipeline(pipeline, sizes, settings.get("verify", True), progress, to_serve=True)
                result.save(path)
                interface = pipeline.interface
            if backend == "python":
                (version / "model.py").write_text(_ENTRY)
                configs = {name: python_config(name, interface, max_batch, path.name)}
            else:
                configs = tensorrt_configs(name, interface, max_batch)
            _install(Path(temporary), root, configs, stale=INNER.format(name))
    except OSError as error:
        raise Error(f"cannot write {root}: {error.strerror}") from None
    return result, backend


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
