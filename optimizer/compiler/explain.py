"""Tell a fused graph as layers, each with the source's nodes that it stands for."""

from collections import Counter
from dataclasses import dataclass, field

import onnx_graphsurgeon as gs

from trtfuse.passes.ir.declined import Missed
from trtfuse.passes.ir.graph import Graph, origin
from trtfuse.passes.ir.traversal import ancestors, producer
from trtfuse.plugins.ops.catalog import fused_op

from ..onnx_model.normalize import import_graph
from .pipeline import Pipeline


@dataclass(frozen=True)
class Node:
    name: str
    op: str
    family: str | None = None  # if it is fused


@dataclass
class Group:
    """Some nodes of the result, and those of the source that compute the same."""

    after: list[Node] = field(default_factory=list)
    before: list[Node] = field(default_factory=list)


@dataclass
class Layer:
    title: str
    groups: list[Group] = field(default_factory=list)
    missed: list[Missed] = field(default_factory=list)

    @property
    def after(self) -> list[Node]:
        return [node for group in self.groups for node in group.after]

    @property
    def before(self) -> list[Node]:
        return [node for group in self.groups for node in group.before]


def tally(nodes: list[Node]) -> str:
    return ", ".join(f"{count} {op}" for op, count in Counter(node.op for node in nodes).most_common())


def layers_of(pipeline: Pipeline) -> list[Layer]:
    """After `fuse`. Nodes of the result that compute only on shapes and masks are left out."""
    graph, source = pipeline.graph, import_graph(pipeline.source)
    tensors = {tensor.name: tensor for node in source.nodes for tensor in node.outputs}
    nodes = [node for node in graph.nodes() if graph.is_activation(node.outputs[0])]
    titles, layers, told = _titles(graph, nodes), dict[str, Layer](), set()
    open_groups: dict[str, Group] = {}
    for node in nodes:
        layer = layers.setdefault(titles[id(node)], Layer(titles[id(node)]))
        op = fused_op(node.domain, node.op)
        group = open_groups.pop(layer.title, None) or _next_group(layer, is_fused=op is not None)
        group.after.append(Node(origin(node.name), node.op, op.family if op else None))
        ends = [tensors[name] for tensor in node.outputs if (name := graph.source_name(tensor)) in tensors]
        for old in ancestors(ends, stop=lambda tensor: id(tensor.inputs[0]) in told):
            told.add(id(old))
            group.before += [Node(old.name, old.op)] * (old.op != "Constant")
        if not ends:  # a merged projection, for one, has no tensor of the source's
            open_groups[layer.title] = group
    result = list(layers.values()) or [Layer("Model")]
    homes = {node.name: layer for layer in result for node in (*layer.before, *layer.after)}
    for miss in dict.fromkeys(graph.missed):
        homes.get(miss.node, result[-1]).missed.append(miss)
    return result


def _next_group(layer: Layer, is_fused: bool) -> Group:
    """A run of unfused nodes is one group."""
    if is_fused or not layer.groups or any(node.family for node in layer.groups[-1].after):
        layer.groups.append(Group())
    return layer.groups[-1]


def _titles(graph: Graph, nodes: list[gs.Node]) -> dict[int, str]:
    """A layer starts at the projections into an attention block, fused or missed."""
    missed = {miss.node for miss in graph.missed if miss.family == "FusedAttention"}
    depths: dict[int, int] = {}
    for node in nodes:
        depth = max((depths.get(id(writer), 0) for tensor in node.inputs for writer in tensor.inputs), default=0)
        is_missed = node.op.endswith(("Softmax", "Attention")) and origin(node.name) in missed
        depths[id(node)] = depth
        depths[id(node)] += node.op.startswith("FusedAttention") or is_missed
        if depths[id(node)] > depth or node.op == "MatMul":  # the second product brings V's projection
            for earlier in _projections_into(node):
                if depths.get(id(earlier)) == depths[id(node)] - 1:
                    depths[id(earlier)] += 1
    last = max(depths.values(), default=0)
    if not last:
        return dict.fromkeys(depths, "Model")
    titles = {key: f"Layer {depth}" if depth else "Embedding" for key, depth in depths.items()}
    norms = [node.outputs[0] for node in nodes if node.op.startswith("SkipNorm") and depths[id(node)] == last]
    body = set(map(id, ancestors(norms)))
    return {
        key: "Head" if norms and depths[key] == last and key not in body else title for key, title in titles.items()
    }


def _projections_into(attention: gs.Node) -> list[gs.Node]:
    found, stack = {}, list(attention.inputs)
    while stack:
        node = producer(stack.pop())
        if node is not None and id(node) not in found and "Norm" not in node.op:
            found[id(node)] = node
            is_projection = node.op.startswith(("FullyConnected", "MatMulInteger"))
            stack += [] if is_projection else node.inputs
    return list(found.values())
