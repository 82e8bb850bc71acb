"""Which TensorRT builds on this machine, what it can build, and whether its engines run here."""

import functools
import importlib.util
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from trtfuse.plugins.launch.gpu import gpu_arch
from trtfuse.plugins.ops.base import OLDEST_ARCH

from ..errors import Error, Unsupported
from ..formats.distributions import FULL, RTX, RTX_DEFAULT_GPUS, RTX_GPUS, advice_for
from ..processes import Worker, WorkerFailed, child_command

Version = tuple[int, ...]
# The first release of full TensorRT with each feature.
_RUNTIME_CONFIG = (10, 11)  # which `load` needs
_NATIVE_OPS = (10, 15)  # Attention and RMSNormalization
_PACKED_ATTENTION = (11, 1)
_PLUGINS_WITH_NUMPY_2_4 = (11, 2, 1)
_FP8_ARCH = 89


@dataclass(frozen=True)
class Toolchain:
    distribution: str
    gpus: tuple[int, ...]  # the compute capabilities that its engines run on
    version: Version = ()  # of full TensorRT
    note: str | None = None  # why full TensorRT is passed over, if it is installed

    @property
    def has_packed_attention(self) -> bool:
        return self.distribution == FULL and self.version >= _PACKED_ATTENTION

    def for_fp8(self, is_named: bool) -> "Toolchain":
        """Without the GPUs that lack FP8. Raises if the user has named one of those, or else has one."""
        wanted = self.gpus if is_named else [gpu_arch() or _FP8_ARCH]
        if lacking := [f"sm_{gpu}" for gpu in wanted if gpu < _FP8_ARCH]:
            advice = f"use --quantize int8 on the float model, or --gpu sm_{_FP8_ARCH}"
            raise Unsupported(f"FP8 needs sm_{_FP8_ARCH} or later, and not {', '.join(lacking)}; {advice}")
        return replace(self, gpus=tuple(gpu for gpu in self.gpus if gpu >= _FP8_ARCH))

    def why_no_plugins(self) -> str | None:
        if self.distribution == RTX:
            return "plugins need full TensorRT and a GPU"
        if self.gpus[0] < OLDEST_ARCH:
            return f"plugins need sm_{OLDEST_ARCH} or later, and this GPU is sm_{self.gpus[0]}"
        if importlib.util.find_spec("triton") is None:
            return "plugins need Triton, which trtfuse's `tensorrt` extra installs on Linux"
        if self.version < _PLUGINS_WITH_NUMPY_2_4 and _parse(np.__version__) >= (2, 4):
            needs = f"plugins need TensorRT {_text(_PLUGINS_WITH_NUMPY_2_4)} or NumPy below 2.4"
            return f"{needs}, and this machine has TensorRT {_text(self.version)} and NumPy {np.__version__}"
        return None

    def why_not_run(self) -> str | None:
        """Why its engines cannot run on this machine, if they cannot."""
        arch = gpu_arch()
        if arch is None:
            return "this machine has no GPU"
        if arch not in self.gpus:
            return f"it is not for this machine's GPU, sm_{arch}; {advice_for(arch)}"
        if importlib.util.find_spec("cuda") is None or importlib.util.find_spec("cuda.bindings") is None:
            return "running it needs cuda-bindings; install trtfuse's `runtime` extra"
        return None


def find_toolchain(wanted_gpus: Sequence[int] = ()) -> Toolchain:
    """Choose the TensorRT to build with. Full TensorRT needs the target GPU, and TensorRT-RTX needs none."""
    arch = gpu_arch()
    has_full, has_rtx = (importlib.util.find_spec(name) is not None for name in (FULL, RTX))
    if not (has_full or has_rtx):
        raise Unsupported(
            "building needs tensorrt-rtx or tensorrt, and neither is installed; `trtfuse optimize` works without"
        )
    if wanted_gpus:
        if not has_rtx:
            raise Unsupported("full TensorRT builds only for the GPU it runs on; install tensorrt-rtx to name others")
        return Toolchain(RTX, tuple(wanted_gpus))
    fault = None
    if has_full and arch and arch >= min(RTX_GPUS):
        version = _full_version()
        # A release that lacks the native target's newest ops is still tried on a GPU that TensorRT-RTX cannot serve.
        if version >= (_NATIVE_OPS if has_rtx and arch in RTX_GPUS else _RUNTIME_CONFIG):
            return Toolchain(FULL, (arch,), version)
        fault = f"TensorRT {_text(version)} is too old" if version else "`import tensorrt` fails"
        fault += f"; install TensorRT {_text(_PLUGINS_WITH_NUMPY_2_4)} or later"
    if not has_rtx:
        needs = f"TensorRT needs a GPU of sm_{min(RTX_GPUS)} or later to build, and there is none"
        raise Unsupported(fault or f"{needs}; install tensorrt-rtx to build without one")
    gpus = (arch,) if arch in RTX_GPUS and arch not in RTX_DEFAULT_GPUS else RTX_DEFAULT_GPUS
    return Toolchain(RTX, gpus, note=fault and f"TensorRT-RTX built it, since {fault}")


def toolchain_that_runs() -> Toolchain | None:
    """The result of `find_toolchain`, if there is one and its engines run on this machine's GPU."""
    try:
        toolchain = find_toolchain()
    except Unsupported:
        return None
    return toolchain if gpu_arch() in toolchain.gpus else None


def parse_gpus(names: Sequence[str | int]) -> list[int]:
    gpus = []
    for name in [names] if isinstance(names, str | int) else names:
        match = re.fullmatch(r"(?:sm_?)?(\d+)\.?(\d)", str(name).lower())
        if not match or int("".join(match.groups())) not in RTX_GPUS:
            known = ", ".join(f"sm_{gpu}" for gpu in RTX_GPUS)
            others = "; for a GPU that TensorRT-RTX does not cover, build on it with trtfuse's `tensorrt` extra"
            raise Error(f"gpu must be one of {known}, not {name!r}{others if match else ''}")
        gpus.append(int("".join(match.groups())))
    return sorted(set(gpus))


@functools.cache
def _full_version() -> Version:
    """Full TensorRT's version, or () if it does not import. A child asks, to keep two TensorRTs apart."""
    try:
        with Worker(child_command("pkgutil:resolve_name")) as worker:
            return _parse(worker.ask(f"{FULL}:__version__"))
    except WorkerFailed:
        return ()


def _parse(version: str) -> Version:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def _text(version: Version) -> str:
    return ".".join(map(str, version))
