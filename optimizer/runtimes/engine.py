"""Run a TensorRT engine. This file has not run against TensorRT: it follows NVIDIA's headers and Python bindings.

A CUDA graph holds the state of the context that it was captured from, so each shape has a context of its own.
All of them share one block of scratch memory and one buffer a tensor, and a lock lets one run at a time.
"""

import importlib
import importlib.util
import math
import threading
import weakref
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from trtfuse.builder import FLAVOURS, RTX
from trtfuse.engine_metadata import EngineMetadata, read_engine_metadata
from trtfuse.files import PathLike
from trtfuse.graph_runner import Arrays, RunFailed
from trtfuse.plugins.driver import bindings, cuda, use_device
from trtfuse.plugins.errors import Error, Unsupported, one_line
from trtfuse.plugins.gpu import gpu_arch
from trtfuse.plugins.register import register_plugins
from trtfuse.runtimes.backend import Backend
from trtfuse.runtimes.buffers import Buffer
from trtfuse.tensorrt_log import error_logger

MAX_CONTEXTS = 64
_ALIGNMENT = 256  # that TensorRT wants of a tensor's address


@dataclass
class _Shaped:
    context: Any
    shapes: dict[str, tuple[int, ...]]  # of the outputs
    config: Any  # which must outlive the context
    graph: Any = None
    runs: int = 0


