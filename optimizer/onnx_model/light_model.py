"""A model whose large weights are kept outside its proto, as arrays.

ONNX's tools copy a proto at each call, and no proto over 2 GB can be serialized.
"""

import math
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from trtfuse.passes.ir.serde import all_nodes, is_weight, subgraphs

from ..errors import Error, Unsupported, one_line
from ..files import PathLike, replacing, require_writable
from .data_files import DataFiles
from .wire import serialized

MAX_FILE_BYTES = 2**31 - 2**20  # of one protobuf message
_ALIGNMENT = 4096  # of external data, so that readers can map it


@dataclass
class LightModel:
    proto: onnx.ModelProto  # its initializers that are in `weights` have a name, a type and a shape, but no data
    weights: dict[str, np.ndarray] = field(default_factory=dict)
    files: DataFiles | None = None  # that the weights may be mapped from
    empty_caches: list[str] = field(default_factory=list)  # the inputs that `with_empty_caches` took out

    @property
    def paths(self) -> list[Path]:
        return self.files.paths if self.files else []

    @property
    def inputs(self) -> list[onnx.ValueInfoProto]:
        """The true inputs. Old exporters list initializers as inputs too."""
        stored = {tensor.name for tensor in self.proto.graph.initializer}
        return [info for info in self.proto.graph.input if info.name not in stored]

    def whole(self) -> onnx.ModelProto:
        """A complete proto, with a copy of every weight."""
        self.require_unchanged()
        model = onnx.ModelProto()
        model.CopyFrom(self.proto)
        for tensor in model.graph.initializer:
            if tensor.name in self.weights:
                tensor.raw_data = self.weights[tensor.name].tobytes()
        return model

    def detached(self) -> "LightModel":
        """A copy that does not depend on mapped files, for a session that may outlive them."""
        if self.files is None:
            return self
        return LightModel(self.proto, {name: np.array(weight) for name, weight in self.weights.items()})

    def weights_as_inputs(self) -> onnx.ModelProto:
        """A valid proto in which the large weights are inputs, for ONNX's tools."""
        source = self.proto
        model = onnx.ModelProto(ir_version=max(4, source.ir_version), opset_import=source.opset_import)
        model.functions.extend(source.functions)
        model.graph.name = source.graph.name or "model"
        model.graph.input.extend(self.inputs)
        for name in ("node", "output", "value_info"):
            getattr(model.graph, name).extend(getattr(source.graph, name))
        for tensor in source.graph.initializer:
            if tensor.name in self.weights:
                model.graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
            else:
                model.graph.initializer.append(tensor)
        return model

    def save(self, path: PathLike) -> None:
        """Write the ONNX file. If the weights do not fit in it, they go to `<path>.data`."""
        self.require_unchanged()
        if self.proto.ByteSize() + sum(weight.nbytes + 32 for weight in self.weights.values()) <= MAX_FILE_BYTES:
            with replacing(path) as temporary, open(temporary, "wb") as file:
                for piece in serialized(self.proto, self.weights):
                    _write(file, piece)
            return
        data_path, model = Path(f"{path}.data"), onnx.ModelProto()
        require_writable(data_path, *self.paths)
        model.CopyFrom(self.proto)
        with replacing(path) as temporary, replacing(data_path) as data, open(data, "wb") as file:
            for tensor in model.graph.initializer:
                if (weight := self.weights.get(tensor.name)) is not None:
                    file.write(bytes(-file.tell() % _ALIGNMENT))
                    tensor.data_location = TensorProto.EXTERNAL
                    for key, value in (
                        ("location", data_path.name),
                        ("offset", file.tell()),
                        ("length", weight.nbytes),
                    ):
                        tensor.external_data.add(key=key, value=str(value))
                    _write(file, weight)
            temporary.write_bytes(model.SerializeToString())

    def require_unchanged(self) -> None:
        if self.files:
            self.files.require_unchanged()


def _write(file: BinaryIO, piece: bytes | np.ndarray) -> None:
    file.write(piece if isinstance(piece, bytes) else np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data)


def lighten(model: onnx.ModelProto, files: DataFiles | None = None) -> LightModel:
    """Separate the large weights from a copy of `model`. Its external data is read from `files`."""
    if model.graph.sparse_initializer:
        raise Unsupported("the model has sparse initializers; store them dense")
    fields = {spec.name: value for spec, value in model.ListFields() if spec.name not in ("graph", "training_info")}
    light = LightModel(onnx.ModelProto(**fields), {}, files)
    graph = light.proto.graph
    graph.name = model.graph.name
    if model.graph.doc_string:
        graph.doc_string = model.graph.doc_string
    for name in ("input", "output", "value_info"):
        getattr(graph, name).extend(getattr(model.graph, name))

    stored = [(tensor.name, tensor) for tensor in model.graph.initializer]
    for node in model.graph.node:  # some exporters keep every weight in a Constant node
        is_constant = node.op_type == "Constant" and not node.domain and len(node.attribute) == len(node.output) == 1
        if is_constant and _is_weight(node.attribute[0].t):
            stored.append((node.output[0], node.attribute[0].t))
        else:
            graph.node.append(node)
    for name, tensor in stored:
        if _is_weight(tensor):
            light.weights[name] = _array(name, tensor, files)
            graph.initializer.add(name=name, data_type=tensor.data_type, dims=tensor.dims)
        else:
            graph.initializer.append(tensor)
    for tensor in stored_tensors(light.proto, without=light.weights):
        if tensor.data_location == TensorProto.EXTERNAL:
            tensor.raw_data = bytes(_external(tensor, files))
            tensor.ClearField("data_location")
            tensor.ClearField("external_data")
        _array(tensor.name, tensor, None)  # raises if it is damaged
    return light


def stored_tensors(proto: onnx.ModelProto, without: Container[str] = ()) -> Iterator[TensorProto]:
    """Its initializers and the tensors in attributes, in functions and subgraphs too."""
    yield from (tensor for tensor in proto.graph.initializer if tensor.name not in without)
    for node in all_nodes([*proto.graph.node, *(node for function in proto.functions for node in function.node)]):
        yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))
        yield from (tensor for graph in subgraphs(node) for tensor in graph.initializer)


def _is_weight(tensor: TensorProto) -> bool:
    known = tensor.data_type in helper.get_all_tensor_dtypes()
    return known and is_weight(helper.tensor_dtype_to_np_dtype(tensor.data_type), math.prod(tensor.dims))


def _external(tensor: TensorProto, files: DataFiles | None) -> memoryview:
    if files is None:
        raise Error(f"the external data of {tensor.name!r} is not loaded; pass the model's path instead")
    return files.data_of(tensor)


def _array(name: str, tensor: TensorProto, files: DataFiles | None) -> np.ndarray:
    try:
        if min(tensor.dims, default=0) < 0:
            raise ValueError("a size is negative")
        if tensor.data_location != TensorProto.EXTERNAL:
            return numpy_helper.to_array(tensor)
        data, dtype = _external(tensor, files), helper.tensor_dtype_to_np_dtype(tensor.data_type)
        return np.frombuffer(data[: math.prod(tensor.dims) * dtype.itemsize], dtype).reshape(tensor.dims)
    except (ValueError, TypeError, KeyError, OverflowError, MemoryError) as error:
        fault = (
            f"tensor {name!r} declares shape {list(tensor.dims)}, and its data does not match ({one_line(error, 120)})"
        )
        raise Error(f"the export is at fault: {fault}; export it again") from None
