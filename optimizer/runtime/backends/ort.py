"""Run a graph in ONNX Runtime, with CUDA if that works here."""

import threading
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import onnx
from onnx import helper

from trtfuse.passes.ir.serde import all_nodes
from trtfuse.plugins.launch.gpu import gpu_arch

from ...errors import RunFailed, one_line
from ...formats.metadata import Metadata, require_in_graph
from ...onnx_model.cores import usable_cores
from ...onnx_model.cpu_runner import Arrays, GraphRunner, onnxruntime_session, session_options
from ...onnx_model.half_emulation import can_emulate, in_fp32, widened
from ...onnx_model.light_model import LightModel
from ...onnx_model.quantizers import uses_fp8
from ..buffers import Buffer
from ..cpu.bodies import use_cpu_bodies
from .base import Backend, Job, deliver

_CUDA, _CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
_SMALL_MODEL = 2**29  # bytes of weights. A larger one gains little from a second session, which packs them again.


class ExactGraph(Backend):
    ran = "graph"
    model: LightModel

    def __init__(self, model: LightModel, metadata: Metadata) -> None:
        super().__init__(metadata)
        self._runner = GraphRunner(model)
        self.on, self.model = self._runner.name, model

    def run(self, feed: Arrays, out: Mapping[str, Buffer], profile: int = 0) -> dict[str, np.ndarray]:
        return deliver(self._runner.run(feed), out)


