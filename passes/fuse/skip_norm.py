"""norm(x + residual)  ->  SkipNorm(x, residual, gamma, beta)"""

import onnx_graphsurgeon as gs

from trtfuse.plugins.ops.base import Kind
from trtfuse.plugins.ops.skip_norm import SkipNorm

from ..analysis.views import View, views
from ..ir.declined import Declined, NothingToFuse
from ..ir.dims import reshape
from ..ir.graph import Graph, describe_writer, origin
from ..ir.traversal import ELEMENTWISE, NORMS, RESHAPES, kind_of, producer
from .norm_weights import norm_epsilon, norm_weights

_MAX_STEPS = 4


def fuse_skip_norm(graph: Graph) -> None:
    explained = {miss.node for miss in graph.missed}  # a norm that an earlier pass reported is not reported twice
    norms = [norm for norm in graph.nodes(*NORMS) if graph.is_activation(norm.inputs[0])]
    graph.rewrite([norm for norm in norms if origin(norm.name) not in explained], _fuse, family="SkipNorm")
    graph.rewrite([norm for norm in norms if origin(norm.name) in explained], _fuse)


def _fuse(graph: Graph, norm: gs.Node) -> None:
    weights = norm_weights(graph, norm)
    reshapes = (view for view in views(graph, norm.inputs[0]) if view.columns is None and not view.swapped)
    total = next((v for v in reshapes if graph.shape(v.base)[-1:] == weights[0].shape), View(norm.inputs[0])).base
    add = producer(total, "Add")
    if add is None:
        cause = f"its input is not a sum, but comes from {describe_writer(total)}"
        raise Declined(cause) if _follows_a_residual(graph, total) else NothingToFuse(cause)
    for term in add.inputs:
        if graph.shape(term) != graph.shape(total):
            raise NothingToFuse(f"{describe_writer(term)} is broadcast, so it is no residual")
    residual, x = sorted(add.inputs, key=_is_projected)

    keeps_sum = graph.only_reader(total) is None or graph.only_reader(norm.inputs[0]) is not norm
    op = SkipNorm(norm.op == "RMSNormalization", keeps_sum)
    normed, *kept = graph.add_fused(op, [x, residual, *weights], epsilon=norm_epsilon(norm))
    graph.replace(norm.outputs[0], reshape(graph, normed, graph.shape(norm.outputs[0])))
    if kept:
        graph.replace(total, kept[0])


def _follows_a_residual(graph: Graph, tensor: gs.Tensor) -> bool:
    """Whether a few element-wise nodes, such as a clamp, are all that lies between the tensor and a residual sum."""
    tensors = [tensor]
    for _ in range(_MAX_STEPS):
        nodes = [node for x in tensors if (node := producer(x, *ELEMENTWISE, *RESHAPES)) is not None]
        if any(node.op == "Add" and all(map(graph.is_activation, node.inputs)) for node in nodes):
            return True
        tensors = [x for node in nodes for x in node.inputs if x.name and graph.is_activation(x)]
    return False


def _is_projected(tensor: gs.Tensor) -> bool:
    node = producer(tensor)
    return node is not None and kind_of(node) is Kind.PROJECTION
