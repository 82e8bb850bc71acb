"""`embed` beside sentence-transformers on the CPU: python -m benchmarks.text ONNX_PYTHON [MODEL]

ONNX_PYTHON is an interpreter that has `sentence-transformers[onnx]`. The PyTorch backend runs in this one.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import trtfuse

TEXTS, MEDIAN, SIGMA = 1000, 40, 0.7
CALL_SIZES = {"one call": TEXTS, "calls of 16": 16}
RUNS = 3

Calls = list[list[str]]
Contender = Callable[[Calls], tuple[float, np.ndarray]]  # gives the seconds and the vectors


def draw_texts(model: str) -> list[str]:
    """Words of one token each, so that the lengths in tokens are the drawn ones."""
    tokenizer, rng = Tokenizer.from_file(hf_hub_download(model, "tokenizer.json")), np.random.default_rng(0)
    words = sorted(word for word in tokenizer.get_vocab() if word.isascii() and word.isalpha())
    special = tokenizer.num_special_tokens_to_add(is_pair=False)
    lengths = rng.lognormal(np.log(MEDIAN), SIGMA, TEXTS).round().astype(int) - special
    return [" ".join(rng.choice(words, max(1, length))) for length in lengths]


def ours(model: str) -> Contender:
    session = trtfuse.load(trtfuse.optimize(model, varlen="packed", pooling="auto"))
    print(f"trtfuse runs in {session.runs_on}")

    def run(calls: Calls) -> tuple[float, np.ndarray]:
        start = time.perf_counter()
        found = [session.embed(texts) for texts in calls]
        return time.perf_counter() - start, np.concatenate(found)

    return run


def peer(python: str, model: str, backend: str, folder: str) -> Contender:
    vectors, pipe = Path(folder, f"{backend}.npy"), subprocess.PIPE
    command = [python, Path(__file__).with_name("peer.py"), model, backend, vectors]
    child = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)
    if not (version := child.stdout.readline().strip()):
        raise SystemExit(f"{python} cannot run sentence-transformers with its {backend} backend")
    print(f"the {backend} backend is that of sentence-transformers {version}")

    def run(calls: Calls) -> tuple[float, np.ndarray]:
        print(json.dumps(calls), file=child.stdin, flush=True)
        return float(child.stdout.readline()), np.load(vectors)

    return run


def race(contenders: dict[str, Contender], calls: Calls) -> str:
    seconds, vectors = {name: [] for name in contenders}, {}
    for turn in range(RUNS + 1):  # the first one warms up
        for name in np.roll(list(contenders), turn):
            time.sleep(0.5)  # until the threads of the one before have stopped spinning
            took, vectors[name] = contenders[name](calls)
            seconds[name].append(took)
    rates = {name: TEXTS / np.median(own[1:]) for name, own in seconds.items()}
    gain = rates["trtfuse"] / max(rates["torch"], rates["onnx"])
    error = max(abs(found - vectors["trtfuse"]).max() for found in vectors.values())
    each = ", ".join(f"{name} {rate:.0f}" for name, rate in rates.items())
    return f"{each} texts a second; {gain:.2f}x the faster backend; they differ by {error:.1g}"


def main(onnx_python: str, model: str = "sentence-transformers/all-MiniLM-L6-v2") -> None:
    texts = draw_texts(model)
    with tempfile.TemporaryDirectory() as folder:
        contenders = {
            "torch": peer(sys.executable, model, "torch", folder),
            "onnx": peer(onnx_python, model, "onnx", folder),
            "trtfuse": ours(model),
        }
        for label, size in CALL_SIZES.items():
            calls = [texts[start : start + size] for start in range(0, TEXTS, size)]
            print(f"{label}: {race(contenders, calls)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
