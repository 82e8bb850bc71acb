"""Recognize an activation function in any spelling, by evaluating it on a grid of values."""

import functools

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from trtfuse.plugins.ops.base import OPSET
from trtfuse.plugins.ops.fully_connected import ACTIVATIONS

from ..ir.evaluate import evaluator
from ..ir.graph import Graph
from ..ir.identity import IdentitySet
from ..ir.traversal import ELEMENTWISE, ancestors, is_op, readers

# Dense near 0, where the curves bend, with some large values to expose a curve that is clipped.
_GRID = np.concatenate([np.linspace(-8, 8, 257), *(sign * np.geomspace(10, 1e4, 13) for sign in (1, -1))]).astype("f")
# A half-precision export rounds GELU's constants, which moves it by 3e-5. Its tanh form is 5e-4 away.
_TOLERANCE = 5e-5
_MAX_NODES = 32


@functools.cache
def activation_functions() -> dict[str, onnx.FunctionProto]:
    header = f'<domain: "curve", opset_import: ["": {OPSET}]> curve (z) => (out)'
    return {name: onnx.parser.parse_function(f"{header} {{{text}}}") for name, text in ACTIVATIONS.items() if name}


@functools.cache
def _curves() -> dict[str, np.ndarray]:
    with np.errstate(all="ignore"):
        return {
            name: evaluator(body).run(None, {"z": _GRID}, attributes={})[0]
            for name, body in activation_functions().items()
        }


def activation_after(graph: Graph, z: gs.Tensor) -> tuple[str, gs.Tensor] | None:
    """The name and output of the activation function of `z`, if nothing else reads `z`."""
    region, inside = [z], IdentitySet([z])
    for tensor in region:
        for node in readers(tensor):
            fresh = is_op(node, *ELEMENTWISE) and node.outputs[0] not in inside and len(region) < _MAX_NODES
            if fresh and all(t in inside or not t.name or graph.scalar(t) is not None for t in node.inputs):
                region.append(node.outputs[0])
                inside.add(node.outputs[0])
    ends = []
    for end in reversed(region[1:]):
        nodes = ancestors([end], stop=lambda tensor: tensor is z or tensor not in inside)
        inner, own = [z, *(node.outputs[0] for node in nodes[:-1])], IdentitySet(nodes)
        if any(graph.is_output(t) or any(reader not in own for reader in t.outputs) for t in inner):
            continue
        if graph.shapes(end) == graph.shapes(z) and graph.dtype(end) == graph.dtype(z) == _GRID.dtype:
            ends.append(end)
    if not ends:
        return None
    for end, found in zip(ends, graph.probes[0].evaluate(ends, [(z, _GRID)])):
        for name, curve in _curves().items():
            if np.all(abs(found.ravel() - curve) <= _TOLERANCE + 1e-6 * abs(curve)):
                return name, end
    return None
