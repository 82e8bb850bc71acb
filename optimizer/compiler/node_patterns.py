"""The nodes that `keep_fp32` can name, and those that its patterns match."""

import fnmatch
from collections.abc import Collection

import onnx_graphsurgeon as gs

from trtfuse.passes.ir.graph import Graph, origin
from trtfuse.passes.ir.traversal import LAYOUTS
from trtfuse.passes.lower.precision import Policy, policy_of

from ..errors import Error


def narrowed_names(graph: Graph) -> list[str]:
    """The source's names for the nodes that half precision would convert."""
    nodes = (node for node in graph.nodes() if policy_of(node) is not Policy.FP32 and node.op not in LAYOUTS)
    names = (origin(node.name) for node in nodes if graph.is_activation(node.outputs[0]))
    return list(dict.fromkeys(names))


def nodes_matching(graph: Graph, patterns: Collection[str]) -> list[gs.Node]:
    """The nodes whose name, op type or output equals one of the patterns or matches it as a glob."""
    candidates = [node for node in graph.nodes() if graph.is_activation(node.outputs[0])]
    found = []
    for pattern in patterns:
        matches = [node for node in candidates if _matches(graph, node, pattern)]
        if not matches:
            advice = "`trtfuse explain` lists them, and * stands for any text"
            raise Error(f"keep-fp32 {pattern!r} matches no node; {advice}")
        found += matches
    return found


def shown_name(graph: Graph, tensor: gs.Tensor) -> str:
    return graph.source_name(tensor) or tensor.name


def _matches(graph: Graph, node: gs.Node, pattern: str) -> bool:
    names = (node.op, origin(node.name), *(shown_name(graph, tensor) for tensor in node.outputs))
    return any(name == pattern or fnmatch.fnmatchcase(name, pattern) for name in names)
