"""Make a graph fail past its longest length, where a rewrite is only known to hold up to there.

`trtfuse.load` and an engine's profile refuse such inputs anyway. This is for a fused file in stock ONNX Runtime.
"""

from ..ir.graph import Graph
from ..ir.packing import MAX_SEQLEN

_SCOPE = "sequence_is_longer_than_the_model_was_optimized_for"  # ONNX Runtime's error shows the node's name


def is_guarded(graph: Graph) -> bool:
    return any(reader.name.startswith(_SCOPE) for tensor in graph.inputs for reader in tensor.outputs)


def guard_lengths(graph: Graph) -> None:
    """input  ->  Reshape(input, Min(its shape, the limits)), which is the identity or an error."""
    signature = graph.signature
    if graph.packing:
        limits = {MAX_SEQLEN: [signature.longest]}
    else:
        limits = {
            spec.name: [None if isinstance(dim, int) else signature.limit(dim) for dim in spec.dims]
            for spec in signature.inputs
        }
    for name, sizes in limits.items():
        tensor, graph.scope = graph.input(name), _SCOPE
        if any(sizes) and tensor.outputs and not any(reader.name.startswith(_SCOPE) for reader in tensor.outputs):
            shape = graph.add("Shape", tensor, start=0, end=len(sizes))
            allowed = graph.add("Min", shape, [size or 2**31 - 1 for size in sizes])
            checked = graph.add("Reshape", tensor, allowed)
            graph.replace(tensor, checked, keep=[*shape.inputs, *checked.inputs])
