"""Build an engine in a child process, since TensorRT aborts on some graphs."""

import errno
import json
import logging
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ..errors import BuildFailed, Error, one_line
from ..formats.distributions import DISTRIBUTIONS
from ..formats.engine_metadata import EngineMetadata, size_and_sha256
from ..formats.metadata import Metadata
from ..formats.profiles import Profile
from ..onnx_model.light_model import LightModel
from ..options import Progress

logger = logging.getLogger(__name__)

CHILD = [sys.executable, "-P", "-m", "trtfuse.engine.builder_process"]
_OUT_OF_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_SKIPPED_TACTIC = "Skipping tactic"  # full TensorRT logs this as an error, and takes another kernel


@dataclass(frozen=True)
class Job:
    """What the child process needs to know besides the model."""

    distribution: str
    profiles: list[Profile]
    gpus: list[int]
    workspace: int | None
    plugins: list[str]


def run_builder(
    model: LightModel, job: Job, engine: Path, timing_cache: bytes | None, progress: Progress
) -> tuple[dict[str, Any], bytes | None]:
    """Write `engine`. Returns the builder's facts about it, and the updated timing cache if there is one."""
    try:
        return _run_builder(model, job, engine, timing_cache, progress)
    except OSError as error:
        if error.errno in _OUT_OF_SPACE:
            raise _cannot_write(error.strerror) from None
        raise


def _cannot_write(reason: str | None) -> Error:
    """It is no `BuildFailed`, since another candidate would fail in the same way."""
    return Error(f"cannot write the engine in {tempfile.gettempdir()}: {reason}; free some space, or set TMPDIR")


def _run_builder(
    model: LightModel, job: Job, engine: Path, timing_cache: bytes | None, progress: Progress
) -> tuple[dict[str, Any], bytes | None]:
    with tempfile.TemporaryDirectory(prefix="trtfuse-") as name:
        folder = Path(name)
        model.save(folder / "model.onnx")
        (folder / "job.json").write_text(json.dumps(asdict(job)))
        if timing_cache is not None:
            (folder / "timing.cache").write_bytes(timing_cache)
        errors, built = [], None
        with (
            open(folder / "stderr", "wb") as stderr,
            subprocess.Popen(
                [*CHILD, name, engine], stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=stderr
            ) as child,
        ):
            try:
                for line in child.stdout or ():
                    event = json.loads(line) if line.endswith(b"\n") else {}
                    if "progress" in event:
                        progress(*event["progress"])
                    if "cannot_write" in event:
                        raise _cannot_write(event["cannot_write"])
                    if "error" in event:
                        errors.append(event["error"])
                        logger.debug("TensorRT: %s", event["error"])
                    errors = event.get("causes") or errors
                    errors[:0] = event.get("plugin_failures", [])
                    built = event.get("built", built)
                child.wait()
            finally:
                child.kill()
        if built is not None:  # a plan may come with errors, and then compute something else
            errors = [error for error in errors if _SKIPPED_TACTIC not in error]
        if child.returncode or built is None or errors:
            if not shutil.disk_usage(folder).free:  # TensorRT has temporary files of its own
                raise _cannot_write(os.strerror(errno.ENOSPC))
            last_words = (folder / "stderr").read_text(errors="replace").strip().splitlines()[-3:]
            raise BuildFailed(_reason(DISTRIBUTIONS[job.distribution], child.returncode, errors[:3] or last_words))
        cache = folder / "timing.cache"
        return built, cache.read_bytes() if cache.exists() else None


def _reason(distribution: str, status: int, lines: Sequence[str]) -> str:
    what = "could not build the engine"
    if status < 0:
        what = f"crashed ({signal.strsignal(-status)})" if -status != 9 else "was killed, perhaps for lack of memory"
    return f"{distribution} {what}: {one_line(' | '.join(lines), 900) if lines else 'it gave no reason'}"


def describe_engine(engine: Path, model: Metadata, job: Job, built: dict[str, Any], jit: bool) -> EngineMetadata:
    plugins = dict.fromkeys(job.plugins, "jit" if jit else "aot")
    size, sha256 = size_and_sha256(engine)
    gpus = [f"sm_{gpu}" for gpu in job.gpus]
    return EngineMetadata(
        model, job.distribution, built["version"], gpus, plugins, job.profiles, size, sha256, built["activation_bytes"]
    )
