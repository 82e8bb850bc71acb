"""How many exports each optimizer fuses all attention in, correctly: python -m benchmarks.coverage FOLDER

FOLDER holds ONNX files named FAMILY__EXPORTER__*.onnx, and a manifest.json that gives each `file` the attention
blocks that it has, as `at_least.FusedAttention`. Prints a Markdown table. ONNX Runtime's optimizer gets every model
type that might suit, and its best result counts.
"""

import contextlib
import functools
import io
import json
import logging
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import trtfuse
from benchmarks.peers import onnxruntime_optimizer, onnxscript_optimizer
from trtfuse.compiler.fuse import fuse
from trtfuse.compiler.stages import Fused
from trtfuse.formats.metadata import Metadata
from trtfuse.formats.profiles import ProfileSpec
from trtfuse.onnx_model.cpu_runner import GraphRunner
from trtfuse.onnx_model.read import read_model
from trtfuse.options import Settings
from trtfuse.passes.ir.assumptions import Assumptions
from trtfuse.sources.bundle import Bundle
from trtfuse.verification.compare import Subject, verify_result
from trtfuse.verification.reference import Reference

Optimizer = Callable[[str, str], None]
_MODEL_TYPES = ("bert", "bert_tf", "bert_keras", "gpt2", "t5", "vit")
OPTIMIZERS: dict[str, list[Optimizer]] = {
    "trtfuse": [lambda source, output: trtfuse.optimize(source, verify=False).save(output)],
    "ONNX Runtime": [functools.partial(onnxruntime_optimizer, model_type=kind) for kind in _MODEL_TYPES],
    "onnxscript": [onnxscript_optimizer],
}


def fuses(optimizer: Optimizer, fused: Fused, path: Path, blocks: int) -> bool:
    """Whether the result has an attention node for each block and, under right padding, the source's outputs."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        try:
            optimizer(str(path), output := f"{folder}/out.onnx")
            model = read_model(output)
            if sum("Attention" in node.op_type for node in model.proto.graph.node) < blocks:
                return False
            source, paddings = fused.source, fused.interface.paddings

            def is_right_padded(feed: dict) -> bool:
                return not any(((real := p.real(feed[p.input]))[:, 1:] > real[:, :-1]).any() for p in paddings)

            run = GraphRunner(model).run
            binary = Assumptions(binary_masks=[padding.input for padding in paddings])
            metadata = Metadata.of_source(source.precision, replace(fused.interface, assumes=binary))
            profiles = ProfileSpec(Settings()).ranges_to_verify(fused.interface)
            subject = Subject(
                run=run, ran="graph", on="", metadata=metadata, profiles=profiles, is_slow=True, takes=is_right_padded
            )
            return bool(verify_result(Reference(source), subject))
        except Exception:  # a peer may raise anything
            return False


def main(folder: Path) -> None:
    logging.disable(logging.CRITICAL)
    table: dict[str, Counter[str]] = defaultdict(Counter)
    for case in json.loads((folder / "manifest.json").read_text()):
        if blocks := case["at_least"].get("FusedAttention"):
            path = folder / case["file"]
            fused = fuse(Bundle(read_model(path)), Settings())
            passed = [
                name for name, tries in OPTIMIZERS.items() if any(fuses(one, fused, path, blocks) for one in tries)
            ]
            for row in (path.name.split("__")[1], "all"):
                table[row].update(["Files", *passed])
    columns = ["Files", *OPTIMIZERS]
    print(f"| Exporter | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for row in sorted(table, key=lambda row: (row == "all", -table[row]["Files"])):
        print(f"| {row} | {' | '.join(str(table[row][column]) for column in columns)} |")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
