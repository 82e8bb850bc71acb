"""Nodes from one attention to the next, by optimizer: python -m benchmarks.layer_nodes FILE ...

Prints a Markdown table. trtfuse's graph is packed. ONNX Runtime's optimizer gets every model type that might suit, and
its smallest result counts. A star marks a result whose attention is not fused; the count is then from softmax to
softmax. Nodes that compute only on shapes and masks are not counted.
"""

import contextlib
import io
import logging
import sys
import tempfile
from pathlib import Path

import onnx

import trtfuse
from benchmarks.coverage import OPTIMIZERS, Optimizer


def count(path: Path | str) -> tuple[int, bool]:
    """The nodes, and whether attention is fused."""
    nodes = onnx.load(path, load_external_data=False).graph.node
    first, second = [i for i, node in enumerate(nodes) if node.op_type == "Softmax" or "Attention" in node.op_type][:2]
    after, between = set(nodes[first].output), [nodes[first]]
    for node in nodes[first + 1 : second]:
        if after.intersection(node.input) and node.op_type != "Shape":
            after.update(node.output)
            between.append(node)
    return len(between), nodes[first].op_type != "Softmax"


def best(optimizers: list[Optimizer], source: str) -> str:
    found = []
    for optimizer in optimizers:
        with (
            tempfile.TemporaryDirectory() as folder,
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.suppress(Exception),  # a peer may raise anything
        ):
            optimizer(source, output := f"{folder}/out.onnx")
            found.append(count(output))
    if not found:
        return "fails"
    nodes, is_fused = min(found)
    return str(nodes) if is_fused else f"{nodes}*"


def main(sources: list[str]) -> None:
    logging.disable(logging.CRITICAL)
    packed = [lambda source, output: trtfuse.optimize(source, varlen="packed", verify=False).save(output)]
    optimizers = OPTIMIZERS | {"trtfuse": packed}
    print(f"| File | Source | {' | '.join(optimizers)} |\n|---|{'--:|' * (1 + len(optimizers))}")
    for source in sources:
        cells = [Path(source).stem, str(count(source)[0]), *(best(tries, source) for tries in optimizers.values())]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
