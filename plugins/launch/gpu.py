"""List this machine's NVIDIA GPUs. It calls the driver directly, so that no package is needed."""

import ctypes
import functools
import sys
from typing import NamedTuple

from trtfuse.errors import Unsupported

_MAJOR, _MINOR = 75, 76  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_*


class Gpu(NamedTuple):
    name: str
    arch: int  # its compute capability, such as 90


def gpu_arch(device: int = 0) -> int | None:
    """A GPU's compute capability, or None if there is no such GPU."""
    gpus = _find_gpus()
    return gpus[device].arch if device < len(gpus) else None


def require_gpu(device: int) -> Gpu:
    gpus = _find_gpus()
    if device >= len(gpus):
        found = ", ".join(f"GPU {index} ({gpu.name})" for index, gpu in enumerate(gpus))
        raise Unsupported(f"there is no GPU {device}: this machine has {found or 'no GPU with a working CUDA driver'}")
    return gpus[device]


@functools.cache
def _find_gpus() -> list[Gpu]:
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return []
    count, gpus = ctypes.c_int(), []
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    for index in range(count.value):
        device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
        name = ctypes.create_string_buffer(256)
        failed = (
            driver.cuDeviceGet(ctypes.byref(device), index)
            or driver.cuDeviceGetName(name, len(name), device)
            or driver.cuDeviceGetAttribute(ctypes.byref(major), _MAJOR, device)
            or driver.cuDeviceGetAttribute(ctypes.byref(minor), _MINOR, device)
        )
        if failed:
            break
        gpus.append(Gpu(name.value.decode(errors="replace"), 10 * major.value + minor.value))
    return gpus
