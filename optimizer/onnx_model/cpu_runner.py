"""Run an ONNX model on the CPU exactly as written, with half-precision tensors really rounded."""

import importlib.util
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from onnx import helper

from trtfuse.passes.ir.evaluate import evaluator
from trtfuse.passes.ir.serde import HALF_TYPES

from ..errors import RunFailed, one_line
from .cores import usable_cores
from .half_emulation import can_emulate, in_fp32, widened
from .light_model import LightModel
from .normalize import name_nodes, sort_nodes

Arrays = Mapping[str, np.ndarray]
_SMALL_INPUT = 256  # elements. After a run on so few tokens, the arena is small enough to keep.


def has_onnxruntime() -> bool:
    return importlib.util.find_spec("onnxruntime") is not None


def session_options(threads: int | None = None) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    # Left to itself, it takes one thread for each physical core of the machine, whatever the container's quota.
    if threads is not None or usable_cores() != os.cpu_count():
        options.intra_op_num_threads = threads or usable_cores()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # leave the cores free between runs
    # It would plan one block for each shape, and blocks of ever new sizes make the arena creep up for thousands of
    # runs. A plan saves only about 0.1 ms.
    options.enable_mem_pattern = False
    options.log_severity_level = 4
    return options


def onnxruntime_session(
    model: onnx.ModelProto, options: Any, providers: Sequence[Any] = ("CPUExecutionProvider",)
) -> Any:
    import onnxruntime

    name_nodes(model.graph.node)  # ONNX Runtime refuses duplicate node names
    try:
        return onnxruntime.InferenceSession(model.SerializeToString(), options, list(providers), enable_fallback=0)
    except Exception as error:  # its exceptions share no base class
        raise RunFailed(one_line(error)) from None


class GraphRunner:
    """Weights are fed as inputs, so the runtime holds no copy of them. `taps` names inner tensors to output."""

    def __init__(self, model: LightModel, taps: Sequence[str] = ()) -> None:
        light, self._weights = model.weights_as_inputs(), model.weights
        self._types = {info.name: info.type.tensor_type.elem_type for info in light.graph.output}
        light.graph.output.extend(onnx.ValueInfoProto(name=name) for name in taps if name not in self._types)
        self._types = dict.fromkeys(taps, 0) | self._types
        self.rounds = can_emulate(light)
        self.name = "ONNX Runtime" if has_onnxruntime() else "ONNX's reference evaluator"
        self.name += " on the CPU, each half-precision tensor rounded" if self.rounds else " on the CPU"
        try:
            if light.functions and (self.rounds or not has_onnxruntime()):
                light = onnx.inliner.inline_local_functions(light, convert_version=True)
            sort_nodes(light.graph)
            if self.rounds:
                light = in_fp32(light, rounds=True)
                self._weights = {name: widened(value) for name, value in self._weights.items()}
            self._session = _plain_session(light) if has_onnxruntime() else evaluator(light)
        except (RuntimeError, NotImplementedError, onnx.shape_inference.InferenceError) as error:
            raise RunFailed(one_line(error)) from None

    def run(self, feed: Arrays) -> dict[str, np.ndarray]:
        """The feed may also give a weight another value."""
        inputs = {name: widened(value) if self.rounds else value for name, value in feed.items()}
        try:
            with np.errstate(all="ignore"):
                is_large = any(value.size > _SMALL_INPUT for value in feed.values())
                options = [_give_memory_back()] if is_large and has_onnxruntime() else []
                values = self._session.run(list(self._types), {**self._weights, **inputs}, *options)
                results = dict(zip(self._types, values))
        except Exception as error:
            raise RunFailed(one_line(error)) from None
        for name, code in self._types.items():
            if code in HALF_TYPES:
                results[name] = results[name].astype(helper.tensor_dtype_to_np_dtype(code))
        return results


def _plain_session(model: onnx.ModelProto) -> Any:
    import onnxruntime

    options = session_options()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime_session(model, options)


def _give_memory_back() -> Any:
    """Run options. The arena halves the time of a long run, but would keep memory that a build may need."""
    import onnxruntime

    options = onnxruntime.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    return options
