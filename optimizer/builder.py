"""Build an engine in a child process, since TensorRT answers some graphs by aborting."""

import importlib.util
import json
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from trtfuse.light_model import LightModel
from trtfuse.plugins.errors import BuildFailed, Error, Unsupported, one_line
from trtfuse.plugins.gpu import gpu_arch
from trtfuse.profiles import Profile

FULL, RTX = "tensorrt", "tensorrt_rtx"  # module names
FLAVOURS = {FULL: "TensorRT", RTX: "TensorRT-RTX"}
RTX_GPUS = (75, 80, 86, 89, 120, 121)
CHILD = [sys.executable, "-P", "-m", "trtfuse.builder_process"]

Progress = Callable[[str, int, int], None]  # what is being done, steps done, steps in all (0 if unknown)


def silent(what: str, done: int, total: int) -> None:
    """The Progress that shows nothing."""


@dataclass(frozen=True)
class Job:
    flavour: str
    profiles: list[Profile]
    gpus: list[int]
    workspace: int | None
    plugins: list[str]


def choose_flavour(wants_gpus: bool) -> str:
    """Full TensorRT builds only for the GPU that it runs on. TensorRT-RTX needs none."""
    full, rtx = (importlib.util.find_spec(name) is not None for name in (FULL, RTX))
    if full and gpu_arch() and not (wants_gpus and rtx):
        return FULL
    if rtx:
        return RTX
    if full:
        raise Unsupported("TensorRT needs a GPU to build, and there is none; install tensorrt-rtx to build without one")
    raise Unsupported(
        "building needs tensorrt-rtx or tensorrt, and neither is installed; `trtfuse optimize` works without"
    )


def flavour_that_runs() -> str | None:
    """The one that `choose_flavour` picks, if its engines run on this machine."""
    if gpu_arch() and importlib.util.find_spec(FULL):
        return FULL
    return RTX if gpu_arch() in RTX_GPUS and importlib.util.find_spec(RTX) else None


def parse_gpus(names: Sequence[str | int]) -> list[int]:
    gpus = []
    for name in [names] if isinstance(names, str | int) else names:
        match = re.fullmatch(r"(?:sm_?)?(\d+)\.?(\d)", str(name).lower())
        if not match or int("".join(match.groups())) not in RTX_GPUS:
            raise Error(f"gpu must be one of {', '.join(f'sm_{gpu}' for gpu in RTX_GPUS)}, not {name!r}")
        gpus.append(int("".join(match.groups())))
    return sorted(set(gpus))


def parse_bytes(size: str | int | None) -> int | None:
    if size is None:
        return None
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMG])i?)?B?", str(size), re.IGNORECASE)
    count = int(float(match[1]) * 1024 ** " KMG".index((match[2] or " ").upper())) if match else 0
    if not 0 < count < 2**63:
        raise Error(f"workspace must be a size such as 512M or 2G, not {size!r}")
    return count


def run_builder(
    model: LightModel, job: Job, engine: Path, timing_cache: bytes | None, progress: Progress
) -> tuple[dict[str, Any], bytes | None]:
    """Writes `engine`. Gives what the builder says about it, and the updated timing cache if there is one."""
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
                    errors += [event["error"]] if "error" in event else []
                    errors = event.get("causes") or errors
                    built = event.get("built", built)
                child.wait()
            finally:
                child.kill()
        if child.returncode or built is None:
            last_words = (folder / "stderr").read_text(errors="replace").strip().splitlines()[-3:]
            raise BuildFailed(_reason(FLAVOURS[job.flavour], child.returncode, errors[:3] or last_words))
        cache = folder / "timing.cache"
        return built, cache.read_bytes() if cache.exists() else None


def _reason(flavour: str, status: int, lines: Sequence[str]) -> str:
    what = "could not build the engine"
    if status < 0:
        what = f"crashed ({signal.strsignal(-status)})" if -status != 9 else "was killed, perhaps for lack of memory"
    return f"{flavour} {what}: {one_line(' | '.join(lines), 900) if lines else 'it gave no reason'}"
