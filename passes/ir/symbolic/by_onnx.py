"""ONNX's own shape inference, with a name for each dynamic size. It follows a size that an op copies."""

from collections.abc import Sequence

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import helper, numpy_helper

from trtfuse.plugins.ops.base import OPSET

from ..evaluate import Operation
from ..serde import CAPTURES
from .rules import Call, Inferred
from .sizes import Size
from .values import is_concrete

_NamedShape = tuple[int | str, ...]


class _Names:
    """A name for each dynamic size of a node's inputs. Nodes that are alike get the same names."""

    def __init__(self, call: Call) -> None:
        dynamic = dict.fromkeys(size for shape in call.shapes for size in shape if not isinstance(size, int))
        self._sizes: dict[str, Size] = {f"size{number}": size for number, size in enumerate(dynamic)}
        names = {size: name for name, size in self._sizes.items()}
        self.shapes: list[_NamedShape] = [
            tuple(size if isinstance(size, int) else names[size] for size in shape) for shape in call.shapes
        ]

    def read(self, inferred: onnx.TypeProto | None) -> Inferred | None:
        if inferred is None or not inferred.tensor_type.HasField("shape"):
            return None
        dims = inferred.tensor_type.shape.dim
        return [dim.dim_value if dim.HasField("dim_value") else self._sizes.get(dim.dim_param) for dim in dims]


def node_shapes(call: Call, operation: Operation, dtypes: Sequence[str | None]) -> list[Inferred | None]:
    names, node = _Names(call), call.node
    if node.op == "If":
        return _if_shapes(call, names, dtypes)
    is_lookup = node.op.startswith(("Gather", "Scatter"))  # no value decides its shape
    data = [None if is_lookup or not place else _numbers(call, tensor) for place, tensor in enumerate(node.inputs)]
    operands = [(shape, dtype) if dtype else None for shape, dtype in zip(names.shapes, dtypes)]
    return [names.read(inferred) for inferred in operation.infer_named(operands, data)]


def _numbers(call: Call, tensor: gs.Tensor) -> np.ndarray | None:
    value = call.value_of(tensor)
    return value if is_concrete(value) else None


def _if_shapes(call: Call, names: _Names, dtypes: Sequence[str | None]) -> list[Inferred | None]:
    """Those of the branch that is always taken, or else the sizes on which both agree."""
    then, otherwise = (_branch_shapes(call, name, names, dtypes) for name in ("then_branch", "else_branch"))
    if then != otherwise and (condition := _numbers(call, call.node.inputs[0])) is not None:
        return then if condition.item() else otherwise
    return [
        None if a is None or b is None or len(a) != len(b) else [x if x == y else None for x, y in zip(a, b)]
        for a, b in zip(then, otherwise)
    ]


def _branch_shapes(call: Call, name: str, names: _Names, dtypes: Sequence[str | None]) -> list[Inferred | None]:
    node, branch = call.node, call.node.attrs[name]
    outputs = [onnx.ValueInfoProto(name=info.name) for info in branch.output]  # what it declares is no proof
    graph = helper.make_graph(branch.node, name, [], outputs, branch.initializer)
    for capture, tensor, shape, dtype in zip(
        node.attrs.get(CAPTURES, []), node.inputs[1:], names.shapes[1:], dtypes[1:]
    ):
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        graph.input.append(helper.make_tensor_value_info(capture, kind, shape))
        if isinstance(tensor, gs.Constant) and (value := _numbers(call, tensor)) is not None:
            graph.initializer.append(numpy_helper.from_array(value, capture))
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)])
    try:
        inferred = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    except onnx.shape_inference.InferenceError:  # such as for an op of another domain
        return [None] * len(outputs)
    return [names.read(info.type) for info in inferred.output]
