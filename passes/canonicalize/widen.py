"""Convert a half-precision export to fp32 inside, so that fusions see one type. Inputs and outputs keep theirs."""

import logging
from collections import Counter
from collections.abc import Sequence

import numpy as np
import onnx_graphsurgeon as gs
from onnx import TensorProto, helper, numpy_helper

from ..analysis.quantizers import has_only_symmetric_quantizers
from ..ir.graph import Graph
from ..ir.identity import IdentitySet
from ..ir.serde import CAPTURES, HALF_TYPES

logger = logging.getLogger(__name__)

_HALF = {"float16": "fp16", "bfloat16": "bf16"}
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")


def precision_of(graph: Graph) -> str:
    """The type that most of the float weights have."""
    sizes: Counter[str] = Counter({"fp32": 0})
    for tensor in _constants(graph):
        if tensor.values.dtype.name in (*_HALF, "float32"):
            sizes[_HALF.get(tensor.values.dtype.name, "fp32")] += tensor.values.size
    return sizes.most_common(1)[0][0]


def coarsest_step(graph: Graph) -> str:
    """The least precise type that the graph computes anything in. Weights that are only stored in it do not count."""
    names = {np.dtype(tensor.dtype).name for tensor in graph.inputs if tensor.dtype is not None}
    names |= {helper.tensor_dtype_to_np_dtype(node.attrs["to"]).name for node in graph.nodes("Cast")}
    names |= {t.values.dtype.name for t in _constants(graph) if any(n.op not in ("Cast", "Gather") for n in t.outputs)}
    return "bf16" if "bfloat16" in names else "fp16" if "float16" in names else "fp32"


def widen(graph: Graph, output_types: Sequence[np.dtype | None]) -> None:
    nodes = graph.nodes()
    if any(CAPTURES in node.attrs for node in nodes) or not has_only_symmetric_quantizers(graph):
        logger.debug("the source keeps its types, since a subgraph or a quantizer fixes them")
        return
    for tensor in _constants(graph):
        if tensor.values.dtype.name in _HALF:
            graph.replace(tensor, gs.Constant(tensor.name, tensor.values.astype(np.float32)))
    for node in nodes:
        for name, value in node.attrs.items():
            if name in _TYPE_ATTRIBUTES and value in HALF_TYPES:
                node.attrs[name] = TensorProto.FLOAT
            elif isinstance(value, TensorProto) and (array := numpy_helper.to_array(value)).dtype.name in _HALF:
                node.attrs[name] = numpy_helper.from_array(array.astype(np.float32))
    graph.forget_duplicates()  # or a later Cast to half precision would be taken for one of those, now to fp32
    for tensor in graph.inputs:
        if tensor.dtype is not None and np.dtype(tensor.dtype).name in _HALF:
            wide = graph.add("Cast", tensor, to=TensorProto.FLOAT)
            graph.replace(tensor, wide, keep=wide.inputs)
    for index, dtype in enumerate(output_types):
        if dtype is not None and dtype.name in _HALF:
            graph.outputs[index] = graph.cast(graph.outputs[index], dtype)


def _constants(graph: Graph) -> list[gs.Constant]:
    return list(IdentitySet(t for node in graph.nodes() for t in node.inputs if isinstance(t, gs.Constant)))
