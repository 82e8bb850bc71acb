"""Choose what stays in fp32, by the user's patterns and by measured ranges, and convert the rest to half precision."""

import fnmatch
import logging
from collections.abc import Collection

import onnx_graphsurgeon as gs

from trtfuse.passes.ir.graph import Graph, origin
from trtfuse.passes.ir.identity import IdentitySet
from trtfuse.passes.ir.signature import LONGEST_RUN
from trtfuse.passes.ir.traversal import LAYOUTS
from trtfuse.passes.lower.precision import Policy, policy_of, set_precision

from ..errors import Error
from ..formats.report import KeptWide
from ..onnx_model.cpu_runner import RunFailed
from .fp16_overflow import too_large
from .stages import Peaks, Source

logger = logging.getLogger(__name__)


def narrow_graph(
    graph: Graph, source: Source, precision: str, keep_fp32: Collection[str], peaks: Peaks | None = None
) -> tuple[list[KeptWide], Peaks]:
    """Returns the tensors that stay in fp32, and the ranges."""
    kept_nodes = list(IdentitySet(node for pattern in keep_fp32 for node in _matching(graph, pattern)))
    if peaks is None:
        peaks = _measure(graph, source) if precision == "fp16" else Peaks({}, None)  # bf16 has fp32's range
    tensors = (*graph.inputs, *(tensor for node in graph.nodes() for tensor in node.outputs))
    large = [tensor for tensor in tensors if tensor.name in peaks.too_large]
    kept = [KeptWide(_name(graph, x), peaks.too_large[x.name]) for x in large if graph.is_activation(x)]
    kept += [KeptWide(_name(graph, node.outputs[0]), None) for node in kept_nodes]
    set_precision(graph, precision, large, kept_nodes)
    return kept, peaks


def narrowed_names(graph: Graph) -> list[str]:
    """The source's names for the nodes that half precision would convert, as `keep_fp32` takes them."""
    nodes = (node for node in graph.nodes() if policy_of(node) is not Policy.FP32 and node.op not in LAYOUTS)
    names = (origin(node.name) for node in nodes if graph.is_activation(node.outputs[0]))
    return list(dict.fromkeys(names))


def names_matching(graph: Graph, patterns: Collection[str]) -> list[str]:
    """The source's names for the nodes that the `keep_fp32` patterns match."""
    return [origin(node.name) for pattern in patterns for node in _matching(graph, pattern)]


def _measure(graph: Graph, source: Source) -> Peaks:
    signature, packing = source.signature, graph.packing
    sizes = [(8, max(19, source.shortest)), (1, min(signature.longest or 1, LONGEST_RUN))]
    feeds = [signature.feed(signature.sizes(batch, seq), "right", seed=100) for batch, seq in sizes]
    sentences = source.sentences if source.shortest <= 16 else []  # else the source takes only certain lengths
    feeds += [*sentences, *source.samples]
    try:
        large = too_large(graph, source.model, map(packing.pack, feeds) if packing else feeds)
    except RunFailed as error:  # as with a custom op. The report says that nothing was measured.
        logger.debug("ranges were not measured, since the graph does not run: %s", error)
        return Peaks({}, None)
    peaks = {tensor.name: peak for tensor, peak in large}
    kinds = {"generated inputs": True, "built-in sentences": sentences, "the samples": source.samples}
    return Peaks(peaks, " and ".join(kind for kind, is_used in kinds.items() if is_used))


def _name(graph: Graph, tensor: gs.Tensor) -> str:
    return graph.source_name(tensor) or tensor.name


def _matching(graph: Graph, pattern: str) -> list[gs.Node]:
    """The nodes whose name, op type or output equals `pattern` or matches it as a glob."""

    def matches(node: gs.Node) -> bool:
        names = (node.op, origin(node.name), *(_name(graph, tensor) for tensor in node.outputs))
        return any(name == pattern or fnmatch.fnmatchcase(name, pattern) for name in names)

    if found := [node for node in graph.nodes() if graph.is_activation(node.outputs[0]) and matches(node)]:
        return found
    raise Error(f"keep-fp32 {pattern!r} matches no node; `trtfuse explain` lists them, and * stands for any text")
