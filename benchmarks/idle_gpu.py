"""A CUDA driver and a TensorRT-RTX that do nothing, so that all the time of a call is trtfuse's own."""

import ctypes
import importlib.machinery
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np


class _Anything:
    """Every attribute and call that is not given succeeds."""

    def __init__(self, **attributes: Any) -> None:
        vars(self).update(attributes)

    def __getattr__(self, name: str) -> Any:
        return vars(self).setdefault(name, _Anything())

    def __call__(self, *_: object) -> Any:
        return self


class _Driver:
    def __init__(self) -> None:
        self._pinned: list[np.ndarray] = []

    def __getattr__(self, name: str) -> Callable[..., tuple[int, int]]:
        return vars(self).setdefault(name, lambda *_: (0, 256))

    def cuMemAllocHost(self, size: int) -> tuple[int, int]:
        self._pinned.append(np.ones(size, np.uint8))  # touched, since pinned memory is resident
        return 0, self._pinned[-1].ctypes.data


class _Context:
    def __init__(self, hidden: int) -> None:
        self._hidden = hidden
        self._shapes: dict[str, tuple[int, ...]] = {}

    def __getattr__(self, name: str) -> Callable[..., bool]:
        return vars(self).setdefault(name, lambda *_: True)

    def set_input_shape(self, name: str, shape: tuple[int, ...]) -> bool:
        self._shapes[name] = shape
        return True

    def get_tensor_shape(self, name: str) -> tuple[int, ...]:
        return *self._shapes["input_ids"], self._hidden


def _write(value: Callable[..., int]) -> Callable[..., int]:
    """A C function that returns 0 and puts its result where its first argument points."""
    return lambda pointer, *arguments: setattr(pointer._obj, "value", value(*arguments)) or 0  # type: ignore[func-returns-value]


def install(version: str, hidden: int) -> None:
    """One sm_89 GPU, whose engines have one output, of `hidden` values a token. Changes the process for good."""
    library = SimpleNamespace(
        cuInit=lambda _: 0,
        cuDeviceGetName=lambda *_: 0,
        cuDeviceGetCount=_write(lambda: 1),
        cuDeviceGet=_write(lambda _: 0),
        cuDeviceGetAttribute=_write(lambda attribute, _: {75: 8, 76: 9}[attribute]),
    )
    load: Any = ctypes.CDLL
    vars(ctypes)["CDLL"] = lambda name, *rest, **more: library if "cuda" in str(name) else load(name, *rest, **more)
    config = _Anything(create_runtime_cache=lambda: _Anything(serialize=lambda: None))
    engine = _Anything(
        create_runtime_config=lambda: config,
        create_execution_context=lambda _: _Context(hidden),
        device_memory_size_v2=256,
    )
    runtime = _Anything(deserialize_cuda_engine=lambda _: engine, get_engine_validity=lambda _: ("valid", 0))
    spec = importlib.machinery.ModuleSpec("tensorrt_rtx", None)
    modules: dict[str, Any] = sys.modules
    modules["tensorrt_rtx"] = _Anything(__spec__=spec, __version__=version, ILogger=object, Runtime=lambda _: runtime)
    modules["cuda.bindings"] = SimpleNamespace(driver=_Driver())
