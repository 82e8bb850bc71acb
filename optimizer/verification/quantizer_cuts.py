"""Run an fp32 graph in pieces, cut at the quantizers that it has from its source.

A value halfway between two 8-bit codes can round either way after a change in its last bit, and one code is far more
than fp32's tolerance. So each quantizer's input is compared with the source's, and then replaced by it.
"""

import onnx_graphsurgeon as gs
from onnx import TensorProto, helper

from trtfuse.passes.ir.graph import Graph

from ..compiler.emit import export_taps
from ..errors import RunFailed
from ..onnx_model.cpu_runner import Arrays, GraphRunner
from ..onnx_model.light_model import LightModel
from .tolerance import TOLERANCE, distance


def quantizer_inputs(graph: Graph, source: LightModel) -> dict[str, tuple[str, gs.Tensor]]:
    """For each quantizer, by name: its input's name in the source, and the input tensor."""
    found = {}
    written = {name for node in source.proto.graph.node for name in node.output}
    for node in graph.nodes("QuantizeLinear", "DynamicQuantizeLinear"):
        tensor = node.inputs[0]
        if (name := graph.source_name(tensor)) and name in written and graph.is_activation(tensor):
            found[node.name] = name, tensor
    return found


class CutRunner:
    """`run` raises `RunFailed` if a quantizer's input differs from the source's by more than fp32's tolerance."""

    def __init__(self, graph: Graph, source: LightModel) -> None:
        cuts = quantizer_inputs(graph, source)
        self._names = {quantizer: name for quantizer, (name, _) in cuts.items()}
        self._outputs = [info.name for info in source.proto.graph.output]
        taps = {f"{quantizer}/own": tensor for quantizer, (_, tensor) in cuts.items()}
        model = export_taps(graph, source, dict(zip(self._outputs, graph.outputs)) | taps)
        for node in model.proto.graph.node:
            if node.name in cuts:
                node.input[0] = f"{node.name}/given"
                model.proto.graph.input.append(helper.make_tensor_value_info(node.input[0], TensorProto.FLOAT, None))
        self._source = GraphRunner(source, list(dict.fromkeys(self._names.values())))
        self._result = GraphRunner(model)
        self.name = f"{self._result.name}, piece by piece between the source's quantizers"

    def run(self, feed: Arrays) -> Arrays:
        expected = self._source.run(feed)
        given = {f"{quantizer}/given": expected[name] for quantizer, name in self._names.items()}
        actual = self._result.run({**feed, **given})
        for quantizer, name in self._names.items():
            want, got = expected[name], actual[f"{quantizer}/own"]
            if want.shape != got.shape or distance(want, got).fault(TOLERANCE["fp32"]):
                raise RunFailed(f"{name!r} differs from the source's")
        return {name: actual[name] for name in self._outputs}
