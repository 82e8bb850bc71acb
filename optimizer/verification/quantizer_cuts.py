"""Run an fp32 graph in pieces, cut at the quantizers that it has from its source.

A value halfway between two 8-bit codes can round either way after a change in its last bit, and one code is far more
than fp32's tolerance. So each quantizer is given the source's input, once its own has been held to that.
"""

import onnx_graphsurgeon as gs
from onnx import TensorProto, helper

from ..compiler.pipeline import Pipeline
from ..onnx_model.cpu_runner import Arrays, GraphRunner, RunFailed
from .tolerance import distance


def quantizer_inputs(pipeline: Pipeline) -> dict[str, tuple[str, gs.Tensor]]:
    """By the quantizer's name: its input's name in the source, and the input."""
    graph, found = pipeline.graph, {}
    written = {name for node in pipeline.source.proto.graph.node for name in node.output}
    for node in graph.nodes("QuantizeLinear", "DynamicQuantizeLinear"):
        tensor = node.inputs[0]
        if (name := graph.source_name(tensor)) and name in written and graph.is_activation(tensor):
            found[node.name] = name, tensor
    return found


class CutRunner:
    """`run` raises `RunFailed` if a quantizer's input is not the source's, within fp32's tolerance."""

    def __init__(self, pipeline: Pipeline) -> None:
        cuts = quantizer_inputs(pipeline)
        self._names = {quantizer: name for quantizer, (name, _) in cuts.items()}
        self._outputs = [info.name for info in pipeline.source.proto.graph.output]
        taps = {f"{quantizer}/own": tensor for quantizer, (_, tensor) in cuts.items()}
        model = pipeline.with_taps(dict(zip(self._outputs, pipeline.graph.outputs)) | taps)
        for node in model.proto.graph.node:
            if node.name in cuts:
                node.input[0] = f"{node.name}/given"
                model.proto.graph.input.append(helper.make_tensor_value_info(node.input[0], TensorProto.FLOAT, None))
        self._source = GraphRunner(pipeline.source, list(dict.fromkeys(self._names.values())))
        self._result = GraphRunner(model)
        self.name = f"{self._result.name}, piece by piece between the source's quantizers"

    def run(self, feed: Arrays) -> Arrays:
        expected = self._source.run(feed)
        given = {f"{quantizer}/given": expected[name] for quantizer, name in self._names.items()}
        actual = self._result.run({**feed, **given})
        for quantizer, name in self._names.items():
            want, got = expected[name], actual[f"{quantizer}/own"]
            if want.shape != got.shape or distance(want, got).fault("fp32"):
                raise RunFailed(f"{name!r} differs from the source's")
        return {name: actual[name] for name in self._outputs}
