"""Packed reference models against their sources on real text: python -m benchmarks.accuracy FOLDER [NAME ...]

FOLDER holds NAME.onnx as `python -m trtfuse.models NAME` writes it. Half precision is really rounded.
"""

import sys
from pathlib import Path

from tests.support.sentences import measure
from trtfuse.models import MODELS


def main(folder: Path, names: list[str]) -> None:
    for name in names or ["minilm", "bert-base", "roberta-base", "mpnet", "flan-t5-base", "modernbert", "smollm2"]:
        for precision in ("fp32", "fp16", "bf16"):
            found = measure(MODELS[name], folder / f"{name}.onnx", precision)
            print(f"{name:13} {precision}", ", ".join(f"{key} {value:.6g}" for key, value in found.items()), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
