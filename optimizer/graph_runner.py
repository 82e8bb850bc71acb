"""Run an ONNX model on the CPU, with half precision really rounded.

ONNX Runtime's CPU provider computes most fp16 nodes in fp32, which hides overflow, and has almost no bf16 kernels.
So a half model runs as an fp32 copy in which each half tensor passes through a Cast down and a Cast up.
"""

import importlib.util
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from onnx import TensorProto, helper, numpy_helper

from trtfuse.dialect import sort_nodes, split_weights
from trtfuse.passes.convert import subgraphs
from trtfuse.passes.evaluate import evaluator
from trtfuse.plugins.errors import Error, one_line

Arrays = Mapping[str, np.ndarray]
_HALF = (TensorProto.FLOAT16, TensorProto.BFLOAT16)


class RunFailed(Error):
    """The runtime refused the model or these inputs. The message is the runtime's own."""


def has_onnxruntime() -> bool:
    return importlib.util.find_spec("onnxruntime") is not None


def onnxruntime_session(model: onnx.ModelProto, provider: str = "CPUExecutionProvider", rewrite: bool = False) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    if not rewrite:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=[provider])
    except Exception as error:  # its exceptions share no base class
        raise RunFailed(one_line(error)) from None


class GraphRunner:
    """Weights are fed as inputs, so the runtime holds no copy of them."""

    def __init__(self, model: onnx.ModelProto) -> None:
        light, self._weights = split_weights(model)
        self._types = {v.name: v.type.tensor_type.elem_type for v in light.graph.output}
        self.rounds = _uses_half(light) and not any(list(subgraphs(node)) for node in light.graph.node)
        if light.functions and (self.rounds or not has_onnxruntime()):
            light = onnx.inliner.inline_local_functions(light, convert_version=True)
        sort_nodes(light.graph)
        if self.rounds:
            light = _with_rounding(light)
            self._weights = {name: _widened(value) for name, value in self._weights.items()}
        self.name = "ONNX Runtime" if has_onnxruntime() else "ONNX's reference evaluator"
        self.name += " on the CPU" + ", each half-precision tensor rounded" * self.rounds
        try:
            self._session = onnxruntime_session(light) if has_onnxruntime() else evaluator(light)
        except (RuntimeError, NotImplementedError) as error:
            raise RunFailed(one_line(error)) from None

    def run(self, feed: Arrays) -> dict[str, np.ndarray]:
        inputs = {name: _widened(value) if self.rounds else value for name, value in feed.items()}
        try:
            with np.errstate(all="ignore"):
                results = dict(zip(self._types, self._session.run(list(self._types), inputs | self._weights)))
        except Exception as error:
            raise RunFailed(one_line(error)) from None
        for name, code in self._types.items():
            if code in _HALF:
                results[name] = results[name].astype(helper.tensor_dtype_to_np_dtype(code))
        return results


def _widened(value: np.ndarray) -> np.ndarray:
    return value.astype(np.float32) if value.dtype.name in ("float16", "bfloat16") else value


def _uses_half(model: onnx.ModelProto) -> bool:
    declared = [info.type.tensor_type.elem_type for info in model.graph.input]
    casts = [a.i for node in model.graph.node for a in node.attribute if a.name == "to"]
    return any(code in _HALF for code in (*declared, *casts, *(t.data_type for t in model.graph.initializer)))


def _with_rounding(model: onnx.ModelProto) -> onnx.ModelProto:
    graph = (model := onnx.shape_inference.infer_shapes(model)).graph
    types = {info.name: info.type.tensor_type.elem_type for info in (*graph.value_info, *graph.output)}
    del graph.value_info[:]
    for info in (*graph.input, *graph.output):
        if info.type.tensor_type.elem_type in _HALF:
            info.type.tensor_type.elem_type = TensorProto.FLOAT
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    for tensor in (*graph.initializer, *(attribute.t for attribute in attributes)):
        if tensor.data_type in _HALF:
            tensor.CopyFrom(numpy_helper.from_array(_widened(numpy_helper.to_array(tensor)), tensor.name))
    for attribute in attributes:
        if attribute.name in ("to", "dtype") and attribute.i in _HALF:
            attribute.i = TensorProto.FLOAT
    rounded = onnx.GraphProto()
    for node in graph.node:
        rounded.node.append(node)
        outputs = rounded.node[-1].output
        for index, name in enumerate(node.output):
            if types.get(name) in _HALF:
                outputs[index] = f"{name}/exact"
                rounded.node.append(helper.make_node("Cast", [f"{name}/exact"], [f"{name}/half"], to=types[name]))
                rounded.node.append(helper.make_node("Cast", [f"{name}/half"], [name], to=TensorProto.FLOAT))
    del graph.node[:]
    graph.node.extend(rounded.node)
    return model
