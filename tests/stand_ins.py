"""Stand-ins for the CUDA driver and TensorRT's runtime, on host memory. They test our bookkeeping, not TensorRT.

Each holds its caller to the rules that NVIDIA documents for it.
"""

import contextlib
import ctypes
from types import SimpleNamespace

import numpy as np

from trtfuse.graph_runner import GraphRunner
from trtfuse.plugins.driver import bindings


class Driver:
    CUstreamCaptureMode = SimpleNamespace(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL=1)

    def __init__(self):
        self.blocks, self.graphs, self.calls, self.captured = {}, {}, [], None

    def __call__(self, function, *arguments):
        self.calls.append(function)
        assert hasattr(bindings(), function)
        assert self.captured is None, f"{function} during a capture"
        return getattr(self, function, lambda *_: 1)(*arguments)

    def cuMemAlloc(self, size):
        assert size > 0
        block = np.full(size + 256, 0xFF, np.uint8)
        address = block.ctypes.data + -block.ctypes.data % 256
        self.blocks[address] = block, size
        return address

    def cuMemFree(self, address):
        del self.blocks[address]

    def view(self, address, shape, dtype):
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        assert any(start <= address and address + size <= start + own for start, (_, own) in self.blocks.items())
        return np.frombuffer((ctypes.c_char * size).from_address(address), dtype).reshape(shape)

    def cuMemcpyAsync(self, target, source, size, stream):
        assert all(size <= self.blocks[address][1] for address in (target, source) if address in self.blocks)
        ctypes.memmove(target, source, size)

    def cuStreamBeginCapture(self, stream, mode):
        self.captured = []

    def cuStreamEndCapture(self, stream):
        work, self.captured = self.captured, None
        return 0, work

    def cuGraphInstantiate(self, work, flags):
        self.graphs[len(self.calls)] = work
        return len(self.calls)

    def cuGraphExecDestroy(self, graph):
        del self.graphs[graph]

    def cuGraphLaunch(self, graph, stream):
        for launch in self.graphs[graph]:
            launch()

    def array(self, value):
        """A GPU array, and the host's view of it."""
        host = self.view(self.cuMemAlloc(value.nbytes), value.shape, value.dtype)
        host[...] = value
        return SimpleNamespace(__dlpack__=host.__dlpack__, __dlpack_device__=lambda: (2, 0)), host


class Context:
    def __init__(self, engine):
        self.engine, self.shapes, self.addresses, self.is_warm = engine, {}, {}, False

    def set_optimization_profile_async(self, index, stream):
        self.profile = index

    def set_device_memory(self, address, size):
        self.scratch = address, (size,), np.uint8

    def set_input_shape(self, name, shape):
        least, _, most = self.engine.built.profiles[self.profile][name]
        self.shapes[name], self.is_warm = shape, False
        return all(a <= size <= b for a, size, b in zip(least, shape, most))

    def get_tensor_shape(self, name):
        interface = self.engine.built.model.interface
        sizes = {axis: size for t in interface.inputs for axis, size in zip(t.shape, self.shapes[t.name])}
        sizes.setdefault("batch", sizes.get("batch+1", 1) - 1)
        return next(tensor for tensor in interface.outputs if tensor.name == name).shape_at(sizes)

    def set_tensor_address(self, name, address):
        self.addresses[name] = address
        return address % 256 == 0

    def execute_async_v3(self, stream):
        engine, addresses, driver = self.engine, dict(self.addresses), self.engine.driver

        def launch():
            driver.view(*self.scratch)
            inputs = engine.built.model.interface.inputs
            feed = {t.name: driver.view(addresses[t.name], self.shapes[t.name], t.dtype) for t in inputs}
            engine.runs.append((self.profile, *self.shapes.values()))
            for name, value in engine.runner.run(feed).items():
                driver.view(addresses[name], value.shape, value.dtype)[...] = value

        if driver.captured is None:
            launch()
        else:
            assert self.is_warm, "captured before a first run at these shapes"
            driver.captured.append(launch)
        self.is_warm = True
        return True


def install(monkeypatch, model, built):
    """The "engine" runs `model` in ONNX Runtime, and lists its `runs`."""
    driver, config = Driver(), SimpleNamespace(set_execution_context_allocation_strategy=lambda _: None)
    engine = SimpleNamespace(driver=driver, built=built, runner=GraphRunner(model), runs=[], device_memory_size_v2=999)
    engine.create_runtime_config, engine.create_execution_context = lambda: config, lambda _: Context(engine)
    trt = SimpleNamespace(
        __version__=built.version,
        ILogger=object,
        Runtime=lambda _: SimpleNamespace(deserialize_cuda_engine=lambda _: engine),
        ExecutionContextAllocationStrategy=SimpleNamespace(USER_MANAGED=2),
    )
    for name, value in {
        "engine._matching_tensorrt": lambda *_: trt,
        "engine.cuda": driver,
        "engine.bindings": lambda: driver,
        "engine.use_device": lambda _: contextlib.nullcontext(),
        "buffers.use_device": lambda _: contextlib.nullcontext(),
        "buffers.copy": ctypes.memmove,
    }.items():
        monkeypatch.setattr(f"trtfuse.runtimes.{name}", value)
    return engine


def install_builder(monkeypatch, flavour):
    """Gives the list of the jobs that it gets."""
    jobs = []

    def run_builder(model, job, path, *_):
        path.write_bytes(b"ftrt stand-in")
        jobs.append(job)
        return {"version": "11.0", "gpus": ["sm_90"]}, None

    monkeypatch.setattr("trtfuse.api.choose_flavour", lambda **_: flavour)
    monkeypatch.setattr("trtfuse.api.run_builder", run_builder)
    return jobs
