"""`embed` beside other CPU runtimes, in fp32 and INT8: python -m benchmarks.text.race [MODEL...]

It needs the `export` extra, `openvino` and `ctranslate2`. The models must pool by the mean and normalize.
"""

import argparse
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path

import numpy as np
import onnxruntime

import trtfuse
from benchmarks.text import cpu_peers
from benchmarks.text.corpus import paragraphs
from benchmarks.text.cpu_peers import Embed, Encoder
from trtfuse.onnx_model.cores import usable_cores

MODELS = {"sentence-transformers/all-MiniLM-L6-v2": 256, "sentence-transformers/all-mpnet-base-v2": 128}  # texts
CALLS = {"One call": None, "Calls of 16": 16, "Calls of 1": 1}  # the texts in a call. None is all of them.
TARGETS = {"fp32": (1.5, 2, 1.1), "INT8": (1.8, 2, 1)}  # times the fastest peer of that precision, for each of `CALLS`
OURS = "trtfuse"
_TURN = 32  # texts that one contender runs in small calls before the next has its turn
_PAUSE = 0.1  # seconds, until the threads of the one before have stopped spinning

Contender = tuple[str, str]  # a runtime and a precision


def contenders(model: str, folder: Path, threads: int) -> dict[Contender, Embed]:
    found: dict[Contender, Embed] = {}
    for precision, quantize in (("fp32", None), ("INT8", "int8")):
        result = trtfuse.optimize(model, quantize=quantize)
        session = trtfuse.load(result, threads=threads)
        print(f"{OURS} {precision} runs in {session.runs_on}")
        found[OURS, precision] = session.embed
    peers: dict[Contender, Callable[[], Encoder]] = {
        ("ONNX Runtime", "fp32"): lambda: cpu_peers.onnxruntime_encoder(model, folder, threads, int8=False),
        ("OpenVINO", "fp32"): lambda: cpu_peers.openvino_encoder(model, folder, threads),
        ("CTranslate2", "fp32"): lambda: cpu_peers.ctranslate2_encoder(model, folder, threads, int8=False),
        ("ONNX Runtime", "INT8"): lambda: cpu_peers.onnxruntime_encoder(model, folder, threads, int8=True),
        ("CTranslate2", "INT8"): lambda: cpu_peers.ctranslate2_encoder(model, folder, threads, int8=True),
    }
    for peer, make in peers.items():
        try:
            found[peer] = cpu_peers.embedder(make(), model, result.report.text.truncates_at)
        except cpu_peers.CannotRun as error:
            print(f"{' '.join(peer)} cannot run this model: {error}")
    return found


def race(
    embedders: Mapping[Contender, Embed], texts: Sequence[str], call_size: int | None, rounds: int
) -> tuple[dict[Contender, float], dict[Contender, np.ndarray]]:
    """Each one's texts a second, and its vectors. They take turns, and each turn counts with its median round."""
    size, turn = call_size or len(texts), _TURN if call_size else len(texts)
    turns = [texts[start : start + turn] for start in range(0, len(texts), turn)]
    names = list(embedders)
    seconds = {name: np.zeros((rounds, len(turns))) for name in names}
    for round in range(rounds):
        vectors: dict[Contender, list[np.ndarray]] = {name: [] for name in names}
        for number, some in enumerate(turns):
            names = names[1:] + names[:1]
            for name in names:
                time.sleep(_PAUSE)
                began = time.perf_counter()
                vectors[name] += [embedders[name](some[start : start + size]) for start in range(0, len(some), size)]
                seconds[name][round, number] = time.perf_counter() - began
    rates = {name: len(texts) / np.median(own, axis=0).sum() for name, own in seconds.items()}
    return rates, {name: np.concatenate(own) for name, own in vectors.items()}


def table(rates: Sequence[Mapping[Contender, float]], cosines: Mapping[Contender, float]) -> list[str]:
    """Markdown lines. `rates` has an entry for each of `CALLS`."""
    rows = [["Texts a second", *CALLS, "Cosine with fp32"], ["---", *["--:"] * (len(CALLS) + 1)]]
    for precision, targets in TARGETS.items():
        names = [name for name in cosines if name[1] == precision]
        rows += [[" ".join(name), *(f"{own[name]:.1f}" for own in rates), f"{cosines[name]:.4f}"] for name in names]
        gains = [own[OURS, precision] / max(own[name] for name in names if name[0] != OURS) for own in rates]
        cells = [f"**{gain:.2f}x** ({target:g}x)" for gain, target in zip(gains, targets)]
        rows.append([f"**{precision} against the fastest peer** (target)", *cells, ""])
    rows.append(["INT8 against our fp32", *(f"{own[OURS, 'INT8'] / own[OURS, 'fp32']:.2f}x" for own in rates), ""])
    return [f"| {' | '.join(row)} |" for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--texts", type=int)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=usable_cores())
    args = parser.parse_args()
    for model in args.models:
        texts = paragraphs(args.texts or MODELS.get(model, 128))
        with tempfile.TemporaryDirectory() as folder:
            embedders = contenders(model, Path(folder), args.threads)
            for embed in embedders.values():  # to warm up
                embed(texts[:_TURN])
                embed(texts[:1])
            rates, vectors = zip(*(race(embedders, texts, size, args.rounds) for size in CALLS.values()))
        exact = vectors[0][OURS, "fp32"]
        cosines = {name: float((vectors[0][name] * exact).sum(1).mean()) for name in embedders}
        print(f"\n{model}, {len(texts)} texts, {args.threads} threads", *table(rates, cosines), sep="\n", flush=True)
    print(f"ONNX Runtime {onnxruntime.__version__}, OpenVINO {version('openvino')}, CT2 {version('ctranslate2')}")


if __name__ == "__main__":
    main()
