"""Access another library's array through DLPack, without depending on a GPU library.

No library covers this. `np.from_dlpack` takes no GPU array and no bf16, and makes an array from before DLPack 1.0
read-only. cuda.core 1.3 takes them all, but refuses to import beside the cuda-bindings that PyTorch's CUDA 12 builds
pin (12.9.4), and those builds are where most GPU arrays come from.
"""

import ctypes
from types import SimpleNamespace
from typing import Any

import ml_dtypes
import numpy as np

CPU, CUDA, PINNED, MANAGED = 1, 2, 3, 13  # device types
_KINDS = {0: "int", 1: "uint", 2: "float"}
_READ_ONLY = 1
DEFAULT_STREAM = 1  # DLPack's number for CUDA's legacy default stream


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def layout_of(array: Any, stream: int | None) -> np.ndarray:
    """A NumPy array at the same address, which keeps `array` alive. On a GPU, its elements must not be touched.

    The producer makes `stream` wait for its own work. PyTorch synchronizes nothing unless it is named.
    """
    try:
        capsule = array.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:  # a producer from before DLPack 1.0
        capsule = array.__dlpack__(stream=stream)
    address, read_only = _pointer(capsule, _name(capsule)), False
    if _name(capsule) == b"dltensor_versioned":
        versioned = _Versioned.from_address(address)
        tensor, read_only = versioned.tensor, bool(versioned.flags & _READ_ONLY)
    else:
        tensor = _Tensor.from_address(address)
    special = {(4, 16): ml_dtypes.bfloat16, (6, 8): np.bool_}.get((tensor.code, tensor.bits))
    if tensor.lanes != 1 or not (special or tensor.code in _KINDS):
        raise TypeError(f"DLPack type {tensor.code} of {tensor.bits} bits is not supported")
    dtype = np.dtype(special or f"{_KINDS[tensor.code]}{tensor.bits}")
    strides = tuple(dtype.itemsize * stride for stride in tensor.strides[: tensor.ndim]) if tensor.strides else None
    described = {
        "version": 3,
        "data": (tensor.data + tensor.byte_offset, read_only),
        "shape": tuple(tensor.shape[: tensor.ndim]),
        "strides": strides,
        "typestr": f"<u{dtype.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=described, capsule=capsule)).view(dtype)
