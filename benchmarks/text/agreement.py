"""`embed` and `score` against sentence-transformers in fp32: python -m benchmarks.text.agreement [MODEL...]"""

import sys

import torch
from sentence_transformers import CrossEncoder, SentenceTransformer

import trtfuse
from tests.support.sentences import AWKWARD_TEXTS

MODELS = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
)
LIMIT = 1e-4


def difference(model: str) -> float:
    session = trtfuse.load(trtfuse.optimize(model, varlen="packed"))
    if session.outputs == ["logits"]:
        pairs = [(query, passage) for query in AWKWARD_TEXTS for passage in AWKWARD_TEXTS[::3]]
        return abs(session.score(pairs) - CrossEncoder(model).predict(pairs, activation_fn=torch.nn.Identity())).max()
    session = trtfuse.load(trtfuse.optimize(model, varlen="packed", pooling="auto"))
    return abs(session.embed(AWKWARD_TEXTS) - SentenceTransformer(model).encode(AWKWARD_TEXTS)).max()


if __name__ == "__main__":
    found = {model: difference(model) for model in sys.argv[1:] or MODELS}
    for model, largest in found.items():
        print(f"{model}: {largest:.1e}")
    sys.exit(not all(largest <= LIMIT for largest in found.values()))
