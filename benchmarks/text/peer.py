"""sentence-transformers in a process of its own: PYTHON benchmarks/text/peer.py MODEL BACKEND VECTORS.npy

Each line of stdin is a JSON list of calls, and each call a list of texts. It answers with the seconds that they took.
It imports nothing of trtfuse, since the ONNX backend needs releases of other packages that trtfuse cannot have.
"""

import json
import sys
import time

import numpy as np
import sentence_transformers


def main(name: str, backend: str, vectors: str) -> None:
    answers, sys.stdout = sys.stdout, sys.stderr
    model = sentence_transformers.SentenceTransformer(name, backend=backend, device="cpu")
    print(sentence_transformers.__version__, file=answers, flush=True)
    for line in sys.stdin:
        calls, start = json.loads(line), time.perf_counter()
        found = [model.encode(texts, show_progress_bar=False) for texts in calls]
        seconds = time.perf_counter() - start
        np.save(vectors, np.concatenate(found))
        print(seconds, file=answers, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
