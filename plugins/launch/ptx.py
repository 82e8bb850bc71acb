"""Compile a kernel ahead of time, to the PTX that an engine embeds. It needs no GPU, and Triton caches it on disk."""

import functools
import hashlib
import re
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from trtfuse.errors import Unsupported

from ..kernels import find_kernel
from ..ops.base import OLDEST_ARCH, Attributes, Launch, Operand, PluginOp
from .arguments import by_parameter, triton_type

# The oldest PTX that knows each architecture, and 8.7 for those up to sm_120 that are not listed. Triton's own choice
# is newer than a CUDA 13.0 driver reads, and it aborts the process on a version that is too old.
_PTX_VERSIONS = {103: 88, 110: 90, 121: 88}
_ALIGNED = [["tt.divisibility", 16]]  # TensorRT aligns to 256 bytes. Without this hint, loads are narrow and blocking.
_lock = threading.Lock()  # Triton's settings are global


@dataclass(frozen=True)
class Kernel:
    name: str
    ptx: str = field(repr=False)
    threads: int
    shared: int
    stages: int


def compile_kernel(op: PluginOp, inputs: Sequence[Operand], attrs: Attributes, launch: Launch, arch: int) -> Kernel:
    if arch < OLDEST_ARCH:
        raise Unsupported(
            f"the kernels need sm_{OLDEST_ARCH} or later, and this GPU is sm_{arch}; use the native target"
        )
    operands = *inputs, *op.results(inputs, attrs)
    types = {name: f"*{triton_type(x.dtype)}" for name, x in zip((*op.inputs, *op.outputs), operands)}
    types |= dict.fromkeys(launch.scalars, "i32")
    variant = launch.kernel, tuple(types.items()), tuple(launch.constants.items()), arch
    for stages in range(launch.stages, 0, -1):  # another Triton or head size may need more memory than the tuned one
        kernel = _compile(*variant, launch.warps, stages, launch.registers)
        if kernel.shared <= launch.max_shared:
            return kernel
    raise Unsupported(
        f"{op.op_type} needs {kernel.shared} bytes of shared memory on sm_{arch}, over {launch.max_shared}"
    )


@functools.cache
def _compile(
    name: str,
    types: tuple[tuple[str, str], ...],
    constants: tuple[tuple[str, Any], ...],
    arch: int,
    warps: int,
    stages: int,
    registers: int | None,
) -> Kernel:
    function = find_kernel(name)
    signature, values = {}, {}
    attrs: dict[tuple[int, ...], Any] = {}
    for index, (parameter, kind) in enumerate(by_parameter(function.arg_names, dict(types)).items()):
        signature[parameter] = kind or "constexpr"
        if kind is None:
            values[parameter] = dict(constants).get(parameter)
        elif isinstance(kind, tuple):
            attrs |= {(index, part): _ALIGNED for part in range(len(kind))}
        elif kind.startswith("*"):
            attrs[index,] = _ALIGNED
    options = {"num_warps": warps, "num_stages": stages, "maxnreg": registers, "enable_fp_fusion": True}
    if arch <= max(_PTX_VERSIONS):
        options["ptx_version"] = _PTX_VERSIONS.get(arch, 87)
    with _lock, triton.knobs.compilation.scope():
        triton.knobs.compilation.disable_line_info = True  # it would put this machine's paths into the engine
        compiled = triton.compile(ASTSource(function, signature, values, attrs), GPUTarget("cuda", arch, 32), options)
    found = compiled.metadata
    if found.global_scratch_size or found.profile_scratch_size:
        raise Unsupported(f"Triton {triton.__version__} wants scratch memory for {name}, and a plugin has none")
    ptx = _first_parameters(compiled.asm["ptx"], len(types))
    return Kernel(*_uniquely_named(found.name, ptx), 32 * found.num_warps, found.shared, stages)


def _uniquely_named(name: str, ptx: str) -> tuple[str, str]:
    """Put a hash of the code into the kernel's name, and so into its parameters' names.

    One engine holds several variants of a Triton function, and TensorRT does not say that it tells them apart by code.
    """
    unique = f"{name}_{hashlib.sha256(ptx.encode()).hexdigest()[:16]}"
    return unique, re.sub(rf"\b{name}(?=\b|_param_)", unique, ptx)


def _first_parameters(ptx: str, count: int) -> str:
    """Keep the kernel's first `count` parameters. Triton appends scratch pointers that TensorRT omits."""
    entry = re.search(r"\.entry \w+\((.*?)\s*\)", ptx, re.DOTALL)
    assert entry is not None
    parameters = entry[1].split(",")
    stripped = ptx[: entry.start(1)] + ",".join(parameters[:count]) + ptx[entry.end(1) :]
    if any(re.search(rf"\b{extra.split()[-1]}\b", stripped) for extra in parameters[count:]):
        raise Unsupported(f"Triton {triton.__version__} reads a kernel parameter that a plugin cannot pass")
    return stripped
