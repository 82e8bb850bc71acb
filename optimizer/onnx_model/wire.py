"""Read and write an ONNX file without copying its weights, by working directly on protobuf's wire format."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message

_BYTES = 2  # the wire type of strings and messages
_FIXED = {1: 8, 5: 4}
_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9
# By message: the fields that lead to the tensors of the main graph.
_PATHS = {"model": {_GRAPH: "graph"}, "graph": {1: "node", _INITIALIZER: "tensor"}, "node": {5: "attribute"}}
_PATHS |= {"attribute": {5: "tensor"}, "tensor": {}}
_WORTH_A_LOOK = 4096  # bytes
IN_THE_MODEL = "trtfuse:model"  # the location of data that was left in the model's own file


def parse_lightly(data: Any) -> onnx.ModelProto:
    """Parse a model. Each large tensor's data stays in `data`, as external data at IN_THE_MODEL."""
    try:
        return onnx.ModelProto.FromString(_lighten(data, 0, len(data), "model"))
    except IndexError:
        raise DecodeError("cut short") from None


def _lighten(data: Any, start: int, end: int, message: str) -> bytes:
    parts, kept = [], start
    while start < end:
        field_start = start
        tag, start = _read_varint(data, start)
        if tag & 7 in _FIXED:
            start += _FIXED[tag & 7]
            continue
        if tag & 7 not in (0, _BYTES) or not tag >> 3:
            raise DecodeError("no such field")
        size, start = _read_varint(data, start)
        if tag & 7 != _BYTES:
            continue
        body, start = start, start + size
        if start > end:
            raise DecodeError("cut short")
        if size > _WORTH_A_LOOK and (message, tag >> 3) == ("tensor", _RAW_DATA):
            place = onnx.TensorProto(data_location=onnx.TensorProto.EXTERNAL)
            for key, value in (("location", IN_THE_MODEL), ("offset", body), ("length", size)):
                place.external_data.add(key=key, value=str(value))
            parts, kept = [data[kept:field_start], data[start:end], place.SerializeToString()], end
            break
        if size > _WORTH_A_LOOK and tag >> 3 in _PATHS[message]:
            inner = _lighten(data, body, start, _PATHS[message][tag >> 3])
            parts += [data[kept:field_start], _header(tag >> 3, len(inner)), inner]
            kept = start
    return b"".join([*parts, data[kept:end]])


def serialized(model: onnx.ModelProto, weights: Mapping[str, np.ndarray]) -> Iterator[bytes | np.ndarray]:
    """Yield the file in pieces, with each initializer that `weights` names holding that array."""
    graph_head, graph_tail = _around(model.graph, _INITIALIZER)
    pieces: list[bytes | np.ndarray] = [graph_head]
    for tensor in model.graph.initializer:
        head, weight = tensor.SerializeToString(), weights.get(tensor.name)
        if weight is None:
            pieces.append(_header(_INITIALIZER, len(head)) + head)
        else:
            head += _header(_RAW_DATA, weight.nbytes)
            pieces += [_header(_INITIALIZER, len(head) + weight.nbytes) + head, weight]
    pieces.append(graph_tail)
    size = sum(len(piece) if isinstance(piece, bytes) else piece.nbytes for piece in pieces)
    model_head, model_tail = _around(model, _GRAPH)
    yield from (model_head, _header(_GRAPH, size), *pieces, model_tail)


def _around(message: Message, number: int) -> tuple[bytes, bytes]:
    """Serialize the fields before the one with this number, and those after it."""
    fields = message.ListFields()
    before = {field.name: value for field, value in fields if field.number < number}
    after = {field.name: value for field, value in fields if field.number > number}
    return type(message)(**before).SerializeToString(), type(message)(**after).SerializeToString()


def _header(number: int, size: int) -> bytes:
    return _varint(number << 3 | _BYTES) + _varint(size)


def _varint(value: int) -> bytes:
    digits = [value >> shift & 127 for shift in range(0, max(1, value.bit_length()), 7)]
    return bytes([*(digit | 128 for digit in digits[:-1]), digits[-1]])


def _read_varint(data: Any, start: int) -> tuple[int, int]:
    value = 0
    for count in range(10):
        byte = data[start + count]
        value |= (byte & 127) << 7 * count
        if byte < 128:
            return value, start + count + 1
    raise DecodeError("a varint is too long")
