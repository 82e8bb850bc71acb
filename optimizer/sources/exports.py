"""Have the checkpoint's own libraries read it, in a child process, once for each revision."""

import hashlib
import importlib.metadata
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

import msgspec

from ..errors import Error, Unsupported
from ..files import cache_folder
from ..onnx_model.read import external_locations
from ..options import Settings
from ..processes import Worker, child_command
from .child.job import FINDINGS, Findings, Job, TensorInput
from .hub import HubRepository
from .layout import files_to_load, require_no_text_options
from .repository import Repository

logger = logging.getLogger(__name__)

CHILD = child_command("trtfuse.sources.child.process:handle")
INSTALL_EXTRA = "install the export extra: in trtfuse's clone, run pip install '.[export]'"
_VERSION = 5  # raise it when the export changes, so that cached ones are made again
# The oldest release of each, as in pyproject.toml.
_EXTRA = {"torch": (2, 9), "transformers": (5, 0), "onnxscript": (0, 5), "sentence-transformers": (6, 3)}


def lacking_packages() -> list[str]:
    """Those of the export extra that are absent or too old."""
    lacking = []
    for name, oldest in _EXTRA.items():
        try:
            release = tuple(int(number) for number in importlib.metadata.version(name).split(".")[:2])
        except importlib.metadata.PackageNotFoundError:
            lacking.append(name)
            continue
        if release < oldest:
            lacking.append(f"{name} {'.'.join(map(str, oldest))}")
    return lacking


def earlier_export(repository: Repository, job: Job) -> tuple[Findings, Path] | None:
    """What the child has found for the same files and the same job, and the folder that it wrote."""
    folder = _cache_entry(repository, job)
    try:
        findings = msgspec.json.decode((folder / FINDINGS).read_bytes(), type=Findings)
    except (OSError, msgspec.DecodeError):
        return None
    if findings.is_exported and not (folder / "model.onnx").is_file():
        return None
    logger.info("using the export in %s", folder)
    return findings, folder


def new_export(repository: Repository, job: Job, settings: Settings) -> tuple[Findings, Path]:
    """The entry appears whole or not at all, and replaces those that the same source had before it changed."""
    folder = _cache_entry(repository, job)
    _fetch(repository, with_weights=False)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder.parent) as temporary:
            (made := Path(temporary, "export")).mkdir()
            _run_child(repository, job, made, settings)
            if found := earlier_export(repository, job):  # another process was faster
                return found
            findings = msgspec.json.decode((made / FINDINGS).read_bytes(), type=Findings)
            for earlier in folder.parent.glob("[!.]*"):
                shutil.rmtree(earlier, ignore_errors=True)
            made.rename(folder)
    except OSError as error:
        raise Error(f"cannot write {folder}: {error.strerror}; set TRTFUSE_CACHE to a writable folder") from None
    return findings, folder


def _cache_entry(repository: Repository, job: Job) -> Path:
    """exports/SOURCE/STATE. A folder's state is the size and the times of its files."""
    if isinstance(repository, HubRepository):
        source, state = [repository.id, repository.revision], repository.commit
    else:
        paths = [repository.path(name) for name in files_to_load(repository, job.has_weights)]
        if job.shipped:
            shipped = repository.path(job.shipped)
            paths += [shipped, *(shipped.parent / location for location in external_locations(shipped))]
        source, state = [str(repository.folder.resolve())], digest(file_states(repository, paths))
    return cache_folder() / "exports" / digest([source, msgspec.to_builtins(job)]) / f"{state}-{_VERSION}"


def file_states(repository: Repository, paths: Iterable[Path]) -> dict[str, tuple[int, int, int] | None]:
    """The size and the times of each. A copy can keep the time of modification, but not that of the last change."""
    states: dict[str, tuple[int, int, int] | None] = {}
    for path in paths:
        name = os.path.relpath(path, repository.folder)
        try:
            stat = path.stat()
            states[name] = (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        except OSError:  # reading it will say what is wrong
            states[name] = None
    return states


def digest(value: object) -> str:
    """A name for a cache entry, from JSON's types and paths."""
    return hashlib.sha256(json.dumps(value, default=os.fspath).encode()).hexdigest()[:24]


def _fetch(repository: Repository, with_weights: bool) -> None:
    for name in files_to_load(repository, with_weights):
        repository.path(name)


def _run_child(repository: Repository, job: Job, output: Path, settings: Settings) -> None:
    """A child keeps PyTorch's memory and its warnings out of this process. It fetches nothing.

    It is asked about the config first, so that no weights download for a model that it would refuse.
    """

    def show(step: str) -> None:
        logger.info("%s", step)
        settings.progress(step, 0, 0)

    def ask(worker: Worker, folder: Path | None) -> TensorInput | None:
        try:
            return worker.ask(repository.folder.absolute(), folder, job, step=show)
        except Error as error:
            raise Unsupported(f"cannot export {repository}: {error}") from None

    settings.progress("Starting PyTorch", 0, 0)
    # The child is killed once it has answered, so its libraries' temporary files go where they are removed.
    with Worker(CHILD, {"HF_HUB_OFFLINE": "1", "TMPDIR": str(output.parent.absolute())}) as worker:
        # A shipped file is of use even if the weights cannot be exported.
        if job.shipped is None and (takes := ask(worker, None)):
            require_no_text_options(repository, takes, settings)
        _fetch(repository, job.has_weights)
        ask(worker, output.absolute())
