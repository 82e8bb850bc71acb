"""Run a user's own pass, which edits a GraphSurgeon graph in place."""

import onnx_graphsurgeon as gs

from trtfuse.passes.analysis.probe_setup import probe_as
from trtfuse.passes.ir.graph import Graph
from trtfuse.passes.ir.identity import IdentitySet
from trtfuse.passes.ir.traversal import ancestors

from ..errors import Error, one_line
from ..options import UserPass


def run_user_pass(graph: Graph, user_pass: UserPass) -> Graph:
    """Returns a new Graph, since the pass may have invalidated anything that the old one has cached."""
    name, surgeon = getattr(user_pass, "__name__", repr(user_pass)), graph.surgeon()
    origins = [(tensor, graph.source_name(tensor)) for node in surgeon.nodes for tensor in node.outputs]
    try:
        returned = user_pass(surgeon)
    except Error:
        raise
    except Exception as error:
        raise Error(f"pass {name} failed: {type(error).__name__}: {one_line(error)}") from error
    surgeon = returned if isinstance(returned, gs.Graph) else surgeon
    if [t.name for t in surgeon.inputs] != [t.name for t in graph.inputs] or len(surgeon.outputs) != len(graph.outputs):
        raise Error(
            f"pass {name} changed the graph's inputs or outputs, so the result cannot be compared with the source"
        )
    nodes = ancestors(surgeon.outputs)
    known = IdentitySet(surgeon.inputs)
    for index, node in enumerate([*nodes, None]):
        for tensor in surgeon.outputs if node is None else node.inputs:
            if tensor.name and tensor not in known and not isinstance(tensor, gs.Constant):
                raise Error(f"pass {name} left {tensor.name!r} without a writer, or in a cycle")
        if node is not None:
            known.update(node.outputs)
            node.name, node.domain = node.name or f"{name}_{index}", node.domain or ""
    stale = [reader for node in nodes for tensor in (*node.inputs, *node.outputs) for reader in tensor.outputs]
    result = Graph(gs.Graph([*nodes, *stale], surgeon.inputs, surgeon.outputs), origins)
    result.missed, result.explicit_biases = graph.missed, graph.explicit_biases
    if graph.probes:
        probe_as(result, graph.signature, like=graph)
    return result