class Engine(Backend):
    ran, device, replays = "engine", 0, True

    def __init__(self, path: PathLike) -> None:
        built = read_engine_metadata(path)
        super().__init__(built.model, built.profiles)
        self._trt = trt = _matching_tensorrt(path, built)
        self.on = f"{FLAVOURS[built.flavour]} {trt.__version__} on sm_{gpu_arch()}"
        # TensorRT-RTX captures by itself, since it swaps kernels as it specializes them. NonZero cannot be captured.
        self._is_rtx, self._captures = built.flavour == RTX, built.flavour != RTX and built.model.varlen != "inside"
        if "jit" in built.plugins.values():
            register_plugins(built.plugins)
        self._errors: list[str] = []
        self._logger, self._lock = error_logger(trt, self._errors.append), threading.Lock()
        self._shaped: OrderedDict[object, _Shaped] = OrderedDict()
        self._memory: dict[str | None, tuple[int, int]] = {}  # address and size, by tensor; None is the scratch
        with use_device(0):
            self._runtime = trt.Runtime(self._logger)
            self._engine = self._checked(self._runtime.deserialize_cuda_engine(Path(path).read_bytes()), f"load {path}")
            self._stream = int(cuda("cuStreamCreate", 0))  # it waits for the default stream, as DLPack needs
            self._release = weakref.finalize(self, _release, self._shaped, self._memory, self._stream)
            self._reserve(None, self._engine.device_memory_size_v2)
        self._release.atexit = False  # the driver may be gone by then

    def close(self) -> None:
        with self._lock:
            self._release()
            self._engine = None

    def run(self, feed: Arrays, out: Mapping[str, Buffer], profile: int = 0) -> dict[str, np.ndarray]:
        outputs = self.metadata.interface.outputs
        with self._lock, use_device(0):
            if self._engine is None:
                raise Error("the session is closed")
            self._errors.clear()
            on_gpu = {name for name, buffer in out.items() if buffer.device is not None}
            shaped = self._context(feed, profile, binds_callers=bool(on_gpu))
            sizes = {t.name: math.prod(shaped.shapes[t.name]) * np.dtype(t.dtype).itemsize for t in outputs}
            own = {
                name: self._reserve(name, size)
                for name, size in ({n: x.nbytes for n, x in feed.items()} | sizes).items()
            }
            for name, buffer in out.items():
                if buffer.layout.shape[1:] != shaped.shapes[name][1:] or buffer.layout.nbytes > sizes[name]:
                    raise Error(
                        f"out[{name!r}] has shape {list(buffer.layout.shape)}, and the output has {shaped.shapes[name]}"
                    )
            bound = {
                n: out[n].address
                for n in on_gpu
                if out[n].layout.nbytes == sizes[n] and not out[n].address % _ALIGNMENT
            }
            results = {t.name: np.empty(shaped.shapes[t.name], t.dtype) for t in outputs if t.name not in out}
            try:
                for name, value in feed.items():
                    cuda("cuMemcpyAsync", own[name], value.ctypes.data, value.nbytes, self._stream)
                self._enqueue(shaped, own | bound, may_capture=self._captures and not on_gpu)
                for name, buffer in ({name: Buffer(value) for name, value in results.items()} | dict(out)).items():
                    if name not in bound:
                        cuda("cuMemcpyAsync", buffer.address, own[name], buffer.layout.nbytes, self._stream)
            finally:
                cuda("cuStreamSynchronize", self._stream)
            return results

    def _context(self, feed: Arrays, profile: int, binds_callers: bool) -> _Shaped:
        key = profile, binds_callers, *(value.shape for value in feed.values())
        if key not in self._shaped:
            if len(self._shaped) >= MAX_CONTEXTS:
                _drop_graph(self._shaped.popitem(last=False)[1])
            config = self._engine.create_runtime_config()
            config.set_execution_context_allocation_strategy(self._trt.ExecutionContextAllocationStrategy.USER_MANAGED)
            if self._is_rtx and not binds_callers:
                config.cuda_graph_strategy = self._trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
            context = self._checked(self._engine.create_execution_context(config), "make a context")
            context.set_optimization_profile_async(profile, self._stream)
            context.set_device_memory(*self._memory[None])
            for name, value in feed.items():
                self._checked(context.set_input_shape(name, value.shape), f"take {name!r} of shape {list(value.shape)}")
            shapes = {t.name: tuple(context.get_tensor_shape(t.name)) for t in self.metadata.interface.outputs}
            if unknown := [name for name, shape in shapes.items() if -1 in shape]:
                raise Unsupported(
                    f"the shape of output {unknown[0]!r} depends on values, which this runtime cannot run"
                )
            self._shaped[key] = _Shaped(context, shapes, config)
        self._shaped.move_to_end(key)
        return self._shaped[key]

    def _reserve(self, name: str | None, size: int) -> int:
        if name not in self._memory or self._memory[name][1] < size:
            for shaped in self._shaped.values():  # their graphs hold the old address
                _drop_graph(shaped)
            if name in self._memory:
                cuda("cuMemFree", self._memory.pop(name)[0])
            size = max(_ALIGNMENT, size if name is None else 1 << (size - 1).bit_length())
            self._memory[name] = int(cuda("cuMemAlloc", size)), size
        return self._memory[name][0]

    def _enqueue(self, shaped: _Shaped, addresses: Mapping[str, int], may_capture: bool) -> None:
        if shaped.graph is None:
            for name, address in addresses.items():
                self._checked(shaped.context.set_tensor_address(name, address), f"take the address of {name!r}")
            if may_capture and shaped.runs == 1:  # the first run does work that cannot be captured
                shaped.graph = self._capture(shaped.context)
        if shaped.graph is None:
            self._checked(shaped.context.execute_async_v3(self._stream), "run the engine")
        else:
            cuda("cuGraphLaunch", shaped.graph, self._stream)
        shaped.runs += 1

    def _capture(self, context: Any) -> Any:
        """None if the engine does something that a graph cannot hold."""
        driver = bindings()
        cuda("cuStreamBeginCapture", self._stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        try:
            enqueued = context.execute_async_v3(self._stream)
        finally:
            failed, graph = driver.cuStreamEndCapture(self._stream)
        if int(failed):
            return None
        try:
            return cuda("cuGraphInstantiate", graph, 0) if enqueued else None
        finally:
            cuda("cuGraphDestroy", graph)

    def _checked(self, result: Any, what: str) -> Any:
        if result is None or result is False:
            raise RunFailed(
                f"{self.on} could not {what}: {one_line(' | '.join(self._errors[:3]) or 'it gave no reason')}"
            )
        return result


def _matching_tensorrt(path: PathLike, built: EngineMetadata) -> Any:
    wanted = f"{path} was built by {FLAVOURS[built.flavour]} {built.version}"
    installed = [name for name in FLAVOURS if importlib.util.find_spec(name)]
    name = built.flavour if built.flavour in installed else next(iter(installed), None)
    trt = importlib.import_module(name) if name else None
    if trt is None or name != built.flavour or trt.__version__ != built.version:
        here = f"{FLAVOURS[name]} {trt.__version__}" if trt and name else "no TensorRT"
        raise Error(f"{wanted}, and this machine has {here}; install that version, or build the engine again")
    if gpu_arch() is None:
        raise Unsupported(f"running {path} needs an NVIDIA GPU ({', '.join(built.gpus)}), and this machine has none")
    if name != RTX and f"sm_{gpu_arch()}" not in built.gpus:
        raise Error(
            f"{path} was built for {', '.join(built.gpus)}, and this GPU is sm_{gpu_arch()}; build it again here"
        )
    return trt


def _drop_graph(shaped: _Shaped) -> None:
    if shaped.graph is not None:
        cuda("cuGraphExecDestroy", shaped.graph)
    shaped.graph, shaped.runs = None, 0


def _release(contexts: dict[object, _Shaped], memory: dict[str | None, tuple[int, int]], stream: int) -> None:
    with use_device(0):
        while contexts:
            _drop_graph(contexts.popitem()[1])
        while memory:
            cuda("cuMemFree", memory.popitem()[1][0])
        cuda("cuStreamDestroy", stream)
