"""Replace nodes of a model with calls of functions that are written in ONNX's text syntax."""

from collections.abc import Hashable, Mapping, Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from trtfuse.plugins.ops.base import DOMAIN, OPSET

from ...onnx_model.cpu_runner import Arrays

CONTRIB = "com.microsoft"  # the domain of ONNX Runtime's own ops


class Rewriter:
    """Collects the new list of nodes, in order. `finish` puts it into the model."""

    def __init__(self, model: onnx.ModelProto, weights: Arrays) -> None:
        self._model, self._weights = model, weights
        self._initializers = {tensor.name: tensor for tensor in model.graph.initializer}
        self._nodes: list[onnx.NodeProto] = []
        self._functions: dict[str, str] = {}  # names, by signature and body
        self._by_value: dict[Hashable, str] = {}
        self._shared: dict[Hashable, dict[str, str]] = {}

    def is_stored(self, name: str) -> bool:
        return name in self._weights or name in self._initializers

    def stored(self, name: str) -> np.ndarray:
        return self._weights[name] if name in self._weights else numpy_helper.to_array(self._initializers[name])

    def first_alike(self, name: str) -> str:
        """Of the stored tensors asked about so far, the first that has this one's value."""
        value = self.stored(name)
        return self._by_value.setdefault((value.shape, value.tobytes()), name)

    def keep(self, node: onnx.NodeProto) -> None:
        self._nodes.append(node)

    def call(self, label: str, body: str, inputs: Mapping[str, str], outputs: Mapping[str, str]) -> None:
        """Add a node. `inputs` and `outputs` map the names in `body` to the graph's tensors."""
        definition = f"({', '.join(inputs)}) => ({', '.join(outputs)}) {{{body}}}"
        if definition not in self._functions:
            self._functions[definition] = f"{label}OnCpu{len(self._functions)}"
        op_type = self._functions[definition]
        self._nodes.append(helper.make_node(op_type, list(inputs.values()), list(outputs.values()), domain=DOMAIN))

    def call_once(
        self, key: Hashable, label: str, body: str, inputs: Mapping[str, str], outputs: Sequence[str]
    ) -> dict[str, str]:
        """Like `call`, for what several layers share. A later call with the same key and body gets the same tensors."""
        if (key, body) not in self._shared:
            self._shared[key, body] = {name: f"trtfuse.cpu{len(self._shared)}.{name}" for name in outputs}
            self.call(label, body, inputs, self._shared[key, body])
        return self._shared[key, body]

    def finish(self) -> None:
        if not self._functions:
            return
        model, graph = self._model, onnx.GraphProto(node=self._nodes)
        del model.graph.node[:]
        model.graph.node.extend(graph.node)
        header = f'<domain: "{DOMAIN}", opset_import: ["": {OPSET}, "{CONTRIB}": 1]>'
        for definition, name in self._functions.items():
            model.functions.append(onnx.parser.parse_function(f"{header} {name} {definition}"))
        if all(entry.domain != CONTRIB for entry in model.opset_import):
            model.opset_import.add(domain=CONTRIB, version=1)


def int_lists(**values: Sequence[int]) -> str:
    """Lines that define these constants."""
    return " ".join(f"{name} = Constant<value_ints = {list(value)}>()" for name, value in values.items())