class OnnxRuntime(Backend):
    """With no `device`, or where CUDA does not work, it runs on the CPU. There, half precision is computed in fp32."""

    ran = "graph"

    def __init__(
        self, model: LightModel, metadata: Metadata, device: int | None = 0, threads: int | None = None
    ) -> None:
        import onnxruntime

        super().__init__(metadata)
        inputs, outputs = [info.name for info in model.inputs], [info.name for info in model.proto.graph.output]
        require_in_graph(metadata.interface, inputs, outputs)
        self._types = {tensor.name: np.dtype(tensor.dtype) for tensor in metadata.interface.outputs}
        self._widens, self._threads = False, threads
        self._keeps_quantizers = bool(metadata.quantize) or uses_fp8(model)
        self._one_core_session, self._lock, self._this_thread = None, threading.Lock(), threading.local()
        if device is not None and gpu_arch(device) and _CUDA in onnxruntime.get_available_providers():
            onnxruntime.preload_dlls()
            on_gpu = _CUDA, {"device_id": device, "use_tf32": 0}  # TF32 has the 10 bits of fp16
            self._open(model.weights_as_inputs(), model.detached().weights, [on_gpu, _CPU])
            if _CUDA in self._session.get_providers():
                self.device, self.on = device, f"ONNX Runtime on sm_{gpu_arch(device)}"
                return
        self.on, light = "ONNX Runtime on the CPU", model.weights_as_inputs()
        self._widens = can_emulate(light)
        weights = {name: widened(value) if self._widens else value for name, value in model.detached().weights.items()}
        light = in_fp32(light, rounds=False) if self._widens else light
        is_fp32 = self._widens or metadata.precision == "fp32"
        if is_fp32 and (products := self._use_cpu_bodies(light, weights)):
            self.on += f", INT8 as {products}"
        self._open(light, weights, [_CPU])
        if sum(value.nbytes for value in weights.values()) <= _SMALL_MODEL:
            self.jobs_at_once = threads or usable_cores()

    def _use_cpu_bodies(self, model: onnx.ModelProto, weights: Arrays) -> str | None:
        return use_cpu_bodies(model, weights)

    def _open(self, light: onnx.ModelProto, weights: Arrays, providers: list[Any]) -> None:
        """Pass the weights as in-memory initializers, which ONNX Runtime can prepack without serializing."""
        from onnxruntime import OrtValue

        inputs, self._weights = list(light.graph.input), {}
        del light.graph.input[:]
        used = {name for node in all_nodes(light.graph.node) for name in node.input}
        used.update(info.name for info in light.graph.output)
        for info in inputs:
            if (value := weights.get(info.name)) is None:
                light.graph.input.append(info)
                continue
            if info.name not in used:  # it would drop the initializer, and then fail to find it
                continue
            code = info.type.tensor_type.elem_type
            tensor = light.graph.initializer.add(name=info.name, data_type=code, dims=value.shape)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            tensor.external_data.add(key="location", value="in-memory")
            # It ignores strides, and does not know NumPy's name for bf16.
            plain = np.ascontiguousarray(value).view(f"u{value.itemsize}")
            self._weights[info.name] = OrtValue.ortvalue_from_numpy_with_onnx_type(plain, code)
        self._light = light
        self._session = self._new_session(providers, self._threads)

    def _new_session(self, providers: list[Any], threads: int | None) -> Any:
        from onnxruntime import GraphOptimizationLevel

        options = session_options(threads)
        # Its SkipLayerNormalization takes six times as long on a CPU as the Add and the norm that it would replace.
        options.add_session_config_entry("optimization.disable_specified_optimizers", "SkipLayerNormFusion")
        if self._keeps_quantizers:  # its rewrites of Q/DQ change results: 1.32 drops a Relu before an FP8 quantizer
            options.graph_optimization_level = GraphOptimizationLevel.ORT_ENABLE_BASIC
            options.add_session_config_entry("session.disable_quant_qdq", "1")
        options.add_external_initializers(list(self._weights), list(self._weights.values()))
        return onnxruntime_session(self._light, options, providers)

    def map(
        self, work: Callable[[Job], Arrays], jobs: Sequence[Job], side_by_side: bool
    ) -> Generator[Arrays, None, None]:
        """Side by side, jobs get a core each. Attention and the small ops do not spread well over several."""
        if not side_by_side:
            yield from map(work, jobs)
            return
        with self._lock:
            self._one_core_session = self._one_core_session or self._new_session([_CPU], threads=1)
        with ThreadPoolExecutor(self.jobs_at_once, initializer=self._keep_to_one_core) as pool:
            yield from pool.map(work, jobs)

    def _session_of_this_thread(self) -> Any:
        return getattr(self._this_thread, "session", self._session)

    def _keep_to_one_core(self) -> None:
        self._this_thread.session = self._one_core_session

    def run(self, feed: Arrays, out: Mapping[str, Buffer], profile: int = 0) -> dict[str, np.ndarray]:
        session = self._session_of_this_thread()
        feed = {name: widened(value) if self._widens else value for name, value in feed.items()}
        bound = {name: buffer for name, buffer in out.items() if not (self._widens and buffer.layout.itemsize == 2)}
        others = [name for name in self._types if name not in bound]
        try:
            found = self._run_bound(feed, bound, others) if bound else session.run(others, feed)
        except Exception as error:  # its exceptions share no base class
            raise RunFailed(one_line(error)) from None
        results = {
            n: value.astype(self._types[n], copy=False) if self._widens else value for n, value in zip(others, found)
        }
        return deliver(results, {name: buffer for name, buffer in out.items() if name not in bound})

    def _run_bound(self, feed: Arrays, bound: Mapping[str, Buffer], others: list[str]) -> list[np.ndarray]:
        session: Any = self._session
        binding = session.io_binding()
        for name, value in feed.items():
            binding.bind_cpu_input(name, value)
        for name in others:
            binding.bind_output(name)
        for name, buffer in bound.items():
            place = ("cpu", 0) if buffer.device is None else ("cuda", buffer.device)
            code = helper.np_dtype_to_tensor_dtype(buffer.layout.dtype)
            binding.bind_output(name, *place, code, buffer.layout.shape, buffer.address)
        binding.synchronize_inputs()
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        return [value.numpy() for value in binding.get_outputs()[: len(others)]]
