"""1,000 texts beside the `transformers` pipeline on the CPU: python -m benchmarks.tasks.race [METHOD ...]"""

import sys
import time
from collections.abc import Callable

import numpy as np

import trtfuse
from benchmarks.tasks.checkpoints import CHECKPOINTS, largest_difference, pipeline_for
from benchmarks.text.corpus import corpora
from trtfuse.timing import interleaved

TO_TUNE, ROUNDS = 128, 4
QUANTIZE = {"fp32": None, "int8": "int8"}
BATCH_SIZES = (1, 2, 4, 8, 16, 32)


def best_batch_size(pipeline: Callable[..., object], texts: list[str]) -> int:
    sizes = {str(size): lambda _, size=size: pipeline(texts, batch_size=size) for size in BATCH_SIZES}
    seconds = {size: own.sum() for size, own in interleaved(sizes, runs=1, warm_up=0).items()}
    print("  the pipeline, by batch size:", ", ".join(f"{size}: {len(texts) / s:.1f}" for size, s in seconds.items()))
    return int(min(seconds, key=seconds.get))


def race(pipeline: Callable[..., list], ours: dict[str, Callable[[list[str]], list]], texts: list[str]) -> None:
    pipeline(texts[:8])
    size = best_batch_size(pipeline, texts[:TO_TUNE])
    contenders = {"pipeline": lambda part: pipeline(part, batch_size=size), **ours}
    results, seconds = {name: [] for name in contenders}, dict.fromkeys(contenders, 0.0)
    for run in contenders.values():
        run(texts[:32])
    for number, part in enumerate(np.array_split(texts, ROUNDS)):  # turns, so that a change of load affects all alike
        for name in np.roll(list(contenders), number):
            start = time.perf_counter()
            results[name] += contenders[name](part.tolist())
            seconds[name] += time.perf_counter() - start
    for name, took in seconds.items():
        print(f"  {name}: {len(texts) / took:.1f}, {seconds['pipeline'] / took:.2f}x the pipeline at batch size {size}")
    difference = largest_difference(results["fp32"], results["pipeline"])
    print(f"  fp32 has the pipeline's results, with scores within {difference:.1e}")
    rounded, wanted = ([[one | {"score": 0} for one in own] for own in results[name]] for name in ("int8", "pipeline"))
    alike = sum(ours == theirs for ours, theirs in zip(rounded, wanted))
    print(f"  int8 has its labels and spans for {alike} texts", flush=True)


def main(method: str) -> None:
    pipeline = pipeline_for(method)
    sessions = {name: trtfuse.load(trtfuse.optimize(CHECKPOINTS[method], quantize=QUANTIZE[name])) for name in QUANTIZE}
    for kind, texts in corpora().items():
        tokens = np.mean([len(ids) for ids in pipeline.tokenizer(texts)["input_ids"]])
        print(f"{method} on {len(texts)} {kind} of {tokens:.0f} tokens on average, in texts a second")
        race(pipeline, {name: getattr(session, method) for name, session in sessions.items()}, texts)


if __name__ == "__main__":
    for chosen in sys.argv[1:] or ["classify", "entities"]:
        main(chosen)
