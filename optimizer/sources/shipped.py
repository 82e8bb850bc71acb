"""Find out whether the ONNX file that a checkpoint ships was made from the weights beside it.

Training saves over the weights and leaves the ONNX file as it was. An exporter renames and transposes tensors, so they
are matched by their values.
"""

import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np
import safetensors
from onnx import numpy_helper

from ..errors import Error, one_line
from ..onnx_model.light_model import LightModel

Tensors = Iterable[tuple[str, np.ndarray]]


class _Fingerprint(NamedTuple):
    """It is the same for a tensor and its transpose."""

    sizes: tuple[int, ...]  # sorted, without axes of size 1
    checksums: tuple[int, ...]  # of the sums of its bits along each axis, sorted


def other_weights(graph: LightModel, stored: Tensors) -> str | None:
    """The name of a stored tensor that the graph has other values for, or None if they agree.

    A tensor on one side alone is a constant of the graph, or a head that was not exported. Two of a like shape, one
    on each side, may be two versions of one weight.
    """
    in_graph = {_fingerprint(array) for array in _constants(graph)}
    names = {_fingerprint(array): name for name, array in stored if array.ndim and array.dtype.kind not in "iub"}
    if not in_graph & set(names):
        return next(iter(names.values()), "any weight")
    shapes = {found.sizes for found in in_graph - set(names)}
    for found, name in names.items():
        if found not in in_graph and any(_are_alike(found.sizes, shape) for shape in shapes):
            return name
    return None


def safetensors_in(path: Path) -> Iterator[tuple[str, np.ndarray]]:
    try:
        with safetensors.safe_open(path, "numpy") as stored:
            for name in stored.keys():  # noqa: SIM118  (it is no dict)
                yield name, stored.get_tensor(name)
    except (safetensors.SafetensorError, OSError, TypeError) as error:
        raise Error(f"cannot read {path}: {one_line(error, 150)}") from None


def _are_alike(one: tuple[int, ...], other: tuple[int, ...]) -> bool:
    """One size in common is enough, since a table grows with new tokens and projections may be merged."""
    return len(one) == len(other) and bool(set(one) & set(other))


def _constants(graph: LightModel) -> Iterator[np.ndarray]:
    """Those that may be weights. Integer matrices of one byte are quantized ones."""
    proto = graph.proto.graph
    small = [tensor for tensor in proto.initializer if tensor.name not in graph.weights]
    small += [a.t for node in proto.node if node.op_type == "Constant" for a in node.attribute if a.HasField("t")]
    for array in (*graph.weights.values(), *map(numpy_helper.to_array, small)):
        is_quantized = array.dtype.name in ("int8", "uint8") and array.ndim > 1
        if is_quantized or (array.ndim and array.dtype.kind not in "iubOSU"):
            yield array


def _fingerprint(array: np.ndarray) -> _Fingerprint:
    bits = np.ascontiguousarray(array, np.float32).view(np.uint32).reshape([n for n in array.shape if n != 1] or [1])
    axes = range(bits.ndim)
    sums = [bits.sum(tuple(other for other in axes if other != axis), np.uint64) for axis in axes]
    return _Fingerprint(tuple(sorted(bits.shape)), tuple(sorted(zlib.crc32(along.tobytes()) for along in sums)))
