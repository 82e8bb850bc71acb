"""Recognize an activation function in any spelling, by evaluating it on a grid of values.

A grid identifies a smooth curve, and would miss a step, a bump or a clamp between its points. So the spelling may bend
only near 0, where the grid is dense: it branches only on the sign of its input, each curve in it is centred on 0, and
it divides only by what comes from a curve.
"""

import functools
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from trtfuse.plugins.ops.base import OPSET
from trtfuse.plugins.ops.fully_connected import ACTIVATIONS

from ..ir.evaluate import evaluator
from ..ir.graph import Graph
from ..ir.identity import IdentityMap, IdentitySet
from ..ir.traversal import is_op, readers

# Dense where the curves bend, with tiny values and 0 itself, since a division may follow.
_MAGNITUDES = np.concatenate(
    [np.geomspace(1e-30, 1e-2, 15), np.linspace(1 / 16, 8, 128), np.geomspace(10, 1e4, 25), np.geomspace(1e5, 1e37, 17)]
)
_GRID = np.concatenate([-_MAGNITUDES, [0], _MAGNITUDES]).astype(np.float32)
# A half-precision export rounds GELU's constants, which moves it by 3e-5. Its tanh form is 5e-4 away.
_TOLERANCE = 5e-5 * np.minimum(1, 4 * abs(_GRID))
_MAX_NODES = 32
_MAX_STAGES = 5  # `2 * sigmoid(2 * z) - 1` has four. The limit keeps a long chain of nodes cheap.

_ARITHMETIC = ("Add", "Div", "Identity", "Mul", "Neg", "Pow", "Reciprocal", "Sub", "Sum")
_CURVES = ("Erf", "Exp", "Gelu", "Sigmoid", "Tanh")
_BY_SIGN = ("Abs", "Clip", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Max", "Min", "Relu", "Sign")
_BY_CONDITION = ("Cast", "Not", "Where")  # on the result of such a comparison
_CURVED = (*_CURVES, *_BY_SIGN)  # every known activation needs one of these


@functools.cache
def activation_functions() -> dict[str, onnx.FunctionProto]:
    header = f'<domain: "curve", opset_import: ["": {OPSET}]> curve (z) => (out)'
    return {name: onnx.parser.parse_function(f"{header} {{{text}}}") for name, text in ACTIVATIONS.items() if name}


@functools.cache
def _curves() -> tuple[list[str], np.ndarray]:
    functions = activation_functions()
    with np.errstate(all="ignore"):
        curves = [evaluator(body).run(None, {"z": _GRID}, attributes={})[0] for body in functions.values()]
    return list(functions), np.array(curves)


def activation_after(graph: Graph, z: gs.Tensor) -> tuple[str, gs.Tensor] | None:
    """The name and output of the activation function of `z`, if nothing else reads `z`."""
    nodes, ends = _function_of(graph, z)
    if not ends or not any(node.op in _CURVED for node in nodes) or graph.dtype(z) != _GRID.dtype:
        return None
    values, (names, curves), found = IdentityMap([(z, _GRID)]), _curves(), None
    is_curved, uncurved = False, IdentitySet([z])  # the tensors that `z` reaches past every curve
    for node in nodes:
        arrays = [values[x] if x in values else graph.fixed(x) if x.name else None for x in node.inputs]
        if _may_bend_elsewhere(node, arrays, uncurved):
            break
        if node.op not in _CURVES and any(x in uncurved for x in node.inputs):
            uncurved.update(node.outputs)
        (output,), (result,) = node.outputs, graph.operations.of(node).run(arrays)
        values[output] = result
        is_curved = is_curved or node.op in _CURVED
        if is_curved and any(output is end for end in ends):
            is_same = np.all(abs(result.ravel() - curves) <= _TOLERANCE + 1e-6 * abs(curves), axis=1)
            if is_same.any() and graph.shape(output) == graph.shape(z) and result.dtype == _GRID.dtype:
                found = names[is_same.argmax()], output
    return found


def _may_bend_elsewhere(node: gs.Node, arrays: list[Any], uncurved: IdentitySet[gs.Tensor]) -> bool:
    """Whether the node could give the function a feature away from 0. `arrays` are its inputs on the grid."""
    if node.op in _CURVES:  # its argument must grow as z does, or as the cubic in GELU's tanh form
        argument, z = abs(arrays[0].ravel().astype(np.float64)), abs(_GRID.astype(np.float64))
        return not np.all((argument >= z / 4) & ((argument <= 4 * (z + z**3)) | (z > 1e12)))
    if node.op == "Pow":
        exponent = arrays[1].item() if arrays[1].size == 1 else None
        return exponent not in ((1, 2, 3) if node.inputs[0] in uncurved else (-1, 1, 2, 3))
    return node.op in ("Div", "Reciprocal") and node.inputs[-1] in uncurved


def _function_of(graph: Graph, z: gs.Tensor) -> tuple[list[gs.Node], list[gs.Tensor]]:
    """The nodes that compute on `z` and scalars alone, in order, and the tensors that all the earlier ones lead to."""
    nodes: list[gs.Node] = []
    ends: list[gs.Tensor] = []
    unread = IdentityMap([(z, _readings(graph, z))])  # of each tensor so far, the readings that no node here does
    region, still_read = [z], 1
    for tensor in region:
        for node in readers(tensor) if len(ends) < _MAX_STAGES else ():
            if len(nodes) < _MAX_NODES and node.outputs[0] not in unread and _is_part(graph, node, z, unread):
                for read in (x for x in node.inputs if x in unread):
                    unread[read] -= 1
                    still_read -= not unread[read]
                nodes.append(node)
                region.append(node.outputs[0])
                unread[node.outputs[0]] = _readings(graph, node.outputs[0])
                still_read += 1
                if still_read == 1:
                    ends.append(node.outputs[0])
    return nodes, ends


def _readings(graph: Graph, tensor: gs.Tensor) -> int:
    return len(tensor.outputs) + graph.is_output(tensor)


def _is_part(graph: Graph, node: gs.Node, z: gs.Tensor, inside: IdentityMap[gs.Tensor, int]) -> bool:
    if not is_op(node, *_ARITHMETIC, *_CURVES, *_BY_SIGN, *_BY_CONDITION):
        return False
    if node.op in _BY_CONDITION and graph.dtype(node.inputs[0]).kind != "b":
        return False
    scalars = [graph.scalar(x) for x in node.inputs if x.name and x not in inside]
    if node.op in _BY_SIGN:
        return all(x is z for x in node.inputs if x in inside) and all(scalar == 0 for scalar in scalars)
    return None not in scalars
